// `veer probe` from an outside address to Services that ask for the tunnel. Every fault is a real one.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { describeProbe } from '../../dist/cli/probe/sentences.js';
import { TunnelKind } from '../../dist/layout/layout.generated.js';
import { startLab, until } from '../lab/index.js';
import { about, assertCause, assertNothingOpen, probe, withChains } from '../support/agent/probe.js';
import {
  chain,
  events,
  forwarded,
  peersOf,
  TUNNEL_PORT,
  tunnelTo,
  withRules,
} from '../support/agent/tunnel.js';

/** Matches one kind of the tunnel's datagrams. The hellos still pass, so the nodes go on using the tunnel. */
const ofKind = (kind) => `udp dport ${TUNNEL_PORT} @th,80,8 ${kind}`;

let lab, n1, n2, ext, a1, b1, b2, deaf, tunnel, direct;

before(async () => {
  lab = await startLab({ nodeCount: 2 });
  ({ n1, n2, ext, a1, b1, b2 } = lab);
  deaf = await lab.addPod('deaf', n2, { serve: false });
  tunnel = await forwarded(lab, 'tunnel', 'tunnel', [a1, b1, b2, n2, deaf]);
  direct = await forwarded(lab, 'direct', 'direct', [b1, b2, deaf]);
  await lab.settled();
  await tunnelTo(n1, n2);
  await until('the MTU', () => peersOf(n1, n2).every(({ mtu }) => mtu === 1500));
});
after(() => lab?.close());

const probeOf = (service, { only, family = 4, ...options } = {}) =>
  probe(n1, ext, service.loadBalancerIP, {
    family,
    flags: only ? [`--backend=${only.map(({ ip }) => ip[family])}`] : [],
    ...options,
  });
const onSwitch = (rules, action) => withChains(lab.switch, chain('forward', rules), action, 'bridge');

/** Resolves to a check that the owner of the borrowed address has got nothing. */
async function expectNoLeak(t) {
  const rules = ['tcp sport 80', 'udp sport 80', 'icmp type destination-unreachable', 'icmpv6 type { 1, 2 }'];
  const leaks = await withRules(
    t,
    ext,
    'leaks',
    chain(
      'input',
      rules.map((rule) => `${rule} counter`),
    ),
  );
  return async () => assert.deepEqual(await leaks(), [0, 0, 0, 0]);
}

test('each backend has its way and the source that it saw, and the client gets nothing', async (t) => {
  const assertNoLeak = await expectNoLeak(t);
  const report = await probeOf(tunnel, { listenOn: n2 });
  for (const each of [report, report.alone]) {
    for (const host of [b1, n2]) {
      const backend = about(each, host);
      assertCause(backend, 'answered', 'none');
      assert.deepEqual(backend.forwarding, { by: 'tunnel', peer: n2.ip[4], sees: ext.ip[4] });
      assert.deepEqual(backend.size, { expected: 1452, largest: 1452, isOneWay: true });
    }
    assert.deepEqual(about(each, a1).forwarding, { by: 'local', sees: ext.ip[4] });
    assertCause(about(each, deaf), 'refused', 'not_listening');
  }
  const text = describeProbe(report).join('\n');
  assert.match(text, new RegExp(`n2 +answered .* 1452 +tunnel to ${n2.ip[4]} +${ext.ip[4]}`));
  assert.match(text, /only on the way there/);
  assert.doesNotMatch(text, /No echo request|straight/);
  await assertNothingOpen(b1, n2);

  const udp = await probeOf(direct, { family: 6, protocol: 'udp' });
  assertCause(about(udp, b1), 'answered', 'none');
  assert.deepEqual(about(udp, b1).forwarding, { by: 'direct', peer: n2.ip[6], sees: ext.ip[6] });
  assertCause(about(udp, deaf), 'refused', 'not_listening');
  assert.match(udp.notes.join('\n'), /straight .* not tested.*\n.*large datagrams were not tested/);
  await assertNoLeak();
});

test("a rule is named on the entry node and on the backend's", async (t) => {
  const assertNoLeak = await expectNoLeak(t);
  const rules = (host, verdict) => chain('forward', [`ip daddr ${host.ip[4]} ${verdict}`]);
  await withRules(t, n1, 'entry', rules(b1, 'drop'));
  await withRules(t, n2, 'far', rules(b2, 'reject with icmp admin-prohibited'));
  const report = await probeOf(tunnel, { listenOn: n2, only: [b1, b2, n2] });
  assertCause(about(report, b1), 'dropped', 'dropped', /dropped on n1 by .* inet entry, .* forward hook/);
  assert.deepEqual(about(report, b1).forwarding, { by: 'tunnel', peer: n2.ip[4], sees: undefined });
  assertCause(about(report, b2), 'refused', 'rejected', /rejected on n2 by .* inet far, .* forward hook/);
  assertCause(about(report.alone, b2), 'refused', 'rejected', new RegExp(`${n2.ip[4]} answered`));
  assertCause(about(report, n2), 'answered', 'none');
  assert.equal(about(report, n2).size.largest, 1452);
  await assertNothingOpen(n2);
  await assertNoLeak();
});

test('a loss between the nodes is told from a drop behind the tunnel', async (t) => {
  // The backend's address follows the tunnel's header, and the token ends that.
  const to = ({ ip }) => `@th,192,32 0x${Buffer.from(ip[4].split('.')).toString('hex')}`;
  const faults = [
    `${ofKind(TunnelKind.REQUEST)} ${to(b1)} drop`,
    `${ofKind(TunnelKind.REPLY)} ${to(n2)} drop`,
    `${ofKind(TunnelKind.REQUEST)} ${to(deaf)} @th,128,32 set 0`,
  ];
  await withRules(t, n2, 'far', chain('forward', [`ip daddr ${b2.ip[4]} drop`]));
  const report = await onSwitch(faults, () => probeOf(tunnel, { listenOn: n2 }));
  const way = /left n1 by eth0 towards n2, in veer's tunnel \(UDP port 8337\) to 192.168.50.12/;
  for (const host of [b1, b2, n2, deaf])
    assertCause(
      about(report.alone, host),
      'unanswered',
      'left_unanswered',
      way,
      /UDP port 8337.*NetworkPolicies/,
    );
  assertCause(about(report, b1), 'unanswered', 'never_arrived', way, /^allow UDP port 8337/);
  assertCause(about(report, b2), 'dropped', 'dropped', /dropped on n2 by .* inet far/);
  assertCause(about(report, n2), 'unanswered', 'reply_lost', /left n2 by eth0 in veer's tunnel/);
  assertCause(about(report, deaf), 'dropped', 'dropped', /on n2 by veer \(tunnel_source\)/, /translates/);
});

test("the size is that of the tunnel's way, not of the CNI's", async (t) => {
  const assertNoLeak = await expectNoLeak(t);
  const faults = [
    `ip daddr ${b1.ip[4]} meta length > 1000 drop`,
    `ether type ip6 ${ofKind(TunnelKind.REQUEST)} meta length > 1400 drop`,
  ];
  await onSwitch(faults, async () => {
    assertCause(about(await probeOf(direct, { only: [b1] }), b1), 'answered', 'none');
    const lost = about(await probeOf(direct, { only: [b1], family: 6 }), b1);
    assertCause(
      lost,
      'failed',
      'large_packets',
      /through veer's tunnel.* has 1320 bytes, and the two ends use 1420/,
    );
  });

  // With the SYN-ACK's MSS raised again, a full-size SYN goes in two pieces. n2 answers "too big" for b2.
  const unclamp = `ether type ip ${ofKind(TunnelKind.REPLY)} @th,544,16 0x0204 @th,560,16 set 1460`;
  await n2.configure(`route add ${b2.ip[4]} dev ${b2.veth} mtu 1300 table 7`, 'rule add pref 7 lookup 7');
  t.after(() => n2.configure('rule delete pref 7'));
  const before = events(n1, 'tunnel_split');
  const report = await onSwitch([unclamp], () => probeOf(direct, { only: [b1, b2] }));
  for (const host of [b1, b2]) assertCause(about(report, host), 'answered', 'none');
  assert.deepEqual(
    [b1, b2].map((host) => about(report, host).size.largest),
    [1500, 1300],
  );
  assert.ok(events(n1, 'tunnel_split') > before);
  await assertNoLeak();
});

test('a masqueraded flow comes with the reason', async () => {
  const assertMasqueraded = (report, host, fallback, why) => {
    assertCause(about(report, host), 'answered', 'none');
    assert.deepEqual(about(report, host).forwarding, { by: 'masquerade', fallback, sees: n1.ip[4] });
    assert.match(report.notes.join('\n'), new RegExp(`${host.ip[4]} was masqueraded, because ${why}`));
  };
  // Its programs go on answering the hellos, and never hear of the new Service.
  await n2.proxy.stop();
  const news = await forwarded(lab, 'news', 'tunnel', [b1, { host: b2, nodeName: 'gone' }]);
  await lab.settled({ nodes: [n1] });
  const report = await probeOf(news);
  assertMasqueraded(report, b1, 'declined', 'n2 declines');
  assertMasqueraded(report, b2, 'unknown_node', 'the endpoint names no Node');
  await onSwitch([`udp dport ${TUNNEL_PORT} drop`], async () => {
    await tunnelTo(n1, n2, { usable: false });
    assertMasqueraded(await probeOf(tunnel, { only: [b1] }), b1, 'silent_node', 'n2 does not answer');
  });
});
