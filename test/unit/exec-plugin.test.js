import assert from 'node:assert/strict';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { Credentials } from '../../dist/kube/credentials.js';
import { recordingLog } from '../lab/recording-log.js';

/** Loads a kubeconfig whose user has an exec plugin with this shell script. */
function load(t, script) {
  const directory = mkdtempSync(join(tmpdir(), 'veer-plugin-'));
  t.after(() => rmSync(directory, { recursive: true }));
  const exec = {
    apiVersion: 'client.authentication.k8s.io/v1',
    command: './plugin',
    args: ['--key', 'secret'],
    env: [{ name: 'ZONE', value: 1 }],
  };
  const config = {
    'current-context': 'here',
    contexts: [{ name: 'here', context: { cluster: 'here', user: 'me' } }],
    clusters: [{ name: 'here', cluster: { server: 'https://127.0.0.1:6443' } }],
    users: [{ name: 'me', user: { exec } }],
  };
  writeFileSync(join(directory, 'plugin'), `#!/bin/sh\n${script}`, { mode: 0o700 });
  writeFileSync(join(directory, 'kubeconfig'), JSON.stringify(config));
  return Credentials.load(join(directory, 'kubeconfig'), recordingLog());
}

test('an exec plugin gets its arguments and environment, and gives a token and its expiry', async (t) => {
  const output = '{"status": {"token": "%s %s", "expirationTimestamp": "2999-01-01T00:00:00Z"}}';
  const { access } = await load(t, `printf '${output}' "$*" "$ZONE"`);
  assert.deepEqual([access.token, access.expiresAt], [{ text: '--key secret 1' }, Date.UTC(2999, 0)]);
});

const NO_CREDENTIAL = 'it printed no ExecCredential with a token or a certificate';
const FAILURES = {
  'echo "log in first" >&2; exit 1': 'log in first',
  'exit 3': 'it exited with status 3',
  'kill $$': 'it was killed by SIGTERM',
  'echo "secret"': NO_CREDENTIAL,
  'echo {}': NO_CREDENTIAL,
};
for (const [script, cause] of Object.entries(FAILURES)) {
  test(`an exec plugin that runs "${script}" is an error that shows no secret`, async (t) => {
    const { message } = await load(t, script).catch((error) => error);
    assert.ok(message.includes(`its exec plugin ./plugin failed: ${cause};`), message);
    assert.doesNotMatch(message, /secret/);
  });
}
