// The tunnel when something is in its way: firewalls, forgers, nodes that cannot take it, and entry nodes that go.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import net from 'node:net';
import { addAbortSignal } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import ipaddr from 'ipaddr.js';
import { TunnelKind, TunnelLimit, tunnelHeader } from '../../dist/layout/layout.generated.js';
import { deleteConntrackEntries } from '../lab/conntrack.js';
import { droppedByRules, droppedByRulesOrVeer, droppedByVeer } from '../lab/drops.js';
import { listen, startLab, tcpSocket } from '../lab/index.js';
import { datagramOf, opening, TcpFlag } from '../lab/packets.js';
import { sendRaw } from '../lab/raw.js';
import { OUTLAST_MS } from '../lab/shortcuts.js';
import { until } from '../lab/wait.js';
import { veerWithoutConntrack } from '../lab/without-conntrack.js';
import { assertExchangeDropped, assertPathDropped } from '../support/agent/dropped.js';
import {
  assertEchoes,
  chain,
  connectAsItself,
  drops,
  events,
  forwarded,
  KINDS,
  MODES,
  PATIENT,
  peersOf,
  TUNNEL_PORT,
  tunnelTo,
  usedPorts,
  withRules,
} from '../support/agent/tunnel.js';
import { combinations, each, range } from '../support/concurrency.js';
import { inbox } from '../support/parity/fragments.js';

const MAGLEV = { annotations: { 'veer.io/algorithm': 'maglev' } };
const services = {};
const movable = {};
let lab;

const everyTunnelUp = () =>
  each(combinations(lab.nodes, [lab.n1, lab.n2]), ([node, other]) => node !== other && tunnelTo(node, other));

before(async () => {
  lab = await startLab();
  await each(MODES, async (mode) => {
    services[mode] = await forwarded(lab, mode, mode, [lab.b1]);
    movable[mode] = await forwarded(lab, `movable-${mode}`, mode, [lab.a1, lab.b1, lab.b2], MAGLEV);
  });
  await lab.settled();
  await everyTunnelUp();
});
after(() => lab.close());

/** A connection or UDP flow of each kind in each mode, which stay open until the test ends. */
async function connectAll(t) {
  const connections = await each(combinations(MODES, KINDS), ([mode, [family, protocol]]) =>
    connectAsItself(lab, services[mode].loadBalancerIP[family], 80, { protocol }),
  );
  t.after(() => each(connections, (connection) => connection.close({ reset: true })));
  return connections;
}
const assertAllEcho = (connections) => each(connections, (connection) => assertEchoes(connection, 1200));
const fromExt = (verdict) => [
  `ip saddr ${lab.ext.ip[4]} ${verdict}`,
  `ip6 saddr ${lab.ext.ip[6]} ${verdict}`,
];
const assertAllDropped = (dropper, options) =>
  each(MODES, (mode) => assertPathDropped(dropper, lab.ext, services[mode].loadBalancerIP, 80, options));

/** The distinct sources that the backend sees for new flows of every kind: 'client', or 'node'. */
async function sourcesOf(service) {
  const sources = await each(KINDS, async ([family, protocol]) => {
    const answer = await lab.ext.probe(service.loadBalancerIP[family], 80, { protocol, ...PATIENT });
    return { [lab.ext.ip[family]]: 'client', [lab.n1.ip[family]]: 'node' }[answer.source] ?? answer;
  });
  return [...new Set(sources)].join();
}

describe('the firewalls', () => {
  for (const [name, hook, priority] of [
    ['n1', 'prerouting', -110],
    ['n1', 'forward', 0],
    ['n2', 'forward', 0],
  ]) {
    test(`a ${hook} rule on ${name} stops one client's open and new flows`, async (t) => {
      const connections = await connectAll(t);
      const toFrontend = hook === 'prerouting' ? 'th dport 80 ' : '';
      await withRules(t, lab[name], 'ban', chain(hook, fromExt(`${toFrontend}counter drop`), priority));
      const dropper = droppedByRules(lab[name], 'inet ban');
      await sleep(OUTLAST_MS);
      await each(connections, (connection) => assertExchangeDropped(dropper, connection));
      await assertAllDropped(dropper);
      await each(combinations(MODES, KINDS), async ([mode, [family, protocol]]) => {
        const source = lab.ext.otherIp[family];
        const answer = await lab.ext.probe(services[mode].loadBalancerIP[family], 80, {
          protocol,
          source,
          ...PATIENT,
        });
        assert.equal(answer.source, source);
      });
    });
  }

  test("rules like firewalld's on both nodes pass the flows, from their start to their end", async (t) => {
    const rules = [
      'ct state invalid counter drop',
      'ct state established,related accept',
      'tcp flags != syn / syn,ack,fin,rst counter drop',
      'ct status dnat accept',
      'counter reject',
    ];
    const counters = await each([lab.n1, lab.n2], (node) =>
      withRules(t, node, 'zone', chain('forward', rules)),
    );
    const connections = await connectAll(t);
    for (const size of [1200, 1400]) {
      await sleep(OUTLAST_MS);
      await each(connections, (each) =>
        assertEchoes(each, each.options.protocol === 'tcp' ? size * 500 : size),
      );
    }
    await sleep(OUTLAST_MS);
    await each(connections, (connection) => connection.close());
    const streams = connections.filter(({ options }) => options.protocol === 'tcp');
    assert.deepEqual([...new Set(streams.map(({ failure }) => failure))], ['closed']);
    const [invalid, , rejected] = await counters[0]();
    assert.deepEqual({ invalid, rejected }, { invalid: 0, rejected: 0 });
  });

  test('behind "established accept", a ban holds once the conntrack entry is deleted', async (t) => {
    const rules = (ban) => chain('forward', ['ct state established accept', ...ban, 'udp dport 7 drop']);
    await withRules(t, lab.n1, 'ban', rules([]));
    const connections = await connectAll(t);
    await withRules(t, lab.n1, 'ban', rules(fromExt('counter drop')));
    await sleep(OUTLAST_MS);
    await assertAllEcho(connections);
    await each([4, 6], (family) => deleteConntrackEntries(lab.n1, '-s', lab.ext.ip[family]));
    await sleep(OUTLAST_MS);
    await each(connections, (each) => assertExchangeDropped(droppedByRules(lab.n1, 'inet ban'), each));
  });

  test("the entry node's rule can reject, and its flows leave no long-lived entries", async (t) => {
    await withRules(t, lab.n1, 'ban', chain('forward', ['udp dport 7 drop']));
    await lab.n1.exec(['conntrack', '-F']);
    await each(combinations(MODES, [4, 6]), ([mode, family]) =>
      lab.ext.probe(services[mode].loadBalancerIP[family], 80),
    );
    await until(
      'the entries to be about to expire',
      async () => {
        const { stdout } = await lab.n1.exec(['conntrack', '-L', '-p', 'tcp', '--dport', '80']);
        const seconds = [...stdout.matchAll(/^tcp +6 (\d+)/gm)].map(([, left]) => Number(left));
        return seconds.length > 0 && seconds.every((left) => left <= 10);
      },
      { timeout: 5000 },
    );
    await withRules(
      t,
      lab.n1,
      'ban',
      chain('forward', ['meta l4proto tcp reject with tcp reset', 'meta l4proto udp reject']),
    );
    assert.equal(await sourcesOf(services.direct), 'refused');
  });

  test('an ACK that the rules admit does not bring in a SYN that they stop', async (t) => {
    const port = 7001;
    const rules = ['ct state established accept', `tcp sport ${port} tcp flags syn / syn,ack counter drop`];
    const stopped = await withRules(t, lab.n1, 'ban', chain('forward', rules));
    const syn = opening('tcp', lab.ext.ip[4], services.tunnel.loadBalancerIP[4], 80, { sourcePort: port });
    for (const [index, packets] of [
      [syn],
      [{ ...syn, flags: TcpFlag.ACK, seq: syn.seq + 1, ack: 5 }, syn],
    ].entries()) {
      sendRaw(lab.ext, packets);
      await until('the SYN to be stopped', async () => (await stopped())[0] === index + 1, PATIENT);
    }
  });

  test('a rule that sees every packet finds none invalid, although the NIC delivers them in batches', async (t) => {
    const batch = (on) =>
      Promise.all([
        lab.n1.exec(['ethtool', '-K', lab.n1.uplink, 'gro', on ? 'on' : 'off']),
        lab.n1.configure(`link set ${lab.n1.uplink} gro_max_size ${on ? 6000 : 65_536}`),
        lab.switch.exec(['ethtool', '-K', 'n1', 'tso', on ? 'off' : 'on']),
      ]);
    await batch(true);
    t.after(() => batch(false));
    const counted = await withRules(
      t,
      lab.n1,
      'each',
      [
        chain('prerouting', ['tcp sport 7002 ct state invalid counter drop']),
        chain('forward', ['meta length 9999 drop', 'tcp sport 7002 counter']),
      ].join('\n'),
    );
    const connection = await connectAsItself(lab, services.tunnel.loadBalancerIP[4], 80, {
      sourcePort: 7002,
    });
    await assertEchoes(connection, 3_000_000);
    await connection.close();
    const [invalid, seen] = await counted();
    // Two CPUs that check at the same moment can still cost a packet.
    assert.ok(seen > 500 && invalid < seen / 100, `${invalid} of ${seen} were invalid`);
  });

  test("a masquerade rule on the backend's node does not get in the way of conntrack's translation", async (t) => {
    const masquerade = `chain source {\ntype nat hook postrouting priority 90;\nip daddr ${lab.b1.ip[4]} masquerade\n}`;
    const rules = chain('forward', ['ct status dnat accept', 'reject']);
    await withRules(t, lab.n2, 'cni', `${masquerade}\n${rules}`);
    const before = drops(lab.n2).no_route;
    assert.equal(await sourcesOf(services.tunnel), 'client');
    assert.equal(drops(lab.n2).no_route, before);
  });

  test('source ranges hold at the entry node', async (t) => {
    const loadBalancerSourceRanges = [`${lab.ext.otherIp[4]}/32`, `${lab.ext.otherIp[6]}/128`];
    const service = await forwarded(lab, 'ranged', 'tunnel', [lab.b1], { loadBalancerSourceRanges });
    t.after(() => service.delete());
    await lab.settled();
    await assertPathDropped(droppedByVeer(lab.n1, 'source_range'), lab.ext, service.loadBalancerIP, 80);
    const source = lab.ext.otherIp[4];
    assert.equal((await lab.ext.probe(service.loadBalancerIP[4], 80, { source, ...PATIENT })).source, source);
  });
});

test('with direct return, a connection ends at its entry node although its notices come late', async (t) => {
  const sourcePort = 7003;
  const state = async () => {
    const { stdout } = await lab.n1.veer(['flows', `--port=${sourcePort}`, '-o', 'json']);
    return JSON.parse(stdout)[0].state;
  };
  // Each notice waits in a queue of its own for about 50 ms, and so comes after the client's acknowledgement.
  const tc = (command) => lab.switch.exec(['tc', ...command.split(' ')]);
  await tc('qdisc add dev n1 root handle 1: htb');
  t.after(() => tc('qdisc delete dev n1 root'));
  await tc('class add dev n1 parent 1: classid 1:1 htb rate 16kbit burst 1 cburst 1');
  await tc(
    `filter add dev n1 parent 1: protocol ip u32 match ip dport ${TUNNEL_PORT} 0xffff match u8 ${TunnelKind.NOTICE} 0xff at 30 flowid 1:1`,
  );
  const connections = await each([sourcePort + 1, sourcePort], (sourcePort) =>
    connectAsItself(lab, services.direct.loadBalancerIP[4], 80, { sourcePort }),
  );
  await each(connections, (connection) => connection.close());
  await until('the flow to close', async () => (await state()) === 'closed', PATIENT);
});

test("direct replies are counted on the backend's node, and everything else at the entry node", async () => {
  const service = await forwarded(lab, 'counted', 'direct', [lab.b1]);
  await lab.settled();
  await lab.ext.probe(service.loadBalancerIP[4], 80, { size: 100_000, ...PATIENT });
  const countsOn = async (node) => {
    const port = (await usedPorts(node)).find((each) => each.service === service.fullName);
    const echoes = (bytes) => Math.floor(bytes / 100_000);
    return [port.connections, echoes(port.bytesToBackends), echoes(port.bytesFromBackends)];
  };
  await until(
    'the counts',
    async () => {
      assert.deepEqual(await each([lab.n1, lab.n2], countsOn), [
        [1, 1, 0],
        [0, 0, 1],
      ]);
      return true;
    },
    PATIENT,
  );
});

describe('forged packets', () => {
  const INBOX_PORT = 8081;
  const ports = [{ name: 'udp', protocol: 'UDP', port: 80, targetPort: INBOX_PORT }];
  let asks, plain, relay;
  before(async () => {
    asks = await forwarded(lab, 'asks', 'tunnel', [lab.b1, lab.a1], { ports });
    plain = await forwarded(lab, 'plain', 'masquerade', [lab.b1], { ports });
    relay = await lab.service('relay', {
      endpoints: [lab.n2],
      ports: [{ ...ports[0], targetPort: TUNNEL_PORT }],
    });
    await lab.settled();
  });

  /** What n1's programs would send to n2, with the real token unless another is given. */
  function request(family, { service = asks, backend = lab.b1, token, inner } = {}) {
    inner ??= opening('udp', lab.ext.ip[family], service.loadBalancerIP[family], 80);
    inner.payload = Buffer.from(`from port ${inner.sourcePort}`);
    const header = tunnelHeader.encode({
      magic: TunnelLimit.MAGIC,
      kind: TunnelKind.REQUEST,
      backendPort: INBOX_PORT,
      token: token ?? peersOf(lab.n2, lab.n1)[0].token,
    });
    const address = Buffer.from(ipaddr.parse(backend.ip[family]).toByteArray());
    return { inner: inner.payload, payload: Buffer.concat([header, address, datagramOf(inner)]) };
  }
  const send = (host, source, destination, { payload }, port = TUNNEL_PORT) =>
    sendRaw(host, [opening('udp', source, destination, port, { payload })]);

  for (const family of [4, 6]) {
    test(`only a node's programs reach a backend, over IPv${family}`, async (t) => {
      const backend = inbox(t, lab.b1, family, INBOX_PORT);
      const [n1, n2] = [lab.n1.ip[family], lab.n2.ip[family]];
      const forgeries = [];
      for (const [what, dropper, host, source, destination, options, port] of [
        ['a masqueraded pod', lab.n1, lab.c1, lab.c1.ip[family], n2],
        ["a pod with a node's address", lab.n1, lab.c1, lab.n3.ip[family], n2],
        ['a pod of the same node', lab.n2, lab.c2, n1, n2],
        ['a pod, through a Service', lab.n1, lab.c1, lab.c1.ip[family], relay.clusterIP[family], {}, 80],
        ['a host-network pod', lab.n1, lab.n1, n1, n2],
        ['an outside host', lab.n2, lab.ext, lab.ext.ip[family], n2],
        ["an outside host with a node's address", lab.n2, lab.ext, n1, n2, { token: Buffer.alloc(8) }],
      ]) {
        const before = drops(dropper).tunnel_source;
        forgeries.push(request(family, options));
        send(host, source, destination, forgeries.at(-1), port);
        await until(
          `the packet of ${what} to be dropped`,
          () => drops(dropper).tunnel_source > before,
          PATIENT,
        );
      }
      // The router stands in for n1's programs from here on.
      for (const options of [{ service: plain }, { backend: lab.a1 }, { backend: lab.b2 }]) {
        const before = events(lab.n2, 'tunnel_declined');
        forgeries.push(request(family, options));
        send(lab.rtr, n1, n2, forgeries.at(-1));
        await until('the request to be declined', () => events(lab.n2, 'tunnel_declined') > before, PATIENT);
      }
      const ping = { ...opening('icmp', lab.ext.ip[family], lab.b1.ip[family]), type: 'echo' };
      const unknown = drops(lab.n2).unknown_flow;
      send(lab.rtr, n1, n2, request(family, { inner: ping }));
      await until(
        'a packet without ports to be dropped',
        () => drops(lab.n2).unknown_flow > unknown,
        PATIENT,
      );
      const genuine = request(family);
      send(lab.rtr, n1, n2, genuine);
      assert.equal((await backend.senderOf(genuine.inner, 'the real request')).address, lab.ext.ip[family]);
      assert.deepEqual(
        forgeries.flatMap(({ inner }) => backend.copiesOf(inner)),
        [],
      );
    });
  }
});

describe('falling back to masquerading', () => {
  test('switching the mode breaks no open connection', async (t) => {
    const service = await forwarded(lab, 'switched', 'masquerade', [lab.b1]);
    const connections = [];
    t.after(() => each(connections, (connection) => connection.close()));
    for (const mode of ['masquerade', 'tunnel', 'direct', 'masquerade']) {
      await service.patch({ metadata: { annotations: { 'veer.io/forwarding': mode } } });
      // The backends change too, which makes each UDP flow look at its Service again.
      await service.setEndpoints([
        lab.b1,
        { host: lab.b2, ready: false, serving: mode === 'tunnel', terminating: true },
      ]);
      await lab.settled();
      assert.equal(await sourcesOf(service), mode === 'masquerade' ? 'node' : 'client');
      for (const [family, protocol] of KINDS)
        connections.push(await lab.ext.connect(service.loadBalancerIP[family], 80, { protocol, ...PATIENT }));
      await each(connections, async (connection) =>
        assert.deepEqual(await connection.check(), connection.first),
      );
    }
  });

  test('a node that has not yet heard of a Service declines its flows, and loses none', async () => {
    const before = events(lab.n1, 'tunnel_fallback');
    let service;
    await lab.n2.proxy.whilePaused(async () => {
      service = await forwarded(lab, 'news', 'direct', [lab.b1]);
      await lab.settled({ nodes: [lab.n1] });
      assert.equal(await sourcesOf(service), 'node');
    });
    assert.equal(events(lab.n1, 'tunnel_fallback') - before, KINDS.length);
    await lab.settled();
    await tunnelTo(lab.n1, lab.n2);
    assert.equal(await sourcesOf(service), 'client');
  });

  test('a declined flow keeps its backend', async () => {
    await lab.n2.proxy.whilePaused(async () => {
      const service = await forwarded(lab, 'halves', 'tunnel', [lab.a1, lab.b1]);
      await lab.settled({ nodes: [lab.n1] });
      const before = events(lab.n2, 'tunnel_declined');
      const answers = await each(range(40), () => lab.ext.probe(service.loadBalancerIP[4], 80, PATIENT));
      const declined = events(lab.n2, 'tunnel_declined') - before;
      assert.ok(declined > 0);
      assert.ok(answers.filter(({ backend }) => backend === 'b1').length >= declined);
    });
    await lab.settled();
    await everyTunnelUp();
  });

  test('a backend with no route that passes a hook is not tunnelled to', async (t) => {
    await lab.n1.configure([4, 6].map((family) => `route add unreachable ${lab.b1.ip[family]}`));
    t.after(() => lab.n1.configure([4, 6].map((family) => `route delete unreachable ${lab.b1.ip[family]}`)));
    const before = events(lab.n1, 'tunnel_fallback');
    assert.equal(await lab.ext.probe(services.tunnel.loadBalancerIP[4], 80, PATIENT), 'unreachable');
    assert.equal(events(lab.n1, 'tunnel_fallback'), before + 1);
  });

  test('a port that the network blocks is avoided, by UDP flows that were open too', async (t) => {
    const flow = await connectAsItself(lab, services.tunnel.loadBalancerIP[4], 80, { protocol: 'udp' });
    t.after(() => flow.close());
    const nft = (input) => lab.switch.exec(['nft', '-f', '-'], { input });
    await nft(`table bridge block {\n${chain('forward', [`udp dport ${TUNNEL_PORT} drop`])}\n}\n`);
    await tunnelTo(lab.n1, lab.n2, { usable: false });
    assert.equal(await sourcesOf(services.tunnel), 'node');
    assert.equal((await flow.check()).source, lab.n1.ip[4]);
    await nft('delete table bridge block\n');
    await everyTunnelUp();
    assert.equal(await sourcesOf(services.tunnel), 'client');
  });
});

describe('moving to another entry node', () => {
  const addresses = () => MODES.map((mode) => movable[mode].loadBalancerIP);

  /** For each mode and family, a connection to a backend on n1 and one to a backend on n2. */
  async function connectToBothNodes(t) {
    const connections = await each(
      combinations(addresses().flatMap(Object.values), [/^a/, /^b/]),
      ([address, wanted]) =>
        until(`a backend like ${wanted}`, async () => {
          const connection = await connectAsItself(lab, address, 80);
          return wanted.test(connection.first.backend) ? connection : connection.close();
        }),
    );
    t.after(() => each(connections, (connection) => connection.close({ reset: true })));
    return connections;
  }

  test('with Maglev, a connection goes on through each node in turn', async (t) => {
    await withRules(
      t,
      lab.n3,
      'strict',
      chain('forward', ['ct state invalid drop', 'ct status dnat accept', 'reject']),
    );
    const connections = await connectToBothNodes(t);
    for (const node of [lab.n3, lab.n2, lab.n1, lab.n3, lab.n1]) {
      await lab.routeTo(node, ...addresses());
      await each(connections, (connection) => assertEchoes(connection, 100_000));
    }
    assert.equal(events(lab.n3, 'tunnel_resumed'), connections.length);
    const flows = JSON.parse((await lab.n3.veer(['flows', '-o', 'json'])).stdout);
    assert.deepEqual(
      [...new Set(flows.filter(({ path }) => path === 'tunnel').map(({ state }) => state))],
      ['established'],
    );
  });

  test('a connection that no node knows is reset', async (t) => {
    const reset = await withRules(
      t,
      lab.ext,
      'resets',
      chain('input', ['tcp sport 80 tcp flags rst counter']),
    );
    const strays = range(8).map(() =>
      opening('tcp', lab.ext.ip[4], movable.direct.loadBalancerIP[4], 80, { flags: TcpFlag.ACK, ack: 1 }),
    );
    sendRaw(lab.ext, strays);
    await until('a reset for each', async () => (await reset())[0] === strays.length, PATIENT);
  });

  test('a download survives the death of its entry node', async (t) => {
    const sockets = [];
    const server = await listen(
      lab.b1,
      net.createServer((socket) => sockets.push(socket.on('error', () => {}))),
      8082,
    );
    t.after(() => lab.b1.release(server));
    const ports = [{ name: 'tcp', protocol: 'TCP', port: 80, targetPort: 8082 }];
    const downloads = await each(MODES, (mode) =>
      forwarded(lab, `download-${mode}`, mode, [lab.b1], { ...MAGLEV, ports }),
    );
    const balancers = downloads.map(({ loadBalancerIP }) => loadBalancerIP);
    await lab.settled();
    await lab.routeTo(lab.n3, ...balancers);
    const clients = balancers.flatMap(Object.values).map((address) => tcpSocket(lab.ext, address, 80));
    await until('the connections', () => sockets.length === clients.length);

    await lab.switch.configure('link set n3 down');
    t.after(() => lab.switch.configure('link set n3 up'));
    await lab.routeTo(lab.n1, ...balancers);
    const bytes = randomBytes(500_000);
    for (const socket of sockets) socket.end(bytes);
    await each(clients, async (client) =>
      assert.ok((await buffer(addAbortSignal(AbortSignal.timeout(30_000), client))).equals(bytes)),
    );
  });
});

describe('other programs on the entry node', () => {
  for (const mode of ['native', 'generic']) {
    test(`${mode} XDP carries both directions, and the firewall still holds`, async (t) => {
      const connections = await connectAll(t);
      await lab.n1.restartProxy({ flags: [`--xdp=${mode}`] });
      for (const connection of connections) {
        // In tunnel mode XDP forwards two packets of each exchange, so more than one shows that it unwraps too.
        const isDirect = Object.values(services.direct.loadBalancerIP).includes(connection.first.peer);
        await until('XDP to carry most packets', async () => {
          const before = events(lab.n1, 'xdp_forwarded');
          for (let round = 0; round < 20; round++) await assertEchoes(connection, 1000);
          return events(lab.n1, 'xdp_forwarded') - before > (isDirect ? 15 : 30);
        });
        await assertEchoes(connection, connection.options.protocol === 'tcp' ? 500_000 : 3000);
      }
      await withRules(t, lab.n1, 'ban', chain('forward', fromExt('counter drop')));
      await sleep(OUTLAST_MS);
      await each(connections, (each) => assertExchangeDropped(droppedByRules(lab.n1, 'inet ban'), each));
    });
  }

  test('programs without conntrack tunnel only while no rule filters', async (t) => {
    await lab.n1.restartProxy({ flags: [], command: veerWithoutConntrack() });
    assert.equal(await sourcesOf(services.direct), 'client');
    const connections = await connectAll(t);
    await withRules(t, lab.n1, 'ban', chain('forward', fromExt('counter drop')));
    await sleep(OUTLAST_MS);
    await each(connections, (each) => assertExchangeDropped(droppedByRulesOrVeer(lab.n1, 'inet ban'), each));
    await withRules(t, lab.n1, 'ban', chain('forward', ['udp dport 7 drop']));
    assert.equal(await sourcesOf(services.direct), 'node');
  });
});

test('open connections go on while --tunnel-port changes, one node after the other', async (t) => {
  await lab.n1.rulesRead();
  const streams = (await connectAll(t)).filter(({ options }) => options.protocol === 'tcp');
  for (const [node, usable] of [
    [lab.n1, false],
    [lab.n2, true],
  ]) {
    await node.restartProxy({ command: undefined, flags: ['--tunnel-port=9001'] });
    await tunnelTo(lab.n1, lab.n2, { usable });
    await assertAllEcho(streams);
    assert.equal(await sourcesOf(services.tunnel), usable ? 'client' : 'node');
  }
});

test('a backend on a node that still runs kube-proxy is reached by masquerading', async () => {
  await lab.useProxy('nftables', { nodes: [lab.n2] });
  await tunnelTo(lab.n1, lab.n2, { usable: false });
  assert.equal(await sourcesOf(services.direct), 'node');
});
