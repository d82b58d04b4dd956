// Which way a flow takes through the node's firewall, what the commands say of it, and what holds without an agent.
import assert from 'node:assert/strict';
import { after, afterEach, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { outcomeOf, startControlPlane, startLab, until } from '../lab/index.js';
import { combinations, each, range } from '../parity/concurrency.js';
import { chain, forFamilies } from '../parity/rules.js';

const SILENCE = { timeout: 400 };
const PATIENT = { timeout: 10_000 };
const PORTS = 'meta l4proto { tcp, udp } th';
const EVERY_KIND = combinations([4, 6], ['tcp', 'udp']);

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

const nft = (node, input) => node.exec(['nft', '-f', '-'], { input });
const load = (node, ...chains) =>
  nft(node, `table inet host\ndelete table inet host\ntable inet host {\n${chains.join('\n')}\n}\n`);
const json = async (node, ...args) =>
  JSON.parse((await node.veer([...args, '-o', 'json'], { check: false })).stdout);
const firewallFindings = async (node) =>
  (await json(node, 'doctor')).findings.filter(({ check }) => check === 'firewall');
const closing = ({ nodePort }) =>
  chain('prerouting', [`${PORTS} dport ${nodePort} drop comment "closed"`], -110);

/** What conntrack takes for the destination of the flow from that port. */
async function trackedDestination(node, { localPort }) {
  const { stdout } = await node.exec(['cat', '/proc/net/nf_conntrack']);
  return Number(new RegExp(`^[^=]*src=\\S+ dst=\\S+ sport=${localPort} dport=(\\d+)`, 'm').exec(stdout)?.[1]);
}

function outcomes(client, addresses, port, options) {
  return each(EVERY_KIND, async ([family, protocol]) => {
    const result = await client.probe(addresses[family], port, { protocol, ...options });
    return result.backend
      ? `${result.backend} saw ${result.source === client.ip[family] ? 'it' : 'another'}`
      : result;
  }).then((all) => [...new Set(all)].join());
}

async function whileAway(node, signal, action) {
  if (signal === 'SIGSTOP') node.proxy.child.kill(signal);
  else await node.proxy.stop(signal);
  try {
    await action();
  } finally {
    if (signal === 'SIGSTOP') node.proxy.child.kill('SIGCONT');
    else await node.restartProxy();
    await node.lab.settled();
  }
}

function inLab(title, options, define) {
  describe(title, () => {
    const it = {};
    before(async () => {
      const lab = await startLab({ controlPlane, ...options });
      const serve = (name, backend) => lab.service(name, { type: 'LoadBalancer', endpoints: [backend] });
      Object.assign(it, lab, { lab, near: await serve('near', lab.a1), far: await serve('far', lab.b1) });
      await lab.settled();
    });
    afterEach(() => load(it.n1).then(() => it.n1.rulesRead()));
    after(() => it.lab.close());
    define(it);
  });
}

function podsWithoutHooks(it) {
  test('a pod that starts while the agent is away is served, and judged as itself', async () => {
    const { lab, n1, b2, near, far } = it;
    const other = await lab.service('other', { endpoints: [b2] });
    await lab.settled();
    let held;
    await whileAway(n1, 'SIGKILL', async () => {
      const [pod, denied] = await each(['late', 'denied'], (name) => lab.addPod(name, n1));
      const rules = forFamilies(lab, (ip, family) => [
        `${ip} saddr ${denied.ip[family]} ${PORTS} dport 8080 drop`,
        `${ip} daddr ${b2.ip[family]} drop`,
      ]);
      await load(n1, chain('forward', rules));
      assert.equal(await outcomes(pod, far.clusterIP, 80, PATIENT), 'b1 saw it');
      assert.equal(await outcomes(pod, near.clusterIP, 80, PATIENT), 'a1 saw it');
      assert.equal(await outcomes(pod, far.loadBalancerIP, 80, PATIENT), 'b1 saw another');
      assert.equal(await outcomes(pod, other.clusterIP, 80, SILENCE), 'dropped');
      assert.equal(await outcomes(denied, far.clusterIP, 80, SILENCE), 'dropped');
      held = await each([near, far], ({ clusterIP }) => pod.connect(clusterIP[4], 80));
    });
    for (const connection of held) assert.deepEqual(await connection.check({ size: 1e6 }), connection.first);
    const flows = await json(n1, 'flows', `--address=${lab.late.ip[4]}`, '--state=established');
    assert.equal(flows.filter(({ protocol, path }) => protocol === 'TCP' && path === 'conntrack').length, 2);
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
    assert.equal(await trackedDestination(n1, guarded.first), near.nodePort);
    assert.equal(await trackedDestination(n1, await ext.probe(n1.ip[4], far.nodePort)), 8080);
    assert.equal(await trackedDestination(n1, await c1.probe(near.clusterIP[4], 80)), 8080);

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
    const [flow] = await json(n1, 'flows', `--port=${guarded.first.localPort}`);
    assert.deepEqual([flow.path, flow.state], ['conntrack', 'established']);
    assert.ok(flow.bytesToBackend > 10_000 && flow.bytesFromBackend > 10_000);
    assert.deepEqual(await firewallFindings(n1), []);
    assert.doesNotMatch(await n1.firewall(), /veer/);
  });

  for (const signal of ['SIGSTOP', 'SIGKILL']) {
    test(`after ${signal}, a new rule still closes a node port`, () =>
      whileAway(it.n1, signal, async () => {
        const { n1, c1, ext, near, far } = it;
        await until('the lease to run out', async () => {
          const result = await c1.probe(far.clusterIP[4], 80);
          return (await trackedDestination(n1, result)) === 80;
        });
        await load(n1, closing(near));
        assert.equal(await outcomes(ext, n1.ip, near.nodePort, SILENCE), 'dropped');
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
      assert.equal(await trackedDestination(n1, flows[0].first), 80);
      await n1.flushFirewall();
      for (const flow of flows) assert.deepEqual(await flow.check(), flow.first);
      assert.equal(await outcomes(c1, far.clusterIP, 80), 'b1 saw it');
      await n1.installCniRules();
    }));

  test("veer's own table is there only while a rule needs conntrack and nothing else turns it on", async () => {
    const { n1, ext, near } = it;
    const hasTable = async () => (await n1.firewall()).includes('table inet veer');
    await n1.flushFirewall();
    await n1.rulesRead();
    assert.equal(await hasTable(), false);
    const allowList = forFamilies(
      it.lab,
      (ip, family) => `${ip} saddr != ${ext.ip[family]} ${PORTS} dport ${near.nodePort} drop`,
    );
    for (const start of ['', 'flush ruleset\n']) {
      await nft(n1, `${start}table inet host {\n${chain('prerouting', allowList, -300)}\n}\n`);
      await n1.rulesRead();
      assert.equal(await outcomes(ext, n1.ip, near.nodePort), 'a1 saw another');
      assert.equal(await outcomes(it.c1, n1.ip, near.nodePort, SILENCE), 'dropped');
      assert.equal(await hasTable(), true);
    }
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
    await load(n1, chain('forward', ['quota over 3 mbytes drop']));
    await sleep(250);
    const results = [];
    while (results.length < 10 && results.at(-1) !== 'dropped')
      results.push(outcomeOf(await connection.check({ size: 1e6, timeout: 1000 })));
    assert.deepEqual(results, ['a1', 'dropped']);
  });

  test('doctor names the rule where veer cannot be exact, and its fix ends that', async () => {
    const { n1, ext, far } = it;
    const cases = [
      [
        chain('output', [
          'ct state established accept',
          'ct status dnat accept',
          `udp dport ${far.nodePort} drop`,
        ]),
        /may stop the node's own flows to default\/far.* without kube-proxy's DNAT/,
        n1,
      ],
      [chain('prerouting', [`udp dport ${far.nodePort} ct zone set 7`], -300), /in a conntrack zone/, ext],
    ];
    for (const [rules, problem, client] of cases) {
      const probe = () =>
        client.probe(n1.ip[4], far.nodePort, { protocol: 'udp', ...SILENCE }).then(outcomeOf);
      await load(n1, rules);
      await n1.rulesRead();
      assert.equal(await probe(), 'dropped');
      const [finding] = await firewallFindings(n1);
      assert.equal(finding.severity, 'error');
      assert.match(finding.problem, problem);
      assert.match(finding.problem, /of chain \S+ in nftables inet host/);
      for (const [, command] of finding.fix.matchAll(/"(nft [^"]+)"/g)) await n1.exec(command.split(' '));
      await n1.rulesRead();
      assert.equal(await probe(), 'b1', finding.fix);
    }
  });

  test("under a list of banned sources that veer cannot read, the node's own flows are judged by their backend", async () => {
    const { lab, n1, a1, b1, b2 } = it;
    const service = await lab.service('banned', { endpoints: [b1] });
    await lab.settled();
    // A bound socket gets no socket hook.
    const open = (options) =>
      each(EVERY_KIND, ([family, protocol]) =>
        n1.connect(service.clusterIP[family], 80, { protocol, source: n1.ip[family], ...options }),
      );
    const reached = (flows, options) => each(flows, (flow) => flow.check(options).then(outcomeOf));
    const earlier = await open();
    const sets = [4, 6].map((family) => `set banned${family} { type ipv${family}_addr; flags timeout; }`);
    const rules = forFamilies(lab, (ip, family) => `${ip} saddr @banned${family} drop`);
    await load(n1, ...sets, chain('input', [...rules, 'ct state invalid drop']));
    await n1.rulesRead();
    const later = await open({ timeout: 900 });
    assert.deepEqual(
      later.map(({ first }) => outcomeOf(first)),
      ['b1', 'b1', 'b1', 'b1'],
    );
    assert.deepEqual(await reached([...earlier, ...later], PATIENT), Array(8).fill('b1'));
    assert.deepEqual(await firewallFindings(n1), []);

    await nft(
      n1,
      [4, 6].map((family) => `add element inet host banned${family} { ${b1.ip[family]} }\n`).join(''),
    );
    assert.deepEqual(await reached([...earlier, ...later], SILENCE), Array(8).fill('dropped'));
    const datagrams = [...earlier, ...later].filter(({ options }) => options.protocol === 'udp');
    for (const backend of [b2, a1]) {
      await service.setEndpoints([backend]);
      await lab.settled();
      assert.deepEqual(await reached(datagrams), Array(4).fill(backend.name));
    }
  });

  test('50,000 rules that change every second hold up neither updates nor the firewall', async () => {
    const { lab, n1, c1, ext, near, far } = it;
    const blocklist = range(50_000).map(
      (index) => `ip saddr 100.${64 + (index >> 16)}.${(index >> 8) & 255}.${index & 255} drop`,
    );
    await load(
      n1,
      `chain blocked {\n${blocklist.join('\n')}\n}`,
      chain('prerouting', ['tcp sport 7 jump blocked'], -110),
    );
    const service = await lab.service('moving', { endpoints: [lab.a1] });
    for (const backend of [lab.b1, lab.a1, lab.b1]) {
      await nft(
        n1,
        `add rule inet host blocked ip saddr 100.99.0.1 drop\ninsert rule inet host prerouting-filter-110 ${PORTS} dport ${near.nodePort} drop\n`,
      );
      await service.setEndpoints([backend]);
      const reached = async () => outcomeOf(await c1.probe(service.clusterIP[4], 80)) === backend.name;
      await until('the update', reached, { timeout: 3000 });
      await sleep(100);
      assert.equal(await outcomes(ext, n1.ip, near.nodePort, SILENCE), 'dropped');
    }
    await n1.rulesRead();
    assert.equal(await trackedDestination(n1, await ext.probe(n1.ip[4], far.nodePort)), 8080);
  });

  podsWithoutHooks(it);

  // Last, because a legacy table keeps its hooks for good.
  test('a new rule counts within 100 ms, and one of legacy iptables within a second', async () => {
    const { n1, ext, near } = it;
    await load(n1, closing(near));
    await sleep(100);
    assert.equal(await outcomes(ext, n1.ip, near.nodePort, SILENCE), 'dropped');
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
    await sleep(1000);
    assert.equal(await outcomes(ext, n1.ip, near.nodePort, SILENCE), 'dropped');
    await legacy('-D');
    await until(
      'the port to open',
      async () => (await outcomes(ext, n1.ip, near.nodePort)) === 'a1 saw another',
    );
  });
});

inLab('on a bridge', { flavour: 'bridge' }, podsWithoutHooks);
inLab('on a bridge with netfilter, over VXLAN', { flavour: 'vxlan' }, podsWithoutHooks);
