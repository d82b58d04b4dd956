// Flows that begin under a cached verdict: they skip conntrack, and get their entries if they last.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { join } from 'node:path';
import { before, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  byHostTable,
  conntrack,
  EVERY_KIND,
  inLab,
  load,
  nft,
  whileAway,
} from '../support/firewall/host-table.js';
import { conntrackEntries, conntrackEntryOf } from '../support/firewall/inspect.js';
import { BACKEND_PORT, exec, REPOSITORY, SCRATCH, until } from '../lab/index.js';
import { connectUntracked, eventCount, exchange, untrackedFlows, OUTLAST_MS } from '../lab/shortcuts.js';
import { udpSocket } from '../lab/sockets.js';
import { each } from '../support/concurrency.js';
import { assertNothingInvalid, byStrictTable, denyByDefault } from '../support/firewall/strict.js';
import { assertExchangeDropped, assertProbeDropped } from '../support/agent/dropped.js';

inLab('untracked flows, under default deny', { offload: false }, (it) => {
  const stateOf = async ({ first }) => (await conntrackEntryOf(it.n1, it.c1, first))?.state;
  let backend, service;
  before(async () => {
    await denyByDefault(it.n1);
    backend = await it.a1.serve(BACKEND_PORT + 1);
    const ports = ['TCP', 'UDP'].map((protocol) => ({ port: 80, targetPort: BACKEND_PORT + 1, protocol }));
    service = await it.lab.service('own', { ports, endpoints: [it.a1] });
    await it.lab.settled();
  });

  /** The client's connection, and the backend's end of it. */
  async function bothEnds(family = 4) {
    const client = await connectUntracked(it.n1, it.c1, service.clusterIP[family], 80);
    return [
      client,
      [...backend.connections].find(({ remotePort }) => remotePort === client.first.sourcePort),
    ];
  }

  async function assertBackendSpeaksFirst([client, server]) {
    const sent = randomBytes(2 ** 21);
    let received = 0;
    client.socket.removeAllListeners('data').on('data', ({ length }) => (received += length));
    server.write(sent);
    await until('the client has it all', () => received === sent.length);
  }

  test('a short connection and a query leave nothing in conntrack', async () => {
    for (const [family, protocol] of EVERY_KIND) {
      // A sweep may find one of these connections open and give it an entry, so one entry is allowed.
      const ports = [];
      while (ports.length < 4) {
        const connection = await connectUntracked(it.n1, it.c1, it.far.clusterIP[family], 80, { protocol });
        ports.push(connection.first.localPort);
        await connection.close();
      }
      const tracked = (await conntrackEntries(it.n1)).filter(
        (entry) =>
          entry.protocol === protocol &&
          entry.source === it.c1.ip[family] &&
          ports.includes(entry.sourcePort),
      );
      assert.ok(tracked.length <= 1, JSON.stringify(tracked));
    }
  });

  test('an idle connection gets its entry, hears its backend first, and is seen to end', async () => {
    await each([await bothEnds(4), await bothEnds(6)], async (ends) => {
      await until('it has its entry', async () => (await stateOf(ends[0])) === 'ESTABLISHED', {
        timeout: 3000,
      });
      await assertBackendSpeaksFirst(ends);
      await ends[0].close();
      await until('conntrack sees the end', async () => (await stateOf(ends[0])) === 'TIME_WAIT');
    });
    await assertNothingInvalid(it.n1);
  });

  test('without the agent, the next packet of any kind gives a connection its entry', async () => {
    const next = {
      'data from the backend': [assertBackendSpeaksFirst, 'ESTABLISHED'],
      'data from the client': [([client]) => exchange(client, 2 ** 21), 'ESTABLISHED'],
      "the backend's FIN": [([client, server]) => once((server.end(), client.socket), 'close'), 'TIME_WAIT'],
      "the client's FIN": [([client]) => client.close(), 'TIME_WAIT'],
      'a reset': [([client, server]) => once((client.socket.resetAndDestroy(), server), 'error'), 'CLOSE'],
    };
    const connections = [];
    for (const [index] of Object.keys(next).entries()) connections.push(await bothEnds(index % 2 ? 6 : 4));
    await whileAway(it.n1, 'SIGSTOP', async () => {
      await sleep(OUTLAST_MS);
      await each(Object.entries(next), async ([name, [send, state]], index) => {
        await send(connections[index]);
        await until(`${state} after ${name}`, async () => (await stateOf(connections[index][0])) === state);
      });
    });
    await assertNothingInvalid(it.n1);
  });

  test('a connection that is half closed, or in full flow, gets its entry too', async () => {
    const [halfClosed, server] = await bothEnds();
    server.unpipe(server).allowHalfOpen = true;
    halfClosed.socket.end();
    const [busy] = await bothEnds();
    await whileAway(it.n1, 'SIGSTOP', async () => {
      for (const end = performance.now() + OUTLAST_MS; performance.now() < end;)
        await exchange(busy, 2 ** 20);
      await assertBackendSpeaksFirst([halfClosed, server]);
      assert.deepEqual([await stateOf(busy), await stateOf(halfClosed)], ['ESTABLISHED', 'CLOSE_WAIT']);
    });
    await assertNothingInvalid(it.n1);
  });

  test('a connection outlasts a ban of new connections, until its entry is deleted', async (t) => {
    const [connection, server] = await bothEnds();
    await nft(it.n1, `add element inet strict banned { ${it.c1.ip[4]} }`);
    t.after(() => denyByDefault(it.n1));
    await until('it has its entry', () => stateOf(connection), { timeout: 3000 });
    await exchange(connection, 100);
    await conntrack(it.n1, `-D -p tcp --sport ${connection.first.localPort}`);
    await assertExchangeDropped(byStrictTable(it.n1), connection);
    // No reset gets through, and an end that stayed open would retransmit into the next tests' count of INVALID.
    await Promise.all([connection.close({ reset: true }), once(server.resetAndDestroy(), 'close')]);
  });

  test('a banned UDP client is judged as new, since it had no entry to delete', async (t) => {
    const flow = await connectUntracked(it.n1, it.c1, service.clusterIP[4], 80, { protocol: 'udp' });
    await nft(it.n1, `add element inet strict banned { ${it.c1.ip[4]} }`);
    t.after(() => denyByDefault(it.n1));
    await sleep(OUTLAST_MS);
    // A sweep may have given the flow an entry before its answer arrived.
    await conntrack(it.n1, '--flush');
    await assertExchangeDropped(byStrictTable(it.n1), flow);
  });

  test("a second query after the first one's answer needs no entry, if the sample flow sent one", async () => {
    const target = [service.clusterIP[6], 80, { protocol: 'udp' }];
    await until('a flow that asks twice and stays untracked', async () => {
      const before = untrackedFlows(it.n1);
      const flow = await it.c1.connect(...target);
      await exchange(flow, 10);
      return untrackedFlows(it.n1) > before && !(await conntrackEntryOf(it.n1, it.c1, flow.first, 'udp'));
    });
  });

  test('sweeps that run while connections exchange packets harm none', async () => {
    const { n1, c1, a1, lab } = it;
    const [tool, port] = [join(SCRATCH, 'connections'), BACKEND_PORT + 3];
    await exec(['cc', '-O2', '-o', tool, join(REPOSITORY, 'bench/cluster/connections.c')]);
    const server = a1.spawn([tool, 'serve', port]);
    const { clusterIP } = await lab.service('brisk', {
      ports: [{ port: 80, targetPort: port }],
      endpoints: [a1],
    });
    await lab.settled();
    const before = await eventCount(n1, 'flow_tracked');
    // Each change of the rules starts a sweep.
    await until('sweeps have met 10 connections', async () => {
      const load = c1.exec([tool, clusterIP[4], 80, 0.5, 'closing']);
      for (const verb of ['add', 'delete', 'add', 'delete'])
        await sleep(100).then(() => nft(n1, `${verb} element inet strict banned { 192.0.2.9 }`));
      assert.equal(JSON.parse((await load).stdout).failed, 0);
      return (await eventCount(n1, 'flow_tracked')) >= before + 10;
    });
    await server.stop();
    await assertNothingInvalid(n1);
  });

  test('an answer that is late or in fragments arrives, and so does a refusal', async () => {
    const port = BACKEND_PORT + 2;
    const slow = await it.lab.service('slow', {
      ports: [{ port: 53, targetPort: port, protocol: 'UDP' }],
      endpoints: [it.a1],
    });
    await it.lab.settled();
    for (const family of [4, 6]) {
      const server = udpSocket(it.a1, family, { source: it.a1.ip[family], sourcePort: port });
      server.on('message', (query, from) => {
        const { delay = 0, size = 10 } = JSON.parse(query);
        setTimeout(() => server.send(Buffer.alloc(size), from.port, from.address), delay);
      });
      /** What comes back, and whether the flow began untracked. */
      async function ask(query) {
        const socket = udpSocket(it.c1, family);
        await new Promise((resolve) => socket.connect(53, slow.clusterIP[family], resolve));
        const before = untrackedFlows(it.n1);
        socket.send(JSON.stringify(query));
        const outcome = await once(socket, 'message', { signal: AbortSignal.timeout(10_000) }).then(
          ([answer]) => answer.length,
          ({ code }) => code,
        );
        it.c1.release(socket);
        return { outcome, isUntracked: untrackedFlows(it.n1) > before };
      }
      const untracked = (query) =>
        until('an untracked query', async () => {
          const result = (await ask({})).isUntracked && (await ask(query));
          return result.isUntracked && result.outcome;
        });
      // The longer wait outlasts a sweep, and the first timeout of most entries that veer inserts.
      assert.equal(await untracked({ delay: family === 4 ? 3500 : OUTLAST_MS }), 10);
      assert.equal(await untracked({ size: 1400 }), 1400);
      assert.equal(await untracked({ size: 4000 }), 4000);
      await untracked({});
      it.a1.release(server);
      assert.equal((await ask({})).outcome, 'ECONNREFUSED');
    }
  });

  test('a replay keeps its order where RPS spreads packets over the CPUs', async (t) => {
    const { n1, ext, near } = it;
    const spread = (mask) =>
      n1.exec([
        ...['unshare', '--mount', 'sh', '-ec'],
        `mount -t sysfs sysfs /sys; echo ${mask} | tee /sys/class/net/${n1.uplink}/queues/rx-*/rps_cpus`,
      ]);
    await spread(3);
    t.after(() => spread(0));
    const connections = [];
    while (connections.length < 20)
      connections.push(await connectUntracked(n1, ext, n1.ip[4], near.nodePort));
    await until('each has its entry', async () => {
      const entries = await each(connections, ({ first }) => conntrackEntryOf(n1, ext, first));
      return entries.every((entry) => entry?.state === 'ESTABLISHED');
    });
    await each(connections, (connection) => exchange(connection, 100));
  });

  test('where the rules label connections, an entry gets the labels of its first packet', async () => {
    const { n1, c1, ext, far } = it;
    const labelling = (rule) =>
      load(
        n1,
        `chain labels { type filter hook postrouting priority 95; th dport ${BACKEND_PORT} ${rule}; }`,
      );
    await labelling('ct state new ct label set 28');
    await n1.rulesRead();
    const openAll = async () => {
      const flows = [];
      for (const [family, protocol] of EVERY_KIND) {
        flows.push(await connectUntracked(n1, c1, far.clusterIP[family], 80, { protocol }));
        flows.push(await connectUntracked(n1, ext, n1.ip[family], far.nodePort, { protocol }));
      }
      return flows;
    };
    const [busy, [idle]] = [await openAll(), await openAll()];
    await sleep(OUTLAST_MS);
    await each(busy, (flow) => exchange(flow, 100));
    await until('the idle one has its entry', () => stateOf(idle));
    await labelling('ct label & 28 != 28 counter drop');
    await each([...busy, idle], async (flow) => assert.deepEqual(await flow.check(), flow.first));
    await assertProbeDropped(byHostTable(n1), c1, far.clusterIP[4], 80, { sourcePort: 20_001 });
    await assertNothingInvalid(n1);
  });

  test('a ban that drops or rejects a routed replay spares the connection all the same', async (t) => {
    t.after(() => denyByDefault(it.n1));
    it.n1.sysctl('net.netfilter.nf_conntrack_tcp_loose', '1');
    const labels = 'chain labels { type filter hook postrouting priority 95; ct label set 28; }';
    for (const ban of ['drop', 'reject with tcp reset']) {
      await load(it.n1, labels);
      await it.n1.rulesRead();
      const ends = await bothEnds();
      await whileAway(it.n1, 'SIGSTOP', async () => {
        const rule = `meta l4proto tcp ct state != established ${ban}`;
        await load(it.n1, labels, `chain ban { type filter hook forward priority -20; ${rule}; }`);
        await sleep(OUTLAST_MS);
        await assertBackendSpeaksFirst(ends);
        await load(it.n1);
      });
    }
  });

  test('a packet that is too big for its route gets its ICMP error', async () => {
    await it.n1.configure(`route add ${it.b1.ip[4]} via ${it.n2.ip[4]} mtu 1200`);
    await sleep(100);
    const connection = await connectUntracked(it.n1, it.c1, it.far.clusterIP[4], 80);
    await exchange(connection, 10_000);
    assert.match((await it.c1.exec(['ip', 'route', 'get', it.far.clusterIP[4]])).stdout, /mtu 1200/);
    await it.n1.configure(`route del ${it.b1.ip[4]}`);
  });

  test('a direct connection with the tuple of an untracked flow is kept apart from it', async () => {
    const [connection] = await bothEnds();
    const sourcePort = connection.first.localPort;
    const direct = await it.c1.connect(it.a1.ip[4], BACKEND_PORT + 1, { sourcePort });
    assert.equal(direct.first.peer, it.a1.ip[4]);
    await each([connection, direct], (flow) => exchange(flow, 100));
  });
});
