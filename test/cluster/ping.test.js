// veer.io/source-ranges and answers to pings, under real traffic. VEER_FLAVOUR selects another lab flavour.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { assertDropped, droppedByRules, droppedByVeer } from '../lab/drops.js';
import { familyOf, NODE_NETWORK } from '../lab/addresses.js';
import { startLab } from '../lab/index.js';
import { until } from '../lab/wait.js';
import { assertExchangeDropped, assertPathDropped, assertProbeDropped } from '../support/agent/dropped.js';
import { combinations, each } from '../support/concurrency.js';

const RANGES = 'veer.io/source-ranges';
const PING = { 'veer.io/answer-ping': 'true' };
const exactly = (ip) => `${ip[4]}/32, ${ip[6]}/128`;

let lab, barred;
const services = {};
before(async () => {
  // Without offload the receivers check every checksum. Only n2 has the flag.
  lab = await startLab({ flavour: process.env.VEER_FLAVOUR, nodeCount: 2, offload: false, proxy: 'none' });
  barred = droppedByVeer(lab.n1, 'source_range');
  const limited = { [RANGES]: exactly(lab.ext.ip) };
  const specs = {
    limited: { annotations: { ...limited, ...PING } },
    changing: { annotations: limited },
    invalid: { annotations: { [RANGES]: `${exactly(lab.ext.ip)}, 10.0.0.0/33` } },
    'one-family': { annotations: { [RANGES]: '0.0.0.0/0' }, externalTrafficPolicy: 'Local' },
    plain: {},
    fading: { annotations: PING },
    filtered: { annotations: PING },
    'on-link': { annotations: PING, externalIPs: Object.values(NODE_NETWORK.host(200)) },
    'at-node': { annotations: { ...limited, ...PING }, externalIPs: Object.values(lab.n2.ip) },
  };
  for (const [name, spec] of Object.entries(specs))
    services[name] = await lab.service(name, {
      type: 'LoadBalancer',
      externalIPs: true,
      endpoints: [lab.a1],
      ...spec,
    });
  await Promise.all([lab.n1.startVeer(), lab.n2.startVeer({ flags: ['--answer-ping'] })]);
  await lab.settled();
});
after(() => lab.close());

async function ping(host, address, { seconds = 10, size = 56, from } = {}) {
  const argv = [
    'busybox',
    'ping',
    '-c1',
    `-W${seconds}`,
    `-s${size}`,
    ...(from ? ['-I', from] : []),
    address,
  ];
  const { stdout } = await host.exec(argv, { check: false });
  return stdout.includes(`${size + 8} bytes from ${address}:`) ? 'answered' : 'dropped';
}

const assertAnswers = (host, to, options) =>
  each(Object.values(to), async (address) =>
    assert.equal(await ping(host, address, options), 'answered', `${host.name} to ${address}`),
  );
const assertPingDropped = (dropper, host, to, from) =>
  each(Object.entries(to), ([family, address]) =>
    assertDropped(`${host.name}'s ping to ${address}`, dropper, { family }, () =>
      ping(host, address, { seconds: 1, from: from?.[family] }),
    ),
  );
const assertServed = (client, to, port) =>
  each(combinations(Object.values(to), ['tcp', 'udp']), async ([address, protocol]) =>
    assert.deepEqual(
      await client.reach(address, port, { protocol, timeout: 10_000 }),
      ['a1'],
      `${client.name} to ${address}`,
    ),
  );
const says = async (...args) => (await lab.n1.veer(args, { check: false })).stdout;

describe('source ranges', { concurrency: true }, () => {
  test('bind outside clients on node ports, external IPs and balancer addresses', async () => {
    const { ext, c1, c2, n1, n2 } = lab;
    const { nodePort, externalIP, loadBalancerIP } = services.limited;
    await each(
      [
        [n1.ip, nodePort],
        [externalIP, 80],
        [loadBalancerIP, 80],
      ],
      async ([to, port]) => {
        await each([ext, c1, n1], (client) => assertServed(client, to, port));
        await each(combinations([4, 6], ['tcp', 'udp']), ([family, protocol]) =>
          assertProbeDropped(barred, ext, to[family], port, { protocol, source: ext.otherIp[family] }),
        );
      },
    );
    await each([c2, n2], (client) => assertServed(client, externalIP, 80));
    await assertPathDropped(barred, n2, n1.ip, nodePort);
  });

  test('one bad entry shuts every outside client out, with an Event', async () => {
    await assertPathDropped(barred, lab.ext, lab.n1.ip, services.invalid.nodePort);
    await assertServed(lab.c1, lab.n1.ip, services.invalid.nodePort);
    await until('the Event', async () =>
      (await lab.api.list('v1', 'Event')).some(({ message }) =>
        /"10.0.0.0\/33" is not a CIDR, so every outside client is dropped/.test(message),
      ),
    );
  });

  test('a family without a range is closed, and the health check stays open', async () => {
    const { nodePort, healthCheckNodePort } = services['one-family'];
    await assertServed(lab.ext, [lab.n1.ip[4]], nodePort);
    await assertPathDropped(barred, lab.ext, [lab.n1.ip[6]], nodePort);
    assert.equal((await lab.ext.get(lab.n1.ip[6], healthCheckNodePort)).status, 200);
  });

  test('explain, probe and services name the annotation', async () => {
    const to = `${services.limited.externalIP[4]}:80/tcp`;
    const [explained, refused, probed, listed] = await Promise.all([
      says('explain', '--from', lab.ext.otherIp[4], to),
      says('probe', '--from', lab.ext.otherIp[4], to),
      says('probe', '--from', lab.c1.ip[4], to),
      says('services'),
    ]);
    assert.match(
      explained,
      /^Dropped: 203.0.113.3 is outside the veer.io\/source-ranges of default\/limited/,
    );
    assert.match(explained, /no ping .* outside the source ranges/);
    assert.match(refused, /Fix: add the client to veer.io\/source-ranges/);
    assert.match(probed, /veer answers a ping/);
    assert.match(
      listed,
      /limited +80\/TCP +[\d.]+\(ping\),\*:\d+\(source-ranges\),[\d.]+\(source-ranges\)\(ping\),[\d.]+\(source-ranges\)\(ping\) /,
    );
    assert.match(listed, /invalid .*\(closed\)/);
  });
});

describe('pings', { concurrency: true }, () => {
  test('of any size are answered for pods, the node and outside, within the source ranges', async () => {
    const { ext, c1, n1 } = lab;
    const { clusterIP, externalIP, loadBalancerIP } = services.limited;
    const paths = [
      ...combinations([c1, n1], [clusterIP, externalIP]),
      [ext, loadBalancerIP],
      [ext, externalIP],
    ];
    for (const size of [57, 20_000]) await each(paths, ([client, to]) => assertAnswers(client, to, { size }));
    await assertPingDropped(barred, ext, loadBalancerIP, ext.otherIp);
  });

  test('the flag is the default of its node', async () => {
    await assertAnswers(lab.c2, services.plain.clusterIP);
    await assertPingDropped(droppedByVeer(lab.n1, 'undefined_port'), lab.c1, services.plain.clusterIP);
  });

  test("an address on the node's own link answers", async () => {
    const { externalIP } = services['on-link'];
    await lab.routeTo(lab.n1, externalIP);
    await each([lab.ext, lab.c1], (client) => assertAnswers(client, externalIP));
  });

  test("another Node's address is left to that node", async () => {
    const rules =
      'chain input { type filter hook input priority 0; icmp type echo-request counter drop; icmpv6 type echo-request counter drop; }';
    await lab.n2.exec(['nft', `table inet silent { ${rules}; }`]);
    await each([lab.c1, lab.n1], (client) =>
      assertPingDropped(droppedByRules(lab.n2, 'inet silent'), client, lab.n2.ip),
    );
  });
});

test("a change ends a barred client's UDP flows and keeps its TCP, and a terminating backend answers no ping", async () => {
  const { ext, c1, n1, a1 } = lab;
  const { changing, fading } = services;
  const open = (client, protocol) => client.connect(n1.ip[4], changing.nodePort, { protocol });
  const [tcp, udp, pods] = await Promise.all([open(ext, 'tcp'), open(ext, 'udp'), open(c1, 'udp')]);
  assert.equal(udp.first.backend, 'a1');
  // A rule about the frontend sends the next flow through conntrack, whose entry must end too.
  const rule = `meta nfproto ipv6 udp sport 1 udp dport ${changing.nodePort} drop`;
  await n1.exec([
    'nft',
    `table inet ports { chain early { type filter hook prerouting priority -150; ${rule}; }; }`,
  ]);
  await n1.rulesRead();
  const opened = () => n1.metric('veer_events_total', { event: 'conntrack_flow_opened' });
  const openedBefore = await opened();
  const tracked = await ext.connect(n1.ip[6], changing.nodePort, { protocol: 'udp' });
  assert.deepEqual([tracked.first.backend, await opened()], ['a1', openedBefore + 1]);
  await assertAnswers(c1, fading.clusterIP);
  await changing.patch({ metadata: { annotations: { [RANGES]: exactly(ext.otherIp) } } });
  await fading.setEndpoints([{ host: a1, terminating: true }]);
  await lab.settled();
  await Promise.all([
    each([udp, tracked], (flow) => assertExchangeDropped(barred, flow)),
    each([tcp, pods], async (connection) => assert.equal((await connection.check()).backend, 'a1')),
    assertServed(c1, fading.clusterIP, 80),
    assertPingDropped(droppedByVeer(n1, 'undefined_port'), c1, fading.clusterIP),
  ]);
});

test("the node's firewall judges a ping, and a pod without a hook is no outside client", async () => {
  const { ext, c1, n1 } = lab;
  const { filtered, limited } = services;
  const drops = Object.values(filtered.externalIP)
    .map((ip) => `${familyOf(ip) === 4 ? 'ip' : 'ip6'} daddr ${ip} counter drop;`)
    .join(' ');
  const chains = ['forward', 'output'].map(
    (hook) => `chain ${hook} { type filter hook ${hook} priority 0; ${drops} };`,
  );
  await assertAnswers(ext, filtered.externalIP);
  await n1.exec(['nft', `table inet guard { ${chains.join(' ')} }`]);
  await each([ext, c1, n1], (client) =>
    assertPingDropped(droppedByRules(n1, 'inet guard'), client, filtered.externalIP),
  );
  await n1.exec(['nft', 'delete table inet guard']);
  await n1.rulesRead();

  await n1.proxy.stop();
  const late = await lab.addPod('late', n1, { serve: false });
  await assertServed(late, limited.externalIP, 80);
  await each([limited.clusterIP, limited.externalIP], (to) => assertAnswers(late, to));
});
