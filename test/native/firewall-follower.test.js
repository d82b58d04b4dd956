// The agent treats its firewall analysis as current only while the rules are still those that it analysed.
import '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { after, mock, test } from 'node:test';
import { FirewallFollower } from '../../dist/agent/firewall.js';
import { firewallLease, analysis } from '../../dist/layout/layout.generated.js';
import { readFirewallStatus } from '../../dist/cli/state/firewall-ways.js';
import { RuleWatcher } from '../../dist/node/firewall/read/watcher.js';
import { until } from '../lab/wait.js';

/** This blocks the event loop, so the check that follows must find the change without a notification. */
const sh = (script, input) => execFileSync('sh', ['-ec', script], { input });

function arrayMap(size) {
  const values = new Map();
  return {
    lookup: (key) => values.get(key.toString('hex')) ?? Buffer.alloc(size),
    update: (key, value) => values.set(key.toString('hex'), value),
  };
}

const maps = { firewall_lease: arrayMap(firewallLease.size), readings: arrayMap(analysis.size) };
const dataplane = { map: (name) => maps[name] };
const addresses = [];
const network = {
  changes: 0,
  hasForeignPrograms: () => false,
  view: {
    ...{ nodeAddresses: [], podCidrs: [], settings: { clusterCidrs: [] } },
    devices: { links: new Map(), addresses: () => addresses },
    localRoutes: { ranges: () => [] },
  },
};
const log = { debug() {}, info() {}, warn: assert.fail };
const { mock: starts } = mock.method(RuleWatcher, 'start');
const follower = await FirewallFollower.start({
  dataplane,
  network,
  usesConntrack: false,
  log,
  onChange() {},
  onFailure: assert.fail,
});
// FirewallFollower cannot be closed, and its watcher would keep this process alive.
after(async () => (await starts.calls[0].result).close());

const upToDate = () =>
  until('the analysis to be current', () => follower.isAnalysisCurrent(), { interval: 2 });
const ways = () => readFirewallStatus(dataplane).rules.map(({ way }) => way);
const manyRules = Array.from({ length: 500 }, (_, index) => `-A INPUT -p tcp --dport ${index + 1} -j ACCEPT`);

/** The changes build on each other. Each comes with the ways that `veer status` lists after it. */
const CHANGES = {
  'an nftables rule': [
    () => sh(`nft 'table ip t { chain c { type filter hook forward priority 0; tcp sport 40000 drop; }; }'`),
    ['no cached verdict'],
  ],
  'a rule that also forbids shortcuts': [
    () => sh("nft 'flush chain ip t c; add rule ip t c limit rate 1/second accept'"),
    ['no shortcut'],
  ],
  'a flush of the ruleset': [() => sh('nft flush ruleset'), []],
  'a first legacy table': [() => sh('iptables-legacy -A FORWARD -p tcp --sport 22 -j DROP'), []],
  'a legacy rule in place of one of its size': [
    () => sh('iptables-legacy -R FORWARD 1 -p tcp --sport 40000 -j DROP'),
    ['no cached verdict'],
  ],
  'a large legacy table': [
    () => sh('iptables-legacy-restore', `*filter\n${manyRules.join('\n')}\nCOMMIT\n`),
    [],
  ],
  'one more rule in a large legacy table': [
    () => sh('iptables-legacy -A FORWARD -p tcp --sport 40000 -j DROP'),
    ['no cached verdict'],
  ],
  'an address of the node': [() => (addresses.push('192.0.2.1'), network.changes++), ['no cached verdict']],
};

for (const [name, [change, expected]] of Object.entries(CHANGES)) {
  test(`${name} is noticed at once`, async () => {
    await upToDate();
    change();
    assert.equal(follower.isAnalysisCurrent(), false);
    await upToDate();
    assert.deepEqual(ways(), expected);
  });
}

test('a legacy change is read without waiting for the poll', async () => {
  const started = performance.now();
  for (let port = 1; port <= 6; port++) {
    sh(`ip6tables-legacy -A INPUT -p tcp --dport ${port} -j ACCEPT`);
    await upToDate();
  }
  // Six polls would take over 2.5 s.
  assert.ok(performance.now() - started < 2000);
});

test('new counter values do not count as a change', async () => {
  await upToDate();
  sh('ip6tables-legacy -R INPUT 1 -p tcp --dport 1 -c 5 5 -j ACCEPT');
  assert.equal(follower.isAnalysisCurrent(), true);
});
