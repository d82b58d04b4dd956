// One client asks for more flows than the table holds, and the others must not notice.
// VEER_FLOOD_FLOWS=262144 floods a table of the default size, which takes a few minutes.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { startEcho, startFlood } from '../lab/flood.js';
import { BACKEND_PORT, outcomeOf, startLab, tcpSocket, until } from '../lab/index.js';
import { opening } from '../lab/packets.js';
import { combinations, each, range } from '../support/concurrency.js';
import { tcpCounter } from '../support/parity/counters.js';
import { PATIENT } from '../support/agent/traffic.js';

const FLOODED_TABLE = Number(process.env.VEER_FLOOD_FLOWS ?? 16_384);
const SMALL_TABLE = 1024;
const UDP_PER_SECOND = 20_000;
const SYNS_PER_SECOND = 5000;
/**
 * Long enough to send ten tables' worth of flows at a tenth of the rate, which is all that a busy machine may
 * reach.
 */
const FLOOD_SECONDS = (100 * FLOODED_TABLE) / UDP_PER_SECOND;
/** A client has only so many source ports for each port of a backend. */
const FLOOD_PORTS = range(16, 9000);
/** The router has no route to these, so the answers to their SYNs vanish there. */
const FORGED = range(16, 1).map((number) => ({ 4: `198.18.0.${number}`, 6: `2001:db8:f::${number}` }));
/**
 * One source gets this fraction of the slots that others leave free. One outside address gets the same fraction
 * of that.
 */
const SHARE = 3 / 4;

let lab, web;

/** Without socket hooks, the node's TCP needs the table too. */
async function startEmpty(node, maxFlows) {
  await node.removeProxy();
  await lab.useProxy('veer', { nodes: [node], flags: [`--max-flows=${maxFlows}`], cgroupRoot: false });
}

const json = async (node, ...args) =>
  JSON.parse((await node.veer([...args, '-o', 'json'], { check: args[0] !== 'doctor' })).stdout);
const drops = async (reason) => (await lab.n1.metric('veer_drops_total', { reason })) ?? 0;
const dropsForCapacity = async () => (await drops('source_limit')) + (await drops('table_full'));

async function assertDroppedForShare() {
  assert.ok((await drops('source_limit')) > 0, 'no source_limit was counted');
  assert.equal(await drops('table_full'), 0);
}

async function assertEvicted(...classes) {
  for (const name of classes) {
    const event = `evicted_${name}`;
    assert.ok((await lab.n1.metric('veer_events_total', { event })) > 0, `no ${event} was counted`);
  }
}

/** `top` and `doctor` name one of these addresses. Returns the flows that `top` counts for it. */
async function assertBlamed(addresses) {
  const [{ heaviestSource }, { findings }] = await Promise.all([
    json(lab.n1, 'top', '--count=1', '--interval=100ms'),
    json(lab.n1, 'doctor'),
  ]);
  assert.ok(addresses.includes(heaviestSource?.address), `top names ${JSON.stringify(heaviestSource)}`);
  const words = JSON.stringify(findings).match(/[\da-f:.]+[\da-f]/g) ?? [];
  assert.ok(
    addresses.some((address) => words.includes(address)),
    `doctor names none of ${addresses}: ${JSON.stringify(findings)}`,
  );
  return heaviestSource.flows;
}

/** Open, idle and new flows of a pod and the node, and open ones from outside, to a backend that nobody floods. */
async function startBystanders(t) {
  const { c1, n1, ext, families } = lab;
  const repeatedSyns = () => [c1, n1].map((host) => tcpCounter(host, 'TCPSynRetrans'));
  const repeatedBefore = repeatedSyns();
  const paths = combinations([c1, n1], families, ['tcp', 'udp']);
  const loads = await each(paths, ([host, family, protocol]) =>
    host.load(web.clusterIP[family], 80, { protocol, held: 1, interval: 100, ...PATIENT }),
  );
  const stop = () => each(loads, (load) => load.stop());
  t.after(stop);
  const idle = await each(combinations([c1, n1, ext], families), ([host, family]) =>
    host.connect(web.loadBalancerIP[family], 80, PATIENT),
  );
  t.after(() => each(idle, (connection) => connection.close({ reset: true })));

  return async function assertUnharmed() {
    await each(loads, (load) => load.advance(5));
    const failures = (await stop()).flatMap(({ failures }, index) => {
      const [host, family, protocol] = paths[index];
      return Object.entries(failures).map(
        ([what, count]) => `${host.name}, ${protocol}${family}: ${count} ${what}`,
      );
    });
    assert.deepEqual(failures, []);
    assert.deepEqual(
      await each(idle, async (connection) => outcomeOf(await connection.check())),
      idle.map(() => 'b1'),
    );
    assert.deepEqual(repeatedSyns(), repeatedBefore, 'a SYN was lost');
  };
}

const nft = (host, body) => host.exec(['nft', '-f', '-'], { input: `table inet flood {\n${body}\n}\n` });

/** Conntrack's limit is the machine's, so a flood that filled it would harm other labs and prove nothing. */
function keepOutOfConntrack(node, backend) {
  const rules = combinations(lab.families, ['saddr', 'daddr']).map(
    ([family, end]) => `${family === 4 ? 'ip' : 'ip6'} ${end} ${backend.ip[family]} notrack`,
  );
  return nft(node, `chain untracked { type filter hook prerouting priority raw; ${rules.join('\n')}\n}`);
}

/** A pod on n1, and a Service on another pod that takes SYNs and echoes datagrams on half of its ports. */
async function floodedService(t) {
  const { n1, n2 } = lab;
  const [client, backend] = await Promise.all([
    lab.addPod('flooder', n1, { serve: false }),
    lab.addPod('flooded', n2, { serve: false }),
  ]);
  const [echoed, ignored] = [0, 1].map((parity) => FLOOD_PORTS.filter((port) => port % 2 === parity));
  t.after(startEcho(backend, echoed));
  await Promise.all([
    ...FLOOD_PORTS.map((port) => backend.serve(port, { protocols: ['tcp'] })),
    keepOutOfConntrack(n2, backend),
    // On n1, notrack rules would break the Service. Flushing every rule turns conntrack off there.
    n1.flushFirewall().then(() => t.after(() => n1.installCniRules())),
    // Neither pod has a socket for these datagrams, and ICMP errors would end the flows.
    nft(backend, `chain deaf { type filter hook input priority 0; udp dport { ${ignored} } drop; }`),
    nft(
      client,
      'counter answers {}\nchain deaf { type filter hook input priority 0; meta l4proto udp counter name answers drop; }',
    ),
  ]);
  const ports = combinations(FLOOD_PORTS, ['TCP', 'UDP']).map(([port, protocol]) => ({
    port,
    targetPort: port,
    protocol,
  }));
  const service = await lab.service('flooded', { type: 'LoadBalancer', endpoints: [backend], ports });
  const answers = async () =>
    Number(
      (await client.exec(['nft', 'list', 'counter', 'inet', 'flood', 'answers'])).stdout.match(
        /packets (\d+)/,
      )[1],
    );
  return { client, service, answers };
}

/** Opens connections and keeps them, until n1 drops one. Returns how many are open. */
async function hoard(t, host, address, source) {
  const sockets = [];
  t.after(() => sockets.forEach((socket) => host.release(socket)));
  const open = () => sockets.filter(({ connecting, destroyed }) => !connecting && !destroyed).length;
  const before = await dropsForCapacity();
  const isDropped = async () => (await dropsForCapacity()) > before;
  do {
    assert.ok(
      sockets.length < 2 * SMALL_TABLE,
      `${host.name} holds ${open()} connections, and was never stopped`,
    );
    sockets.push(...range(32).map(() => tcpSocket(host, address, 80, { source }).on('error', () => {})));
    await until(`${host.name}'s connections`, async () => open() === sockets.length || isDropped(), {
      interval: 1,
    });
  } while (!(await isDropped()));
  // The repeated SYNs of unfinished connections would be dropped too, and would stop the next call early.
  for (const socket of sockets) if (socket.connecting) host.release(socket);
  return open();
}

function assertShare(who, held, share) {
  const [least, most] = [0.8 * share * SMALL_TABLE, share * SMALL_TABLE];
  assert.ok(
    held >= least && held <= most,
    `${who}: ${held} connections, wanted ${Math.ceil(least)} to ${most}`,
  );
}

before(async () => {
  lab = await startLab({ proxy: 'none' });
  web = await lab.service('web', { type: 'LoadBalancer', endpoints: [lab.b1] });
});
after(() => lab.close());

describe('the flow table', { concurrency: true }, () => {
  test('forgets the connections of a deleted pod once the backend has reset them', async (t) => {
    const { n3, b2, families } = lab;
    const port = BACKEND_PORT + 1;
    const server = await b2.serve(port);
    t.after(server.close);
    const service = await lab.service('orphans', {
      endpoints: [b2],
      ports: [{ port: 80, targetPort: port }],
    });
    const pod = await lab.addPod('doomed', n3, { serve: false });
    // As under Calico, a packet for a pod that is gone leaves by no device.
    await n3.configure(families.map((family) => `route add blackhole ${n3.pods.cidr[family]} metric 4096`));
    await lab.useProxy('veer', { nodes: [n3] });
    await each(range(50), (index) => pod.connect(service.clusterIP[families[index % 2]], 80, PATIENT));
    const listed = async () => (await json(n3, 'flows', service.name)).length;
    assert.equal(await listed(), 50);

    await pod.remove();
    assert.equal(server.connections.size, 50);
    for (const socket of server.connections) socket.resetAndDestroy();
    const areGone = async () => (assert.equal(await listed(), 0), true);
    await until('the flows to go', areGone, { timeout: 25_000, interval: 2000 });
  });

  describe('serves other pods and the node', { concurrency: false }, () => {
    test('while a pod floods it with UDP, and outside clients with SYNs', async (t) => {
      const { n1, ext, families } = lab;
      const { client, service, answers } = await floodedService(t);
      await startEmpty(n1, FLOODED_TABLE);
      const assertUnharmed = await startBystanders(t);

      const targets = combinations(families, FLOOD_PORTS);
      const datagrams = targets.map(([family, port]) =>
        opening('udp', client.ip[family], service.clusterIP[family], port),
      );
      const syns = combinations(FORGED, targets).map(([ip, [family, port]]) =>
        opening('tcp', ip[family], service.loadBalancerIP[family], port),
      );
      const udp = startFlood(client, datagrams, { perSecond: UDP_PER_SECOND, seconds: 2 * FLOOD_SECONDS });
      t.after(udp.stop);
      // The pod floods alone at first, so that there is no doubt who holds the most.
      await udp.advance(FLOODED_TABLE);
      await assertBlamed(Object.values(client.ip));

      const tcp = startFlood(ext, syns, { perSecond: SYNS_PER_SECOND, seconds: FLOOD_SECONDS });
      t.after(tcp.stop);
      const rates = await Promise.all([udp.advance(10 * FLOODED_TABLE), tcp.advance(2 * FLOODED_TABLE)]);
      t.diagnostic(`${rates[0]} UDP flows and ${rates[1]} SYNs a second; ${await answers()} answers`);

      await assertUnharmed();
      await Promise.all([udp.stop(), tcp.stop()]);
      assert.ok((await answers()) >= FLOODED_TABLE / 4, 'too few of the flows were answered');
      assert.ok(n1.sysctl('net.netfilter.nf_conntrack_count') < FLOODED_TABLE, 'conntrack saw the flood');
      await assertEvicted('udp', 'half_open');
    });

    test('while a pod opens and closes more connections than it holds', async (t) => {
      await startEmpty(lab.n1, SMALL_TABLE);
      const assertUnharmed = await startBystanders(t);
      for (const wave of range((2 * SMALL_TABLE) / 64)) {
        const options = { count: 64, ...PATIENT };
        assert.deepEqual(await lab.a1.reach(web.clusterIP[lab.families[wave % 2]], 80, options), ['b1']);
      }
      await assertUnharmed();
      assert.equal(await dropsForCapacity(), 0);
      await assertEvicted('closed');
    });

    test('while a pod holds all the connections that it can', async (t) => {
      const { n1, a1 } = lab;
      await startEmpty(n1, SMALL_TABLE);
      const held = await hoard(t, a1, web.clusterIP[4]);
      // The pod's other address counts towards the same share.
      const heldToo = await hoard(t, a1, web.clusterIP[6]);
      await (
        await startBystanders(t)
      )();
      assertShare('the pod', held + heldToo, SHARE);
      await assertDroppedForShare();
      assertShare("top's count", await assertBlamed([a1.ip[4]]), SHARE);
    });

    test('while outside clients hold all the connections that they can', async (t) => {
      const { n1, ext } = lab;
      await startEmpty(n1, SMALL_TABLE);
      const assertUnharmed = await startBystanders(t);
      const held = [];
      for (const [ip, family] of combinations([ext.ip, ext.otherIp], lab.families))
        held.push(await hoard(t, ext, web.loadBalancerIP[family], ip[family]));
      await assertUnharmed();
      assertShare('one address', held[0], SHARE * SHARE);
      assertShare(
        'all addresses',
        held.reduce((sum, count) => sum + count),
        SHARE,
      );
      await assertDroppedForShare();
      await assertBlamed([ext.ip[4]]);
    });
  });
});
