// The proof of write access that a command must give over the control socket.
import assert from 'node:assert/strict';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { requireProof, withProof } from '../../dist/control/socket.js';

test('only a marker that is in the pin directory now proves access to it', async (t) => {
  const pinDir = mkdtempSync(join(tmpdir(), 'veer-'));
  t.after(() => rmSync(pinDir, { recursive: true }));
  const spent = await withProof(pinDir, async (proof) => {
    requireProof(pinDir, proof);
    return proof;
  });
  for (const proof of [spent, undefined, '', '..']) {
    assert.throws(() => requireProof(pinDir, proof), /write access/);
  }
});
