// `veer probe` on healthy clusters: it finds nothing on any path, and disturbs nothing.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { probeSteering } from '../../dist/layout/layout.generated.js';
import { startControlPlane, startLab, until } from '../lab/index.js';
import {
  argumentsOf,
  assertCause,
  assertNothingOpen,
  commandOn,
  countedOn,
  probe,
  withChains,
} from '../support/agent/probe.js';
import { MODES } from '../support/parity/modes.js';
import { chain, PORTS } from '../support/parity/rules.js';

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane?.close());

/** A Service whose backends are the client itself, a pod on each node, and each node's host network. */
async function serviceOfEveryKind(lab) {
  const { c1, a1, b1, n1, n2 } = lab;
  const service = await lab.service('every', { type: 'NodePort', endpoints: [c1, a1, b1, n1, n2] });
  await lab.settled();
  return service;
}

/** `kinds` has the family and protocol for a pod, the node and an outside client. */
async function assertHealthy(lab, service, kinds) {
  const { c1, a1, b1, n1, n2, ext } = lab;
  const clients = [
    [c1, service],
    [n1, service],
    [ext, n1.ip, service.nodePort],
  ];
  const toOutside = chain('prerouting', ['icmpv6 type 128-255 accept', 'counter'], -300);
  await withChains(ext, toOutside, async () => {
    for (const [index, [from, to, port]] of clients.entries()) {
      const [family, protocol] = kinds[index];
      const report = await probe(n1, from, to, { family, protocol, port });
      assert.equal(report.backends.length, 5);
      for (const backend of report.backends) {
        assertCause(backend, 'answered', 'none');
        assert.equal(backend.tries, 1);
        const replier = backend.observations.find(({ packet }) => packet === 'reply').source.address;
        assert.ok([backend.address, report.destination.address].includes(replier));
        const isElsewhere = backend.exit.to !== 'host' && backend.address !== from.ip[family];
        if (isElsewhere)
          assert.ok(backend.size.largest >= 1430 && !backend.size.loses, JSON.stringify(backend.size));
      }
      assert.deepEqual([report.ok, report.summary], [true, '5 of 5 backends of default/every answered.']);
    }
    assert.equal(await countedOn(ext), 0, 'the outside address got a packet that it never asked for');
  });
  await assertNothingOpen(c1, a1, b1, n1, n2);
}

const [TCP4, TCP6, UDP4, UDP6] = [
  [4, 'tcp'],
  [6, 'tcp'],
  [4, 'udp'],
  [6, 'udp'],
];

describe('on routed veths', () => {
  let lab, every;
  before(async () => {
    lab = await startLab({ flavour: 'ptp', nodeCount: 2, offload: false, controlPlane });
    every = await serviceOfEveryKind(lab);
  });
  after(() => lab?.close());

  test('every kind of backend answers every kind of client', async () => {
    await assertHealthy(lab, every, [TCP4, TCP6, TCP4]);
    await assertHealthy(lab, every, [UDP6, UDP4, UDP6]);
  });

  test('so it does where conntrack translates', () =>
    withChains(lab.n1, MODES.conntrack.rules, async () => {
      await assertHealthy(lab, every, [TCP6, TCP4, TCP6]);
      await assertHealthy(lab, every, [UDP4, UDP6, UDP4]);
    }));

  test('only a sample of the backends gets packets, at a bounded rate, and nothing else does', async () => {
    const { n1, n2, c1, b1 } = lab;
    const addresses = Array.from({ length: 40 }, (_, index) => `10.244.2.${100 + index}`);
    await b1.configure(addresses.map((address) => `address add ${address}/32 dev eth0`));
    await n2.configure(addresses.map((address) => `route add ${address} dev ${b1.veth}`));
    const endpoints = addresses.map((address) => ({ address, nodeName: 'n2' }));
    const large = await lab.service('large', { endpoints: [...endpoints, lab.a1], ipFamilies: ['IPv4'] });
    await lab.settled();
    const seen = 'set seen { type ipv4_addr; flags dynamic; }';
    const rules = chain('forward', [`iifname "${c1.veth}" add @seen { ip daddr }`]);
    await withChains(n1, `${seen}\n${rules}`, async () => {
      const report = await probe(n1, c1, large);
      assert.equal(report.summary, '10 of 10 backends of default/large answered. 31 more were not tried.');
      assert.deepEqual(new Set(report.backends.map(({ node }) => node)), new Set(['n1', 'n2']));
      const { stdout } = await n1.exec(['nft', 'list', 'set', 'inet', 'fault', 'seen']);
      assert.deepEqual(
        stdout.match(/10\.[\d.]+/g).sort(),
        report.backends.map(({ address }) => address).sort(),
      );

      const { backends } = await probe(n1, c1, large, { flags: ['--sample=32'] });
      const times = backends.map(({ observations }) => observations[0].milliseconds).sort((a, b) => a - b);
      assert.ok(times.at(-1) - times[0] >= 31 * 4, `32 requests took only ${times.at(-1) - times[0]} ms`);
    });
    const { backends } = await probe(n1, n1, large, { flags: [`--backend=${addresses[3]}`] });
    assert.deepEqual(
      backends.map(({ address }) => address),
      [addresses[3]],
    );
  });

  test("a probe leaves the client's affinity alone, and its own flows use no cached verdict", async () => {
    const { n1, c1, a1, a2 } = lab;
    const sticky = await lab.service('sticky', { endpoints: [a1, a2], sessionAffinity: 'ClientIP' });
    await lab.settled();
    const chosen = await c1.reach(sticky.clusterIP[4], 80);
    const load = await c1.load(sticky.clusterIP[4], 80);
    const report = await probe(n1, c1, sticky).finally(() => load.stop());
    for (const { observations, address } of report.backends) {
      assert.ok(
        observations.some(({ event, destination }) => event === 'sent' && destination.address === address),
      );
    }
    assert.ok(report.ok);
    assert.deepEqual(await c1.reach(sticky.clusterIP[4], 80, { count: 8 }), chosen);
  });

  test("an outside client that uses a probe's port gets its replies", async () => {
    const { n1, ext } = lab;
    const { backends } = await probe(n1, ext, n1.ip, { protocol: 'udp', port: every.nodePort });
    const sourcePort = backends[0].observations[0].source.port;
    const answer = await ext.probe(n1.ip[4], every.nodePort, { protocol: 'udp', sourcePort });
    assert.ok(answer.backend, JSON.stringify(answer));
  });

  test("a cache on the node that takes the Service's address answers in its place", async (t) => {
    const { n1, c1, b1 } = lab;
    const cached = await lab.service('cached', { endpoints: [b1] });
    await lab.settled();
    const address = cached.clusterIP[4];
    await n1.configure(`address add ${address}/32 dev lo`);
    t.after(() => n1.configure(`address delete ${address}/32 dev lo`));
    const cache = await n1.serve(80, { addresses: [address] });
    t.after(() => cache.close());
    const untracked = [`ip daddr ${address} ${PORTS} dport 80 notrack`];
    await withChains(
      n1,
      [chain('prerouting', untracked, -300), chain('output', untracked, -300)].join('\n'),
      async () => {
        for (const [from, protocol] of [
          [c1, 'udp'],
          [n1, 'tcp'],
        ]) {
          const { backends } = await probe(n1, from, cached, { protocol });
          assertCause(backends[0], 'answered', 'none');
          assert.deepEqual(
            backends.map((each) => each.address),
            [address],
          );
        }
      },
    );
  });

  test('what veer itself turns away is explained, and bad input is refused', async () => {
    const { n1, c1, c2 } = lab;
    const empty = await lab.service('empty');
    await lab.settled();
    const report = await probe(n1, c1, empty);
    assert.deepEqual([report.ok, report.explanation.reason, report.backends], [false, 'no_backend', []]);
    assert.match(report.summary, /^Refused: default\/empty has no endpoint/);
    for (const [args, message] of [
      [argumentsOf(c2, every), /is in the pod network, but is no pod of n1; probe on that pod's node/],
      [argumentsOf(c1, every, { protocol: 'sctp' }), /cannot speak SCTP/],
      [
        [...argumentsOf(c1, every), '--backend=192.0.2.1'],
        /default\/every has no eligible backend at 192\.0\.2\.1/,
      ],
      [[...argumentsOf(c1, every), '--sample=33'], /--sample/],
    ]) {
      const { stderr, code } = await n1.veer(args, { check: false });
      assert.match(stderr, message);
      assert.notEqual(code, 0);
    }
  });

  test('probes take turns, and one that is killed holds nothing up', async () => {
    const { n1, c1, a1, b1, b2 } = lab;
    const [first, second] = [
      await lab.service('first', { endpoints: [a1, b1] }),
      await lab.service('second', { endpoints: [b2] }),
    ];
    await lab.settled();
    const pinned = openPinned(n1.pinDir);
    const steering = () => probeSteering.read(pinned.map('probe_steering').lookup(Buffer.alloc(4)), 0);
    await withChains(lab.n2, chain('forward', [`ip daddr ${b1.ip[4]} drop`]), async () => {
      const slow = n1.spawn(commandOn(n1, argumentsOf(c1, first)));
      await until('the first probe to begin', () => steering().until > 0);
      await slow.whilePaused(async () => {
        const { stderr } = await n1.veer(argumentsOf(c1, second), { check: false });
        assert.match(stderr, /another probe is running on this node/);
        await slow.kill();
      });
    });
    assert.ok(steering().until > 0);
    assert.deepEqual(await c1.reach(first.clusterIP[4], 80, { count: 40 }), ['a1', 'b1']);
    assert.ok((await probe(n1, c1, second)).ok);
    assert.equal(steering().until, 0);
    pinned.close();
  });
});

describe('on a bridge', () => {
  let lab, every;
  before(async () => {
    lab = await startLab({
      flavour: 'bridge',
      nodeCount: 2,
      controlPlane,
      proxyOptions: { cgroupRoot: false },
    });
    every = await serviceOfEveryKind(lab);
  });
  after(() => lab?.close());

  test('a pod that the bridge has forgotten is found, and one that does not exist is refused', async () => {
    const { n1, c1 } = lab;
    await c1.reach(every.clusterIP[4], 80);
    await n1.configure(`link set ${c1.veth} type bridge_slave fdb_flush`);
    await assertHealthy(lab, every, [TCP4, TCP4, UDP4]);
    const { stderr } = await n1.veer(argumentsOf({ ip: { 4: '10.244.1.251' } }, every), { check: false });
    assert.match(stderr, /nothing on cni0 answers for 10\.244\.1\.251/);
  });

  test('flows that skip the firewall answer too, and so they do with the agent down', async () => {
    await lab.useProxy('veer', { nodes: [lab.n1], flags: ['--fast-forward', '--xdp=generic'] });
    await assertHealthy(lab, every, [TCP6, UDP4, TCP4]);
    await lab.n1.proxy.stop();
    const report = await probe(lab.n1, lab.c1, every, { protocol: 'udp' });
    assert.ok(report.ok, JSON.stringify(report.backends.map(({ message }) => message)));
    assert.match(report.notes[0], /No agent is running/);
  });
});
