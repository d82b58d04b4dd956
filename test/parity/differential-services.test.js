// A short differential run without netfilter rules. `npm run test:differential -- --no-rules` makes longer ones.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startControlPlane } from '../lab/index.js';
import { differ } from './differential/differ.js';

test('generated Services behave as under kube-proxy', async (t) => {
  const controlPlane = await startControlPlane();
  t.after(() => controlPlane.close());
  const run = { flavour: 'ptp', mode: 'sockets', seed: 1, probes: 300, probesPerRound: 150 };
  const { mismatches, kinds, outcomes, cached } = await differ({ controlPlane, ...run });
  assert.ok(mismatches.length === 0, mismatches.join('\n'));
  assert.deepEqual(Object.keys(kinds).sort(), ['answered', 'dropped', 'refused']);
  assert.ok(cached.withoutRules.tcp > 0 && cached.withoutRules.udp > 0, JSON.stringify(cached));
  // Conversations that failed under both proxies would be equal too.
  assert.deepEqual(Object.keys(outcomes).sort(), [
    'exchange: answered',
    'exchange: answered, and seen at another address',
    'fragments: echoed',
    'halfClose: answered',
    'portReuse: answered',
  ]);
});
