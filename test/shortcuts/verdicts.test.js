// When a verdict is cached, and how soon a change of rules invalidates it.
import assert from 'node:assert/strict';
import { before, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { byHostTable, inLab, json, load, nft, whileAway } from '../support/firewall/host-table.js';
import { BACKEND_PORT } from '../lab/index.js';
import { connectUntracked, untrackedFlows } from '../lab/shortcuts.js';
import { each, range } from '../support/concurrency.js';
import { assertProbeDropped } from '../support/agent/dropped.js';

const PROMISED_MS = 100;
const forward = (...rules) => `chain forward { type filter hook forward priority 0; ${rules.join('; ')}; }`;

inLab('cached verdicts', {}, (it) => {
  let nextPort = 33_000;
  const run = (command) => it.n1.exec(command.split(' '));
  const target = () => [it.near.clusterIP[4], 80];
  const warmUp = async (options) => (await connectUntracked(it.n1, it.c1, ...target(), options)).close();

  /** Makes `count` connections in a row, and returns how many of them were untracked. */
  async function untrackedOf(count, client = it.c1, options = {}) {
    const first = untrackedFlows(it.n1);
    for (const index of range(count)) {
      const answer = await client.probe(...target(), { sourcePort: options.firstPort + index || undefined });
      assert.equal(answer.backend, 'a1');
    }
    return untrackedFlows(it.n1) - first;
  }

  /**
   * Keeps making connections, from ports on both sides of 60000, and returns the ports that passed later than
   * promised.
   */
  async function passedLate(protocol, change) {
    const probes = [];
    let changedAt = Infinity;
    const changing = change().then(() => (changedAt = performance.now()));
    while (performance.now() < changedAt + 3 * PROMISED_MS) {
      for (const sourcePort of [nextPort, 28_000 + nextPort++]) {
        const isLate = performance.now() > changedAt + PROMISED_MS;
        const probe = it.c1.probe(...target(), { protocol, sourcePort, reset: true, timeout: 400 });
        probes.push(probe.then(({ backend }) => (isLate && backend ? [sourcePort] : [])));
      }
      await sleep(4);
    }
    await changing;
    return (await Promise.all(probes)).flat();
  }

  before(() => run('ipset create banned hash:ip'));

  const CHANGES = {
    'a member of an ipset': {
      prepare: 'iptables-nft -I FORWARD -m set --match-set banned src -j DROP',
      change: () => `ipset add banned ${it.c1.ip[4]}`,
      undo: ['ipset flush banned', 'iptables-nft -D FORWARD 1'],
    },
    'a rule about the backend': {
      protocol: 'udp',
      change: () => `iptables-nft -I FORWARD -d ${it.a1.ip[4]} -j DROP`,
      undo: ['iptables-nft -D FORWARD 1'],
    },
    // A sample flow from a lower port still passes the next two rules.
    'a rule about source ports': {
      change: () => 'iptables-nft -I FORWARD -p tcp --sport 60000:65535 -j DROP',
      undo: ['iptables-nft -D FORWARD 1'],
      sparesLowPorts: true,
    },
    'the same in legacy iptables': {
      protocol: 'udp',
      backend: 'legacy',
      change: () => 'iptables-legacy -I FORWARD -p udp --sport 60000:65535 -j DROP',
      undo: ['iptables-legacy -D FORWARD 1'],
      sparesLowPorts: true,
    },
  };
  for (const [
    name,
    { protocol = 'tcp', backend = 'nft', prepare, change, undo, sparesLowPorts },
  ] of Object.entries(CHANGES)) {
    test(`${name} holds within ${PROMISED_MS} ms, with and without the agent`, async () => {
      for (const isAway of [false, true]) {
        if (prepare) await run(prepare);
        await it.n1.rulesRead();
        await warmUp({ protocol });
        const attempt = () => passedLate(protocol, () => run(change()));
        const passed = await (isAway ? it.n1.proxy.whilePaused(attempt) : attempt());
        const counters = await run(`iptables-${backend} -nvxL FORWARD 1`);
        for (const command of undo) await run(command);
        assert.match(counters.stdout, /^ *[1-9]\d* +\d+ DROP/);
        assert.deepEqual(sparesLowPorts ? passed.filter((port) => port >= 60_000) : passed, []);
        assert.equal(passed.length > 0, Boolean(sparesLowPorts));
      }
    });
  }

  test('a limit and a log see every connection, and status names the rule', async () => {
    for (const statement of [
      'counter limit rate over 1000/second burst 100 packets drop',
      'counter log group 7',
    ]) {
      await load(
        it.n1,
        forward(`ct state new tcp dport ${BACKEND_PORT} ip saddr ${it.c1.ip[4]} ${statement}`),
      );
      await it.n1.rulesRead();
      assert.equal(await untrackedOf(20), 0);
      assert.match((await run('nft list table inet host')).stdout, /counter packets 20 /);
      const { rules } = (await json(it.n1, 'status')).firewall;
      assert.deepEqual(
        rules.map(({ way }) => way),
        ['no cached verdict'],
      );
      await (await connectUntracked(it.n1, it.a2, ...target())).close();
    }
  });

  test('a rule that stops the handshake at any point leaves no verdict', async () => {
    const [client, backend] = [it.c1.ip[4], it.a1.ip[4]];
    for (const rule of [
      `ip saddr ${backend} counter drop`,
      `ip saddr ${client} ct state established counter drop`,
    ]) {
      await load(it.n1, forward(rule));
      await it.n1.rulesRead();
      await sleep(PROMISED_MS);
      const first = untrackedFlows(it.n1);
      await each(range(20), async (index) => {
        await sleep(5 * index);
        await assertProbeDropped(byHostTable(it.n1), it.c1, ...target());
      });
      assert.equal(untrackedFlows(it.n1), first);
    }
  });

  test("one pod's verdict is no use to another that takes its address", async (t) => {
    const [impostor, address] = [it.a2, it.c1.ip[4]];
    await load(it.n1, forward(`iifname ${impostor.veth} counter drop`));
    await it.n1.rulesRead();
    await impostor.configure(`address add ${address}/32 dev eth0`);
    t.after(() => impostor.configure(`address del ${address}/32 dev eth0`));
    const backend = await it.a1.serve(BACKEND_PORT + 1);
    const ports = [{ port: 80, targetPort: BACKEND_PORT + 1 }];
    const { clusterIP } = await it.lab.service('guarded', { ports, endpoints: [it.a1] });
    await it.lab.settled();
    const own = await connectUntracked(it.n1, it.c1, clusterIP[4], 80);
    const first = untrackedFlows(it.n1);
    await assertProbeDropped(byHostTable(it.n1), impostor, clusterIP[4], 80, { source: address });
    assert.equal(untrackedFlows(it.n1), first);
    await own.close();
    backend.close();
  });

  test('a client on a low port goes through the stack', async () => {
    await warmUp();
    assert.equal(await untrackedOf(10, it.c1, { firstPort: 20_000 }), 0);
  });

  test('an IPsec policy, a queue that shapes and a tc filter each see every connection', async () => {
    const changes = [
      ['ip xfrm policy add src 192.0.2.0/24 dst 192.0.2.0/24 dir fwd action block', 'ip xfrm policy flush'],
      ...[it.c1, it.a1].flatMap(({ veth }) => [
        [`tc qdisc add dev ${veth} root tbf rate 1gbit burst 1mb limit 1mb`, `tc qdisc del dev ${veth} root`],
        [`tc qdisc add dev ${veth} ingress`, `tc qdisc del dev ${veth} ingress`],
      ]),
    ];
    for (const [add, remove] of changes) {
      await warmUp();
      await run(add);
      await it.n1.health();
      await sleep(2 * PROMISED_MS);
      assert.equal(await untrackedOf(10), 0, add);
      await run(remove);
    }
  });

  test('without the agent, new connections go through the stack', async () => {
    await warmUp();
    await whileAway(it.n1, 'SIGSTOP', async () => {
      await sleep(PROMISED_MS);
      assert.equal(await untrackedOf(10), 0);
    });
  });

  test("a tunnel's encapsulating packet has the mark that the rules give a first packet", async () => {
    const { n1, n2, b1, c1, far } = it;
    const tunnel = (node, peer, own, other) =>
      node.configure(
        `link add vx type vxlan id 9 local ${node.ip[4]} remote ${peer.ip[4]} dstport 4789`,
        `address add 172.31.0.${own}/30 dev vx`,
        'link set vx up',
        `route replace ${peer.pods.cidr[4]} via 172.31.0.${other}`,
      );
    await Promise.all([tunnel(n1, n2, 1, 2), tunnel(n2, n1, 2, 1)]);
    await nft(
      n1,
      `table inet marks { ${forward(`ct state new ip daddr ${b1.ip[4]} meta mark set 0x10000`)}
        chain output { type filter hook output priority 0; udp dport 4789 meta mark 0x10000 counter; }
      }`,
    );
    await n1.rulesRead();
    await (await connectUntracked(n1, c1, far.clusterIP[4], 80)).close();
    const marked = async () =>
      Number(/packets (\d+)/.exec((await run('nft list table inet marks')).stdout)[1]);
    const [markedBefore, untrackedBefore] = [await marked(), untrackedFlows(n1)];
    for (let round = 0; round < 20; round++) await c1.probe(far.clusterIP[4], 80);
    assert.ok(untrackedFlows(n1) > untrackedBefore);
    assert.equal((await marked()) - markedBefore, 20);
  });
});
