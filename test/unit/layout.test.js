import assert from 'node:assert/strict';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, test } from 'node:test';
import ts from 'typescript';
import { bpfCompiler, renderLayout } from '../../scripts/lib/layout.js';

const CODEC_URL = new URL('../../dist/layout/codec.js', import.meta.url);
const directory = mkdtempSync(join(tmpdir(), 'veer-layout-'));
after(() => rmSync(directory, { recursive: true }));

async function generate(declarations) {
  const header = join(directory, 'sample.h');
  writeFileSync(header, `#include "layout/address.h"\n${declarations.join('\n')}\n`);
  const source = `import * as field from '${CODEC_URL}';\n${renderLayout([header], bpfCompiler())}`;
  const script = ts.transpile(source, { target: ts.ScriptTarget.ES2022, module: ts.ModuleKind.ES2022 });
  return import(`data:text/javascript,${encodeURIComponent(script)}`);
}

const layout = await generate([
  'struct pair { __be16 port; __s16 delta; };',
  `struct all_kinds { struct address peer_address; __u64 big; __be32 wire; __u8 mac[3]; __u8 spare;
     struct pair pairs[2]; };`,
  'enum drop_reason { DROP_NO_BACKEND, DROP_NO_ROUTE = 5 };',
  'enum device_flag { DEVICE_FLAG_ONLY_ONE = 4 };',
]);

test('a codec writes the bytes that C expects, and reads them back', () => {
  const value = {
    peerAddress: '10.0.0.1',
    big: 2n ** 63n + 1n,
    wire: 0x01020304,
    mac: Buffer.of(7, 8, 9),
    pairs: [
      { port: 80, delta: -2 },
      { port: 443, delta: 1 },
    ],
  };
  const bytes = layout.allKinds.encode(value);
  const expected = [
    '00000000000000000000ffff0a000001',
    '0100000000000080',
    '01020304',
    '07080900',
    '0050feff01bb0100',
  ];
  assert.equal(bytes.toString('hex'), expected.join(''));
  assert.deepEqual(layout.allKinds.read(Buffer.concat([Buffer.alloc(3), bytes]), 3), value);
  assert.deepEqual(layout.allKinds.offsets, { peerAddress: 0, big: 16, wire: 24, mac: 28, pairs: 32 });
});

test('a write zeroes what is absent and touches nothing else', () => {
  const buffer = Buffer.alloc(6, 0xff);
  layout.pair.write(buffer, 1, { port: 1 });
  assert.equal(buffer.toString('hex'), 'ff00010000ff');
});

test('a value that does not fit is refused', () => {
  for (const bad of [
    { big: -1n },
    { mac: Buffer.alloc(4) },
    { pairs: [{}, {}, {}] },
    { pairs: [{ port: 65536 }] },
  ]) {
    assert.throws(() => layout.allKinds.encode(bad), RangeError);
  }
  assert.throws(() => layout.pair.write(Buffer.alloc(6), 3, {}), RangeError);
});

test("an enum's values lose their prefix", () => {
  assert.deepEqual(layout.DropReason, { NO_BACKEND: 0, NO_ROUTE: 5 });
  assert.deepEqual(layout.DeviceFlag, { ONLY_ONE: 4 });
});

test('a field without a codec is named', async () => {
  await assert.rejects(generate(['struct bad { __u8 bit : 1; };']), /bad\.bit is a bit field/);
  await assert.rejects(generate(['struct bad { void *pointer; };']), /bad\.pointer has no codec/);
});
