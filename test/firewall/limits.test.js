// Rules that veer cannot analyse exactly, very large rulesets, and what doctor reports about them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { withFaults } from '../support/agent/with-faults.js';
import { outcomeOf, until } from '../lab/index.js';
import { each, range } from '../support/concurrency.js';
import { chain, forFamilies, PORTS } from '../support/parity/rules.js';
import {
  byHostTable,
  EVERY_KIND,
  inLab,
  json,
  load,
  nft,
  outcomes,
  PATIENT,
} from '../support/firewall/host-table.js';
import { firewallFindings, ANALYSIS_TIME, trackedPort } from '../support/firewall/inspect.js';
import { byIptables } from '../support/firewall/droppers.js';
import { assertExchangeDropped, assertPathDropped, assertProbeDropped } from '../support/agent/dropped.js';
import { droppedByRules, droppedByVeer } from '../lab/drops.js';

async function applyFixes(node) {
  const findings = await firewallFindings(node);
  assert.ok(findings.length > 0 && findings.every(({ severity }) => severity === 'error'));
  for (const [, command] of findings
    .map(({ fix }) => fix)
    .join()
    .matchAll(/"((?:nft|iptables) [^"]+)"/g))
    await node.exec(command.split(' '));
  await node.rulesRead();
  assert.deepEqual(await firewallFindings(node), []);
}

/**
 * The rules see the backend of a TCP connection that a socket hook has translated, and drop it themselves. They cannot
 * see the backend of UDP or of a bound socket, which tc translates later, so veer drops those.
 */
function assertOwnFlowsDropped(node, address, options) {
  const droppers = {
    tcp: options?.source ? droppedByVeer(node, 'firewall') : byHostTable(node),
    udp: droppedByVeer(node, 'firewall'),
  };
  return each(Object.entries(droppers), ([protocol, dropper]) =>
    assertProbeDropped(dropper, node, address, 80, { protocol, ...options }),
  );
}

inLab('at the limits of the analysis', { flavour: 'ptp' }, (it) => {
  for (const count of [13, 400]) {
    test(`${count} output rules about other addresses spare the node's own flows`, async () => {
      const { n1, b1, near, far } = it;
      const addresses = [
        ...range(count).map((index) => `198.18.${index % 200}.${1 + 2 * (index >> 7)}`),
        b1.ip[4],
      ];
      await load(
        n1,
        chain(
          'output',
          addresses.map((address) => `ip daddr ${address} counter drop`),
        ),
      );
      await n1.rulesRead();
      assert.equal(await outcomes(n1, near.clusterIP, 80), 'a1 saw another');
      await assertOwnFlowsDropped(n1, far.clusterIP[4]);
    });
  }

  test("an output allow-list of addresses passes the node's own flows to those", async () => {
    const { n1, b1, far } = it;
    const allowed = ['198.18.0.0', '198.18.0.2', b1.ip[4], far.clusterIP[4]];
    await load(n1, chain('output', [`ip daddr != { ${allowed} } udp dport { 80, 8080 } drop`]));
    await n1.rulesRead();
    assert.equal(await outcomes(n1, far.clusterIP, 80), 'b1 saw it');
  });

  test("a rule about the node's second address holds for the flows from it", async (t) => {
    const { n1, b1, far } = it;
    const source = '10.0.1.77';
    t.after(() => n1.configure(`address delete ${source}/32 dev lo`));
    // The paused agent receives the address and the rule together.
    await n1.proxy.whilePaused(async () => {
      await n1.configure(`address add ${source}/32 dev lo`);
      await load(n1, chain('output', [`ip saddr ${source} ip daddr ${b1.ip[4]} counter drop`]));
    });
    await n1.rulesRead();
    await assertOwnFlowsDropped(n1, far.clusterIP[4], { source });
    assert.equal(outcomeOf(await n1.probe(far.clusterIP[4], 80)), 'b1');
    const { way } = await json(n1, 'explain', '--from=node', `${far.clusterIP[4]}:80/udp`);
    assert.match(way.firstDroppedFor, /of chain output/);
  });

  test('an early NAT chain that is too long to analyse still takes its flows', async () => {
    const { n1, ext, far } = it;
    const rules = [...range(1100).map((index) => 1000 + index), far.nodePort].map(
      (port) => `${PORTS} dport ${port} redirect to 8080`,
    );
    await load(n1, chain('prerouting', rules, -110, 'nat'));
    await n1.rulesRead();
    assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'n1 saw it');
    assert.match((await firewallFindings(n1))[0].problem, /^chain prerouting-nat-110 .* may act on flows/);
  });

  test("one round of doctor's fixes opens an allow-list to the node's own flows", async () => {
    const { lab, n1, near, far } = it;
    const host = await lab.service('host', { type: 'NodePort', endpoints: [n1] });
    await lab.settled();
    const own = `meta l4proto { tcp, udp } ct original proto-dst { 80, ${host.nodePort} } accept`;
    await load(n1, chain('input', ['ct state established accept', own, `${PORTS} dport 8080 counter drop`]));
    await n1.rulesRead();
    await applyFixes(n1);
    assert.equal(await outcomes(n1, n1.ip, host.nodePort), 'n1 saw it');
    await assertPathDropped(byHostTable(n1), it.ext, n1.ip, 8080);

    await load(
      n1,
      chain('output', [
        'ct state established accept',
        `${PORTS} dport 8080 accept`,
        `${PORTS} dport 80 drop`,
      ]),
    );
    await n1.rulesRead();
    await applyFixes(n1);
    assert.equal(await outcomes(n1, near.clusterIP, 80), 'a1 saw another');
    assert.equal(await outcomes(n1, far.clusterIP, 80), 'b1 saw it');
    await host.delete();
  });

  test("doctor's fixes for an allow-list leave a ban above it in force", async (t) => {
    const { n1, b1, far } = it;
    const iptables = (rule) => n1.exec(['iptables', ...rule.split(' ')]);
    t.after(() => iptables('-F OUTPUT'));
    const rules = [
      '! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP',
      '-p udp --sport 4000 -j DROP',
      `-d ${b1.ip[4]} -j ACCEPT`,
      '-p udp -j DROP',
    ];
    for (const rule of rules) await iptables(`-A OUTPUT ${rule}`);
    await n1.rulesRead();
    await applyFixes(n1);
    const from = (sourcePort) => [far.clusterIP[4], 80, { protocol: 'udp', sourcePort }];
    await assertProbeDropped(byIptables(n1, 'OUTPUT'), n1, ...from(4000));
    assert.equal(outcomeOf(await n1.probe(...from(4001))), 'b1');
  });

  test("doctor names the rules that meet the node's own flows on lo", async () => {
    const { lab, n1, far } = it;
    const host = await lab.service('looped', { endpoints: [n1] });
    await lab.settled();
    const cases = [
      [
        chain('prerouting', [`ip daddr ${far.clusterIP[4]} notrack`], -300),
        /hides from conntrack the SYN of the node's own flows to default\/far,/,
      ],
      [
        chain('prerouting', ['udp dport 8080 redirect to 9'], -110, 'nat'),
        /may stop the node's own flows to .*default\/looped/,
      ],
    ];
    for (const [rules, problem] of cases) {
      await load(n1, rules);
      assert.match((await firewallFindings(n1)).map((finding) => finding.problem).join('\n'), problem);
    }
    await host.delete();
  });

  test("a stateless allow-list passes the node's own flows to a backend on it", async () => {
    const { lab, n1 } = it;
    const host = await lab.service('stateless', { endpoints: [n1] });
    await lab.settled();
    await load(
      n1,
      chain('input', [
        'iif lo accept',
        'meta l4proto ipv6-icmp accept',
        `${PORTS} sport 8080 accept`,
        'meta l4proto udp drop',
      ]),
    );
    await n1.rulesRead();
    assert.deepEqual(await firewallFindings(n1), []);
    assert.equal(await outcomes(n1, host.clusterIP, 80), 'n1 saw it');
    await host.delete();
  });

  test('doctor names the rule where veer cannot be exact, and its fix ends that', async () => {
    const { n1, ext, far } = it;
    const cases = [
      [
        chain('output', [
          'ct state established accept',
          'ct status dnat accept',
          `udp dport ${far.nodePort} counter drop`,
        ]),
        /may stop the node's own flows to default\/far.* without kube-proxy's DNAT/,
        n1,
        byHostTable(n1),
      ],
      [
        chain('prerouting', [`udp dport ${far.nodePort} ct zone set 7`], -300),
        /in a conntrack zone/,
        ext,
        droppedByVeer(n1, 'firewall'),
      ],
    ];
    for (const [rules, problem, client, dropper] of cases) {
      const target = [n1.ip[4], far.nodePort, { protocol: 'udp' }];
      await load(n1, rules);
      await n1.rulesRead();
      await assertProbeDropped(dropper, client, ...target);
      const [finding] = await firewallFindings(n1);
      assert.equal(finding.severity, 'error');
      assert.match(finding.problem, problem);
      assert.match(finding.problem, /of chain \S+ in nftables inet host/);
      for (const [, command] of finding.fix.matchAll(/"(nft [^"]+)"/g)) await n1.exec(command.split(' '));
      await n1.rulesRead();
      assert.equal(outcomeOf(await client.probe(...target)), 'b1', finding.fix);
    }
  });

  test('a rule that neither tc nor conntrack can satisfy stops flows, and doctor says where to move it', async () => {
    const { n1, ext, far } = it;
    const rare = `${PORTS} dport { 8080, ${far.nodePort} } meta mark 7 drop`;
    const onlyTranslated = chain('forward', ['ct status dnat accept', 'meta mark 7 drop']);
    const cases = [
      [
        [chain('prerouting', ['ct status dnat accept', rare], -110)],
        'refused',
        /asks for the NAT of flows to .*default\/far.* priority above dstnat/,
        [chain('prerouting', ['ct status dnat accept', rare], -90)],
      ],
      [
        [onlyTranslated, chain('postrouting', [rare], 90, 'nat')],
        'dropped',
        /may drop flows to .*default\/far.* from a NAT chain.* move the rule to a filter chain/,
        [onlyTranslated, chain('postrouting', [rare], 90)],
      ],
    ];
    const forOutside = async () =>
      (await firewallFindings(n1))
        .map(({ problem, fix }) => `${problem}; ${fix}`)
        .filter((text) => !text.includes("the node's own flows"));
    for (const [rules, outcome, finding, moved] of cases) {
      await load(n1, ...rules);
      await n1.rulesRead();
      if (outcome === 'dropped')
        await assertPathDropped(droppedByVeer(n1, 'firewall'), ext, n1.ip, far.nodePort);
      else assert.equal(await outcomes(ext, n1.ip, far.nodePort, PATIENT), outcome);
      assert.match((await forOutside()).join('\n'), finding);
      await load(n1, ...moved);
      await n1.rulesRead();
      assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
      assert.deepEqual(await forOutside(), []);
    }
  });

  test('doctor only warns of a closed health-check node port where some source may get past', async (t) => {
    const { lab, n1, a1, ext } = it;
    const spec = { type: 'LoadBalancer', externalTrafficPolicy: 'Local', endpoints: [a1] };
    const service = await lab.service('checked', spec);
    await lab.settled();
    const setInput = (policy, rules) => {
      const lines = [
        '*filter',
        `:INPUT ${policy}`,
        '-F INPUT',
        ...rules.map((rule) => `-A INPUT ${rule}`),
        'COMMIT',
      ];
      return n1.exec(['iptables-restore', '--noflush'], { input: `${lines.join('\n')}\n` });
    };
    t.after(() => Promise.all([setInput('ACCEPT', []), service.delete()]));
    const cases = [
      ['ACCEPT', `-s ${ext.ip[4]} -j DROP`, []],
      ['ACCEPT', '-p tcp --dport 30000:32767 -j REJECT', ['error']],
      ['DROP', '-p tcp --dport 22 -j ACCEPT', ['error']],
      ['DROP', `-s ${ext.ip[4]}/24 -j ACCEPT`, ['warning']],
      ['DROP', '-m mark --mark 0x10000/0x10000 -j ACCEPT', ['warning']],
      ['DROP', '-p tcp --dport 30000:32767 -j ACCEPT', []],
    ];
    for (const [policy, rule, severities] of cases) {
      await setInput(policy, ['-m conntrack --ctstate ESTABLISHED -j ACCEPT', '-i lo -j ACCEPT', rule]);
      const findings = (await firewallFindings(n1)).filter(({ problem }) => /health checks/.test(problem));
      assert.deepEqual([rule, findings.map(({ severity }) => severity)], [rule, severities]);
    }
  });

  test("a NAT chain's ban of one address closes nothing else, beside a DNAT that no flow meets", async () => {
    const { n1, ext, far } = it;
    const rules = [
      `ip saddr ${ext.otherIp[4]} counter drop`,
      'meta l4proto tcp meta mark 0x77 redirect to :15001',
    ];
    await load(n1, chain('prerouting', rules, -110, 'nat'));
    await n1.rulesRead();
    assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
    await assertProbeDropped(byHostTable(n1), ext, n1.ip[4], far.nodePort, { source: ext.otherIp[4] });
  });

  test('doctor names the Service that lies between more banned addresses than the regions can hold', async () => {
    const { n1, b1, near, far } = it;
    const beside = [-1, 1].map((step) => b1.ip[4].replace(/\d+$/, (last) => Number(last) + step));
    const others = range(400).map((index) => `198.${18 + (index >> 8)}.${index & 255}.1`);
    await load(n1, chain('output', [`ip daddr { ${[...beside, ...others]} } drop`]));
    await n1.rulesRead();
    assert.equal(outcomeOf(await n1.probe(near.clusterIP[4], 80, { protocol: 'udp' })), 'a1');
    await assertProbeDropped(droppedByVeer(n1, 'firewall'), n1, far.clusterIP[4], 80, { protocol: 'udp' });
    const [finding] = await firewallFindings(n1);
    assert.match(finding.problem, /more addresses or ports than veer has room for.* to default\/far that/);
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
    const rules = forFamilies(lab, (ip, family) => `${ip} saddr @banned${family} counter drop`);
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
    await each([...earlier, ...later], (flow) => assertExchangeDropped(byHostTable(n1), flow));
    const datagrams = [...earlier, ...later].filter(({ options }) => options.protocol === 'udp');
    for (const backend of [b2, a1]) {
      await service.setEndpoints([backend]);
      await lab.settled();
      assert.deepEqual(await reached(datagrams), Array(4).fill(backend.name));
    }
  });

  test('more rules about frontends than the regions can hold still hold, and close no other port', async () => {
    const { n1, ext, near, far } = it;
    const ports = [...range(400).map((index) => 20_000 + 3 * index), near.nodePort];
    const taken = range(400).map(
      (index) => `tcp dport ${index % 2 ? 1000 + index : 40_000 + index} redirect to 9`,
    );
    await load(
      n1,
      chain(
        'prerouting',
        ports.map((port) => `${PORTS} dport ${port} counter drop`),
        -110,
      ),
      chain('prerouting', taken, -110, 'nat'),
    );
    await n1.rulesRead();
    await assertPathDropped(byHostTable(n1), ext, n1.ip, near.nodePort);
    assert.equal(await outcomes(ext, n1.ip, far.nodePort), 'b1 saw another');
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
    const byPrerouting = droppedByRules(n1, 'inet host prerouting-filter-110', 'chain');
    for (const backend of [lab.b1, lab.a1, lab.b1]) {
      await nft(
        n1,
        `add rule inet host blocked ip saddr 100.99.0.1 drop\ninsert rule inet host prerouting-filter-110 ${PORTS} dport ${near.nodePort} counter drop\n`,
      );
      await service.setEndpoints([backend]);
      const reached = async () => outcomeOf(await c1.probe(service.clusterIP[4], 80)) === backend.name;
      await until('the update', reached, { timeout: 3000 });
      await assertPathDropped(byPrerouting, ext, n1.ip, near.nodePort, { after: sleep(100) });
    }
    await n1.rulesRead();
    assert.equal(await trackedPort(n1, ext, n1.ip[4], far.nodePort), 8080);
  });

  test('a new masquerade rule does not wait for a slow analysis of the other rules', async () => {
    const { n1, c1, b1, far } = it;
    const bans = range(900).map(
      (index) => `ip saddr 100.64.${index >> 8}.${index & 255} tcp dport ${1 + index} drop`,
    );
    const slow = range(12).map((priority) => chain('postrouting', bans, priority));
    await load(n1, ...slow, chain('postrouting', [], 90, 'nat'));
    // After this many changes in a row, the agent no longer abandons a running analysis for a newer one.
    for (const count of range(12)) {
      await nft(n1, `add rule inet host postrouting-nat-90 ip daddr 100.99.0.${count} masquerade`);
      await sleep(50);
    }
    await nft(n1, `add rule inet host postrouting-nat-90 ip daddr ${b1.ip[4]} masquerade`);
    const added = performance.now();
    await until('the rule to hold', async () => (await c1.probe(far.clusterIP[4], 80)).source === n1.ip[4]);
    const held = performance.now() - added;
    await n1.rulesRead();
    const read = performance.now() - added;
    assert.ok(held < read / 3, `it held after ${held} ms, and all was read after ${read} ms`);
  });

  // This test comes last, because a legacy table's netfilter hooks can never be removed.
  test('rules that can no longer be read still hold, and so do new ones', async () => {
    const { n1, ext, near, far } = it;
    await n1.exec(
      `iptables-legacy -t nat -A PREROUTING -p tcp --dport ${far.nodePort} -j REDIRECT --to-ports 8080`.split(
        ' ',
      ),
    );
    const reached = async () => outcomeOf(await ext.probe(n1.ip[4], far.nodePort));
    await until('the redirect', async () => (await reached()) === 'n1');
    await sleep(ANALYSIS_TIME.legacy);
    await n1.restartProxy({ env: withFaults({ VEER_TEST_UNREADABLE: '_tables_names$' }) });
    await n1.proxy.logged(/the iptables-legacy rules could not be read/);
    assert.equal(await reached(), 'n1');
    await n1.exec(
      `iptables-legacy -t mangle -A PREROUTING -p tcp --dport ${near.nodePort} -j DROP`.split(' '),
    );
    const byMangle = byIptables(n1, 'PREROUTING', { backend: 'legacy', table: 'mangle' });
    await assertProbeDropped(byMangle, ext, n1.ip[4], near.nodePort);
    assert.equal(outcomeOf(await ext.probe(n1.ip[4], near.nodePort, { protocol: 'udp' })), 'a1');
    await n1.restartProxy({ env: {} });
  });
});
