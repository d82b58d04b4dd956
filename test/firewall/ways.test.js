// Who translates a flow (tc or conntrack) under the node's firewall, what the commands report about that, and
// which rules still apply without an agent.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { deleteConntrackEntries } from '../lab/conntrack.js';
import { outcomeOf, until } from '../lab/index.js';
import { tcpSocket } from '../lab/sockets.js';
import { veerWithoutConntrack } from '../lab/without-conntrack.js';
import { combinations, each, range } from '../support/concurrency.js';
import { chain, forFamilies, PORTS } from '../support/parity/rules.js';
import { busyDatagrams, busyStream, serveStream } from '../support/firewall/busy-stream.js';
import {
  byHostTable,
  conntrack,
  EVERY_KIND,
  inLab,
  json,
  load,
  NEEDS_CONNTRACK,
  nft,
  outcomes,
  PATIENT,
  whileAway,
} from '../support/firewall/host-table.js';
import {
  conntrackEntryOf,
  firewallFindings,
  trackedPort,
  translatedByConntrack,
} from '../support/firewall/inspect.js';
import { byIptables } from '../support/firewall/droppers.js';
import { assertPathDropped, assertProbeDropped } from '../support/agent/dropped.js';
import { droppedByVeer } from '../lab/drops.js';

const closing = ({ nodePort }) =>
  chain('prerouting', [`${PORTS} dport ${nodePort} counter drop comment "closed"`], -110);

function podsWithoutHooks(it) {
  test('a pod that starts while the agent is down is served, and judged as itself', async () => {
    const { lab, n1, b2, near, far } = it;
    const other = await lab.service('other', { endpoints: [b2] });
    await lab.settled();
    let held;
    await whileAway(n1, 'SIGKILL', async () => {
      const [pod, denied] = await each(['late', 'denied'], (name) => lab.addPod(name, n1));
      const rules = forFamilies(lab, (ip, family) => [
        `${ip} saddr ${denied.ip[family]} ${PORTS} dport 8080 counter drop`,
        `${ip} daddr ${b2.ip[family]} counter drop`,
      ]);
      await load(n1, chain('forward', rules));
      assert.equal(await outcomes(pod, far.clusterIP, 80, PATIENT), 'b1 saw it');
      assert.equal(await outcomes(pod, near.clusterIP, 80, PATIENT), 'a1 saw it');
      assert.equal(await outcomes(pod, far.loadBalancerIP, 80, PATIENT), 'b1 saw another');
      assert.equal(await outcomes(lab.a1, near.clusterIP, 80, PATIENT), 'a1 saw another');
      await each(
        [
          [pod, other],
          [denied, far],
        ],
        ([client, { clusterIP }]) => assertPathDropped(byHostTable(n1), client, clusterIP, 80),
      );
      held = await each([near, far], ({ clusterIP }) => pod.connect(clusterIP[4], 80));
    });
    for (const connection of held) assert.deepEqual(await connection.check({ size: 1e6 }), connection.first);
    const flows = await json(n1, 'flows', `--address=${lab.late.ip[4]}`, '--state=established');
    assert.equal(flows.filter(({ protocol, path }) => protocol === 'TCP' && path === 'conntrack').length, 2);
  });

  test('a backend that starts while the agent is down is reached by every client', async () => {
    const { lab, n1, c1, ext } = it;
    const number = lab.nextHostNumber(n1);
    const first = await lab.addPod('first', n1, { number });
    const service = await lab.service('reborn', { type: 'NodePort', endpoints: [first] });
    await lab.settled();
    await first.remove();
    let held;
    await whileAway(n1, 'SIGKILL', async () => {
      await lab.addPod('reborn', n1, { number });
      await n1.exec(['ip', 'neighbour', 'flush', 'all']);
      await sleep(500); // The firewall lease expires meanwhile.
      assert.match(await outcomes(n1, service.clusterIP, 80, PATIENT), /^reborn saw \w+$/);
      assert.equal(await outcomes(c1, service.clusterIP, 80, PATIENT), 'reborn saw it');
      assert.equal(await outcomes(lab.reborn, service.clusterIP, 80, PATIENT), 'reborn saw another');
      assert.equal(await outcomes(ext, n1.ip, service.nodePort, PATIENT), 'reborn saw another');
      const paths = [
        [n1, service.clusterIP, 80],
        [ext, n1.ip, service.nodePort],
      ];
      held = await each(combinations(paths, EVERY_KIND), ([[client, ip, port], [family, protocol]]) =>
        client.connect(ip[family], port, { protocol }),
      );
    });
    for (const flow of held) assert.equal(outcomeOf(await flow.check(PATIENT)), 'reborn');
  });
}

inLab('on routed veths', { flavour: 'ptp' }, (it) => {
  test('tc translates unless a rule looks at the frontend, and the commands name that rule', async () => {
    const { n1, c1, ext, near, far } = it;
    await load(
      n1,
      chain('prerouting', [`tcp dport ${near.nodePort} meta mark 7 drop comment "no echo"`], -110),
    );
    await n1.rulesRead();
    const guarded = await ext.connect(n1.ip[4], near.nodePort);
    assert.equal((await conntrackEntryOf(n1, ext, guarded.first)).port, near.nodePort);
    assert.equal(await trackedPort(n1, ext, n1.ip[4], far.nodePort), 8080);
    assert.equal(await trackedPort(n1, c1, near.clusterIP[4], 80), 8080);

    const rule =
      /^the rule with handle \d+ of chain prerouting-filter-110 in nftables inet host \("no echo"\)$/;
    const explained = await json(n1, 'explain', `--from=${ext.ip[4]}`, `${n1.ip[4]}:${near.nodePort}`);
    assert.equal(explained.way.by, 'conntrack');
    assert.match(explained.way.reason, rule);
    assert.deepEqual((await json(n1, 'explain', `--from=${c1.ip[4]}`, `${near.clusterIP[4]}:80`)).way, {
      by: 'tc',
    });
    const { firewall } = await json(n1, 'status');
    assert.deepEqual(
      firewall.rules.map(({ way }) => way),
      ['conntrack'],
    );
    assert.match(firewall.rules[0].rule, rule);
    assert.match((await n1.veer(['status'])).stdout, /pods and outside +conntrack +the rule with handle/);

    await guarded.check({ size: 10_000 });
    const [flow] = await json(n1, 'flows', `--address=${ext.ip[4]}`, `--port=${guarded.first.localPort}`);
    assert.deepEqual([flow.path, flow.state], ['conntrack', 'established']);
    assert.ok(flow.bytesToBackend > 10_000 && flow.bytesFromBackend > 10_000);
    assert.deepEqual(await firewallFindings(n1), []);
  });

  for (const signal of ['SIGSTOP', 'SIGKILL']) {
    test(`after ${signal}, a new rule still closes a node port`, () =>
      whileAway(it.n1, signal, async () => {
        const { n1, c1, ext, near, far } = it;
        await until(
          'the lease to run out',
          async () => (await trackedPort(n1, c1, far.clusterIP[4], 80)) === 80,
        );
        await load(n1, closing(near));
        await assertPathDropped(byHostTable(n1), ext, n1.ip, near.nodePort);
        assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
        assert.equal(await outcomes(c1, far.clusterIP, 80), 'b1 saw it');
      }));
  }

  test('flows through conntrack outlive a flush of the rules, also without an agent', () =>
    whileAway(it.n1, 'SIGTERM', async () => {
      const { n1, c1, ext, far } = it;
      const flows = await each(
        combinations(
          [
            [c1, far.clusterIP, 80],
            [ext, n1.ip, far.nodePort],
          ],
          EVERY_KIND,
        ),
        ([[client, ip, port], [family, protocol]]) => client.connect(ip[family], port, { protocol }),
      );
      assert.equal((await conntrackEntryOf(n1, c1, flows[0].first)).port, 80);
      await n1.flushFirewall();
      for (const flow of flows) assert.deepEqual(await flow.check(), flow.first);
      assert.equal(await outcomes(c1, far.clusterIP, 80), 'b1 saw it');
      await n1.installCniRules();
    }));

  test("veer's own table is there only while a rule needs conntrack", async () => {
    const { n1, ext, near } = it;
    const hasTable = async () => (await n1.firewall()).includes('table inet veer');
    await until('the table to go', async () => !(await hasTable()), { timeout: 20_000 });
    await load(n1, chain('forward', ['ip saddr 198.18.0.1 drop']));
    await n1.rulesRead();
    assert.equal(await hasTable(), false);
    // The flush takes NAT away first, and a filter that is left without NAT for that moment does need the table.
    await load(n1);
    await n1.rulesRead();
    await n1.flushFirewall();
    await n1.rulesRead();
    assert.equal(await hasTable(), false);
    const allowList = forFamilies(
      it.lab,
      (ip, family) => `${ip} saddr != ${ext.ip[family]} ${PORTS} dport ${near.nodePort} counter drop`,
    );
    for (const start of ['', 'flush ruleset\n']) {
      await nft(n1, `${start}table inet host {\n${chain('prerouting', allowList, -300)}\n}\n`);
      await n1.rulesRead();
      assert.equal(await outcomes(ext, n1.ip, near.nodePort), 'a1 saw another');
      await assertPathDropped(byHostTable(n1), it.c1, n1.ip, near.nodePort);
      assert.equal(await hasTable(), true);
    }
    await load(n1);
    await n1.installCniRules();
    await until('the table to go', async () => !(await hasTable()), { timeout: 20_000 });
  });

  test('rules that count each packet keep a busy connection off the shortcut', async () => {
    const { n1, c1, near } = it;
    const taken = () => n1.metric('veer_events_total', { event: 'shortcut_taken' });
    const connection = await c1.connect(near.clusterIP[4], 80);
    const start = await taken();
    await until(
      'the shortcut',
      async () => (await connection.check({ size: 1e6 })) && (await taken()) > start + 100,
    );
    await load(n1, chain('forward', ['quota over 3 mbytes counter drop']));
    await sleep(250);
    const results = [];
    while (results.length < 10 && results.at(-1) !== 'dropped')
      results.push(outcomeOf(await connection.check({ size: 1e6, timeout: 1000 })));
    assert.deepEqual(results, ['a1', 'dropped']);
    assert.match(await n1.firewall(), /quota over .* counter packets [1-9]/);
  });

  for (const [way, rules] of Object.entries({
    tc: [],
    conntrack: NEEDS_CONNTRACK,
  })) {
    test(`a ban ends busy flows by ${way} once their conntrack entries are deleted, although the backend speaks`, async (t) => {
      const { lab, n1, c1, ext, a1, b1 } = it;
      const banning = ['ct state established accept', 'ip saddr @banned counter drop', ...rules];
      await load(n1, 'set banned { type ipv4_addr; }', chain('forward', banning), chain('input', banning));
      await n1.rulesRead();
      const paths = [
        [c1, a1],
        [c1, b1],
        [ext, b1],
        [ext, n1],
      ];
      const streams = await each(combinations(paths, [busyStream, busyDatagrams]), ([ends, start]) =>
        start(t, lab, ...ends),
      );
      const banned = [c1.ip[4], ext.ip[4]];
      await sleep(1000);
      await nft(n1, `add element inet host banned { ${banned} }`);
      await n1.rulesRead();
      assert.deepEqual(
        await each(streams, ({ flows }) => flows()),
        streams.map(() => true),
      );
      for (const address of banned) await deleteConntrackEntries(n1, '-s', address);
      await sleep(250);
      const heard = () => streams.map(({ backend }) => backend.bytesRead);
      const before = heard();
      await sleep(1000);
      assert.deepEqual(heard(), before);
      assert.match(await n1.firewall(), /@banned counter packets [1-9]/);

      await nft(n1, 'flush set inet host banned');
      await each(streams, ({ flows, isUdp }) => isUdp && until('UDP to go on', flows));
    });
  }

  test('a thousand connections on which only the server speaks survive their handover to conntrack', async (t) => {
    const { lab, n1, ext, b1 } = it;
    const { server, service } = await serveStream(t, lab, b1);
    const [backends, clients] = [[], []];
    server.on('connection', (socket) => backends.push(socket.on('error', () => {})));
    t.after(() => [...clients, ...backends].forEach((socket) => socket.destroy()));
    while (clients.length < 1000) {
      clients.push(
        ...range(100).map(() =>
          tcpSocket(ext, n1.ip[4], service.nodePort)
            .on('error', () => {})
            .resume(),
        ),
      );
      await until('them to connect', () => backends.length === clients.length);
    }
    await load(n1, chain('forward', NEEDS_CONNTRACK));
    await n1.rulesRead();
    for (const count of [1, 2]) {
      for (const socket of backends) socket.write('x');
      await until('every client to hear', () => clients.every(({ bytesRead }) => bytesRead === count));
    }
  });

  test('busy connections that are masqueraded survive their handover to conntrack', async (t) => {
    const { lab, n1, c1, ext, b1 } = it;
    const pairs = [...Array(4).fill([c1, ext]), ...Array(2).fill([ext, b1])];
    const streams = [];
    for (const [client, backend] of pairs) streams.push(await busyStream(t, lab, client, backend));
    const moved = () => n1.metric('veer_events_total', { event: 'handed_over' });
    const before = await moved();
    await load(n1, chain('forward', NEEDS_CONNTRACK));
    await until('the handovers', async () => (await moved()) >= before + pairs.length);
    await each(streams, (stream) => until('it to go on', stream.flows));
    const entries = await translatedByConntrack(n1);
    for (const { client } of streams)
      assert.ok(
        entries.some(({ sourcePort, port }) => sourcePort === client.localPort && port === client.remotePort),
      );
  });

  test('a pod that calls itself keeps its source in its handover to conntrack, and explain knows each source', async () => {
    const { n1, a1, near } = it;
    const open = () =>
      each(EVERY_KIND, ([family, protocol]) =>
        a1.connect(near.clusterIP[family], 80, { protocol, ...PATIENT }),
      );
    const explained = async () =>
      (await json(n1, 'explain', `--from=${a1.ip[4]}`, `${near.clusterIP[4]}:80`)).backends[0].sees.address;
    const earlier = await open();
    assert.deepEqual([earlier[0].first.source, await explained()], Array(2).fill(near.clusterIP[4]));
    await load(n1, chain('forward', NEEDS_CONNTRACK));
    await n1.rulesRead();
    const later = await open();
    assert.notEqual(later[0].first.source, near.clusterIP[4]);
    assert.equal(later[0].first.source, await explained());
    for (const flow of [...earlier, ...later]) {
      assert.deepEqual(await flow.check(), flow.first);
      assert.equal((await conntrackEntryOf(n1, a1, flow.first, flow.options.protocol)).port, 80);
    }
  });

  test("a pod's flow to itself that one rule has stopped does not get past the next", async () => {
    const { n1, a1, near } = it;
    const rulesets = [
      chain('forward', ['udp dport 8080 counter drop']),
      chain('prerouting', ['fib daddr type local udp sport 8080 counter drop'], -300),
    ];
    for (const rules of rulesets) {
      await load(n1, rules);
      await n1.rulesRead();
      await assertProbeDropped(byHostTable(n1), a1, near.clusterIP[4], 80, {
        protocol: 'udp',
        sourcePort: 4100,
      });
    }
  });

  test("a flow is masqueraded although one of kube-proxy's has left its replies' tuple in TIME-WAIT", async () => {
    const { n1, c1, a1, near } = it;
    const original = `-s ${c1.ip[4]} -d ${near.clusterIP[4]} -p tcp --sport 5000 --dport 80`;
    await conntrack(n1, `-I ${original} --dst-nat ${a1.ip[4]}:8080 --state TIME_WAIT -t 120`);
    const { backend, source } = await c1.probe(near.loadBalancerIP[4], 80, { sourcePort: 5000 });
    assert.equal(backend, 'a1');
    assert.notEqual(source, c1.ip[4]);
  });

  test("a NAT chain's drop holds for flows that need conntrack", async () => {
    const { n1, ext, a1, near, far } = it;
    const dropping = forFamilies(it.lab, (ip, family) => `${ip} daddr ${a1.ip[family]} counter drop`);
    await load(n1, chain('forward', NEEDS_CONNTRACK), chain('postrouting', dropping, 90, 'nat'));
    await n1.rulesRead();
    await assertPathDropped(droppedByVeer(n1, 'firewall'), ext, n1.ip, near.nodePort);
    assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
  });

  podsWithoutHooks(it);

  // This test comes last, because a legacy table's netfilter hooks can never be removed.
  test('a new rule counts within 100 ms, and one of legacy iptables within a second', async () => {
    const { n1, ext, near } = it;
    await load(n1, closing(near));
    await assertPathDropped(byHostTable(n1), ext, n1.ip, near.nodePort, { after: sleep(100) });
    await load(n1);
    await n1.rulesRead();
    assert.equal(await outcomes(ext, n1.ip, near.nodePort), 'a1 saw another');

    const legacy = (verb) =>
      each(EVERY_KIND, ([family, protocol]) =>
        n1.exec([
          family === 4 ? 'iptables-legacy' : 'ip6tables-legacy',
          ...`--wait -t mangle ${verb} PREROUTING -p ${protocol} --dport ${near.nodePort} -j DROP`.split(' '),
        ]),
      );
    await legacy('-A');
    const byMangle = byIptables(n1, 'PREROUTING', { backend: 'legacy', table: 'mangle' });
    await assertPathDropped(byMangle, ext, n1.ip, near.nodePort, { after: sleep(1000) });
    await legacy('-D');
    await until(
      'the port to open',
      async () => (await outcomes(ext, n1.ip, near.nodePort)) === 'a1 saw another',
    );
  });
});

inLab('without conntrack', { proxyOptions: { command: veerWithoutConntrack() } }, (it) => {
  test('flows that need conntrack are dropped and counted, and doctor says why', async () => {
    const { n1, c1, ext, near, far } = it;
    await load(
      n1,
      chain('prerouting', [`${PORTS} dport ${near.nodePort} limit rate over 1000/second drop`], -110),
    );
    await n1.rulesRead();
    await each([ext, c1], (client) =>
      assertPathDropped(droppedByVeer(n1, 'firewall'), client, n1.ip, near.nodePort),
    );
    assert.ok((await n1.metric('veer_drops_total', { reason: 'firewall' })) >= EVERY_KIND.length);
    assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
    const [{ severity, problem }] = await firewallFindings(n1);
    assert.equal(severity, 'error');
    assert.match(problem, /in nftables inet host needs flows to default\/near to go through conntrack/);
  });

  test('a pod with no hook is dropped and counted until it has one', async () => {
    const { lab, n1, far } = it;
    await whileAway(n1, 'SIGKILL', async () => {
      await assertPathDropped(droppedByVeer(n1, 'no_hook'), await lab.addPod('late', n1), far.clusterIP, 80);
    });
    assert.ok((await n1.metric('veer_drops_total', { reason: 'no_hook' })) >= EVERY_KIND.length);
    assert.equal(await outcomes(lab.late, far.clusterIP, 80), 'b1 saw it');
  });
});

inLab('on a bridge', { flavour: 'bridge' }, podsWithoutHooks);
inLab('on a bridge with netfilter, over VXLAN', { flavour: 'vxlan' }, podsWithoutHooks);
