import assert from 'node:assert/strict';
import { describe, after, before, test } from 'node:test';
import { startControlPlane } from '../lab/index.js';
import { differ } from './differential/differ.js';
import { runSuite } from './suite.js';

// Each flavour gets the whole suite in one mode, and the other modes get its core.
// `npm run test:parity -- --all` runs all of it in every pair, and under kube-proxy too.

const CORE = [
  /holds for the source|UDP flows follow|outlive|health-check|refusal|every size|headers pass|bulk|learns the MTU/,
  /half-close|TIME-WAIT|address changes|NIC goes down|out of order|quick succession/,
];
/** A restart with other flags is slow and does not depend on the flavour, so each is left to one of them. */
const RESTARTS = {
  ptp: /InterfaceNamePrefix|masqueradeAll/,
  bridge: /BridgeInterface|primary|without a cluster CIDR/,
};

function whole(flavour) {
  const homeOf = (name) => Object.keys(RESTARTS).find((home) => RESTARTS[home].test(name)) ?? 'vxlan';
  return ({ name, restart }) => !restart || homeOf(name) === flavour;
}

const core = ({ name }) => CORE.some((pattern) => pattern.test(name));

function suite(setting, controlPlane, select = whole(setting.flavour)) {
  test(`${setting.flavour}, ${setting.mode}`, { concurrency: true }, async (t) => {
    const report = (name, run) => t.test(name, () => run().then(() => {}));
    const cached = await runSuite(
      { proxy: 'veer', ...setting },
      { controlPlane: controlPlane(), select, report },
    );
    t.diagnostic(`${cached} flows began under a cached verdict`);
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

cluster('an IPv6-only cluster', [6], (controlPlane) => {
  suite({ flavour: 'ptp', mode: 'xdp-generic' }, controlPlane, core);
});

cluster('a dual-stack cluster', [4, 6], (controlPlane) => {
  suite({ flavour: 'bridge', mode: 'tc' }, controlPlane);
  suite({ flavour: 'ptp', mode: 'xdp-native' }, controlPlane);
  suite({ flavour: 'vxlan', mode: 'sockets' }, controlPlane);
  suite({ flavour: 'ptp', mode: 'fast-forward' }, controlPlane, core);
  suite({ flavour: 'bridge', mode: 'conntrack' }, controlPlane, core);
  suite({ flavour: 'vxlan', mode: 'no-conntrack' }, controlPlane, core);

  test('generated Services behave as under kube-proxy', async () => {
    const run = { flavour: 'ptp', mode: 'sockets', seed: 1, probes: 300, probesPerRound: 150 };
    const { mismatches, kinds, outcomes, cached } = await differ({ controlPlane: controlPlane(), ...run });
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
});
