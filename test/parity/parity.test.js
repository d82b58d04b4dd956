import assert from 'node:assert/strict';
import { describe, after, before, test } from 'node:test';
import { startControlPlane } from '../lab/index.js';
import { differ } from './differential/differ.js';
import { runSuite } from './suite.js';

// Each flavour and each mode comes once. `npm run test:parity -- --all` runs every pair, and kube-proxy too.

function suite(setting, controlPlane) {
  test(`${setting.flavour}, ${setting.mode}`, { concurrency: true }, (t) => {
    const report = (name, run) => t.test(name, () => run().then(() => {}));
    return runSuite({ proxy: 'veer', ...setting }, { controlPlane: controlPlane(), report });
  });
}

function cluster(name, families, define) {
  describe(name, () => {
    let controlPlane;
    before(async () => (controlPlane = await startControlPlane({ families })));
    after(() => controlPlane?.close());
    define(() => controlPlane);
  });
}

cluster('a dual-stack cluster', [4, 6], (controlPlane) => {
  suite({ flavour: 'ptp', mode: 'xdp-native' }, controlPlane);
  suite({ flavour: 'bridge', mode: 'tc' }, controlPlane);
  suite({ flavour: 'vxlan', mode: 'sockets' }, controlPlane);

  test('generated Services behave as under kube-proxy', async () => {
    const run = { flavour: 'ptp', mode: 'fast-forward', seed: 1, probes: 300, probesPerRound: 150 };
    const { mismatches, kinds } = await differ({ controlPlane: controlPlane(), ...run });
    assert.ok(mismatches.length === 0, mismatches.join('\n'));
    assert.deepEqual(Object.keys(kinds).sort(), ['answered', 'dropped', 'refused']);
  });
});

cluster('an IPv6-only cluster', [6], (controlPlane) => {
  suite({ flavour: 'ptp', mode: 'fast-forward' }, controlPlane);
});
