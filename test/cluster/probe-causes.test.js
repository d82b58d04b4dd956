// `veer probe` names each cause of a failure. Every case makes a real fault, on an overlay.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { startLab, until } from '../lab/index.js';
import { unpacked } from '../lab/neighbours.js';
import {
  about,
  argumentsOf,
  assertCause,
  assertNothingOpen,
  countedOn,
  probe,
  withChains,
} from '../support/agent/probe.js';
import { chain, PORTS } from '../support/parity/rules.js';

const WRONG_PORTS = ['TCP', 'UDP'].map((protocol) => ({
  name: protocol.toLowerCase(),
  protocol,
  port: 80,
  targetPort: 9090,
}));

let lab, n1, n2, c1, a1, b1, b2, web, far;

before(async () => {
  lab = await startLab({ flavour: 'vxlan', nodeCount: 2, offload: false });
  ({ n1, n2, c1, a1, b1, b2 } = lab);
  web = await lab.service('web', { type: 'NodePort', endpoints: [a1, b1] });
  far = await lab.service('far', { endpoints: [b1] });
  await lab.settled();
});
after(() => lab?.close());

const onlyBackend = async (...args) => (await probe(n1, ...args)).backends[0];

test('a backend that does not listen is told from a target port that none serves', async () => {
  const deaf = await lab.addPod('deaf', n2, { serve: false });
  const half = await lab.service('half', { endpoints: [a1, deaf] });
  const wrong = await lab.service('wrong', { endpoints: [a1, b1], ports: WRONG_PORTS });
  await lab.settled();
  for (const [from, options] of [
    [c1, {}],
    [n1, { family: 6, protocol: 'udp' }],
  ]) {
    const report = await probe(n1, from, half, options);
    assert.equal(report.summary, '1 of 2 backends of default/half failed.');
    assertCause(about(report, a1), 'answered', 'none');
    assertCause(about(report, deaf), 'refused', 'not_listening', /Nothing listens on .*:8080/);
    assert.ok(about(report, deaf).milliseconds > 0);
  }
  for (const [from, options] of [
    [n1, {}],
    [c1, { protocol: 'udp' }],
  ]) {
    for (const backend of (await probe(n1, from, wrong, options)).backends)
      assertCause(backend, 'refused', 'target_port', /No backend listens on port 9090/, /targetPort/);
  }
  assertCause(
    await onlyBackend(c1, half, { flags: [`--backend=${deaf.ip[4]}`] }),
    'refused',
    'not_listening',
  );
  await withChains(n2, chain('forward', ['udp dport 8080 reject']), async () => {
    assertCause(
      await onlyBackend(c1, far, { protocol: 'udp' }),
      'refused',
      'rejected',
      /A firewall rejected the request/,
    );
  });
  const { stdout, code } = await n1.veer(argumentsOf(c1, half), { check: false });
  assert.equal(code, 1);
  assert.match(stdout, /^10\.244\.1\.\d+:8080 +n1 +answered +[\d.]+ ms +1430$/m);
  assert.match(
    stdout,
    /^10\.244\.2\.\d+:8080 +n2 +refused +[\d.]+ ms +- +not_listening\n\n.*\n {2}Nothing listens.*\n {2}Fix: /m,
  );
});

test("a drop in this node's netfilter is named by its hook, chain and rule", async () => {
  const policy = `chain tenant {
    ip daddr 192.0.2.1 drop
    ct state invalid drop
    ip daddr ${a1.ip[4]} return
    ip daddr 10.244.0.0/16 ${PORTS} dport 8080 drop comment "deny b1"
    ip6 daddr ${b1.ip[6]} reject with tcp reset
  }`;
  await withChains(n1, `${policy}\n${chain('forward', ['iifname "cni0" jump tenant'])}`, async () => {
    const report = await probe(n1, c1, web);
    assertCause(about(report, a1), 'answered', 'none');
    const rule =
      /dropped on n1 by the rule with handle \d+ of chain tenant in nftables inet fault \("deny b1"\), in/;
    assertCause(about(report, b1), 'dropped', 'dropped', rule, /NetworkPolicy/);
    const { reason, hook, rules } = about(report, b1).drop;
    assert.deepEqual([reason, hook, rules.length], ['NETFILTER_DROP', 'forward', 1]);
    // The reset is the firewall's, so the backend may well be listening.
    assertCause(
      await onlyBackend(c1, far, { family: 6 }),
      'refused',
      'rejected',
      /rejected on n1 by .* chain tenant/,
    );
  });
  await withChains(n1, chain('prerouting', [`ip daddr ${far.clusterIP[4]} drop`], -150), async () => {
    const report = await probe(n1, c1, far, { protocol: 'udp' });
    assertCause(report.backends[0], 'dropped', 'dropped', /chain prerouting-filter-150 .* prerouting hook/);
    assert.match(report.notes[0], /before it is translated.* the probe went to the frontend itself/);
  });
  // This packet leaves by the device that it came in by, so it looks the same in the forward hook.
  await withChains(n1, chain('postrouting', [`ip daddr ${a1.ip[4]} drop`]), async () => {
    assertCause(
      about(await probe(n1, c1, web), a1),
      'dropped',
      'dropped',
      /chain postrouting-filter-0 .* postrouting hook/,
    );
  });
  await withChains(n1, chain('output', [`ip daddr ${b1.ip[4]} drop`]), async () => {
    assertCause(await onlyBackend(n1, far), 'dropped', 'dropped', /chain output-filter-0 .* output hook/);
  });
  await withChains(n1, chain('input', [`ip saddr ${b1.ip[4]} drop`]), async () => {
    assertCause(
      await onlyBackend(n1, far),
      'dropped',
      'reply_lost',
      /The reply was dropped on n1 .* input hook/,
    );
    await assertNothingOpen(b1);
  });
});

test('so is a rule of iptables, and a default drop of legacy iptables', async (t) => {
  const rule = ['FORWARD', '-d', b1.ip[4], '-j', 'REJECT'];
  await n1.exec(['iptables-nft', '-I', ...rule]);
  const rejected = await onlyBackend(c1, far).finally(() => n1.exec(['iptables-nft', '-D', ...rule]));
  assertCause(
    rejected,
    'refused',
    'rejected',
    /of chain FORWARD in nftables ip filter, which is rule 1 in iptables/,
  );

  await n1.exec(['iptables-legacy', '-P', 'FORWARD', 'DROP']);
  t.after(() => n1.exec(['iptables-legacy', '-P', 'FORWARD', 'ACCEPT']));
  const policy =
    /by the drop policy of chain FORWARD in iptables-legacy ip filter, in netfilter's forward hook/;
  assertCause(await onlyBackend(c1, far), 'dropped', 'dropped', policy);
});

test('a packet that is lost once to a full queue is sent again', async () => {
  const tc = (...args) => n1.exec(['tc', 'qdisc', ...args]);
  const drops = async () =>
    JSON.parse((await n1.exec(['tc', '-j', '-s', 'qdisc', 'show', 'dev', 'flannel.1', 'root'])).stdout)[0]
      .drops;
  await tc('add', 'dev', 'flannel.1', 'root', 'pfifo', 'limit', '0');
  const probing = onlyBackend(c1, far);
  await until('the first drop', drops).finally(() => tc('delete', 'dev', 'flannel.1', 'root'));
  const backend = await probing;
  assertCause(backend, 'answered', 'none');
  assert.ok(backend.tries > 1);
});

test("any other drop has the kernel's reason, or veer's", async (t) => {
  n1.sysctl('net.ipv4.conf.cni0.forwarding', 0);
  const unforwarded = await onlyBackend(c1, far).finally(() => n1.sysctl('net.ipv4.conf.cni0.forwarding', 1));
  assertCause(unforwarded, 'dropped', 'dropped', /by the kernel \(IP_INADDRERRORS in ip_error/, /forwarding/);

  await withChains(a1, chain('input', ['tcp dport 8080 drop']), async () => {
    assertCause(
      about(await probe(n1, c1, web), a1),
      'dropped',
      'dropped',
      /inside the pod, on n1 in netfilter's input hook/,
    );
  });

  // veer routes the node's UDP itself, and only a lookup with ports meets this rule.
  await n1.configure('rule add ipproto udp dport 8080 unreachable');
  const unrouted = await onlyBackend(n1, far, { protocol: 'udp' }).finally(() =>
    n1.configure('rule delete dport 8080'),
  );
  assertCause(unrouted, 'unreachable', 'no_route');
  assert.deepEqual([unrouted.drop.by, unrouted.drop.reason], ['veer', 'no_route']);

  const lonely = await lab.service('lonely', { endpoints: [{ address: '10.244.77.1' }] });
  await lab.settled();
  await n1.configure('route add blackhole 10.244.77.0/24');
  t.after(() => n1.configure('route delete blackhole 10.244.77.0/24'));
  const report = await probe(n1, c1, lonely);
  assertCause(report.backends[0], 'unreachable', 'no_route', /n1 has no route to 10\.244\.77\.1/);
  assert.equal(report.backends[0].tries, 0);
});

test('a pod that is gone has no neighbour entry, or no route on its node', async (t) => {
  const endpoints = [
    ['10.244.1.251', 'n1'],
    ['10.244.2.251', 'n2'],
    ['10.244.2.252', 'n2'],
  ];
  const gone = await lab.service('gone', {
    endpoints: endpoints.map(([address, nodeName]) => ({ address, nodeName })),
  });
  await lab.settled();
  await n2.configure('route add unreachable 10.244.2.252');
  t.after(() => n2.configure('route delete unreachable 10.244.2.252'));
  const report = await probe(n1, c1, gone, { listenOn: n2 });
  const [local, remote, unrouted] = endpoints.map(([address]) => about(report, { ip: { 4: address } }));
  assertCause(
    local,
    'unreachable',
    'no_neighbour',
    /10\.244\.1\.251 does not answer n1's neighbour requests on cni0/,
  );
  assertCause(remote, 'unreachable', 'no_neighbour', /does not answer n2's/);
  assertCause(unrouted, 'unreachable', 'no_route', /n2 has no route/);
  assertCause(
    about(report.alone, { ip: { 4: '10.244.2.252' } }),
    'unreachable',
    'unreachable',
    /^10\.244\.2\.0 answered that the backend is unreachable/,
  );
});

test('a node that has lost its route into the overlay does not blame the network', async (t) => {
  const route = '10.244.2.0/24 via 10.244.2.0 dev flannel.1 onlink';
  await n1.configure(`route delete ${route}`);
  t.after(() => n1.configure(`route add ${route}`));
  const byDefault = /n1 has no route to the pods of n2, so the request left by the default route on eth0/;
  assertCause(
    await onlyBackend(c1, far),
    'unreachable',
    'no_route',
    byDefault,
    /restart the CNI's agent on n1/,
  );
});

test("an outside client's replies that would leave by another adapter get a note", async (t) => {
  const route = `203.0.113.0/24 via ${lab.rtr.ip[4]}`;
  const notesOf = async () => (await probe(n1, lab.ext, n1.ip, { port: web.nodePort })).notes.join('\n');
  assert.doesNotMatch(await notesOf(), /replies still leave/);
  await n1.configure(`route delete ${route}`);
  t.after(() => n1.configure(`route add ${route}`));
  assert.match(await notesOf(), /192\.168\.50\.11 is on eth1\. .* its replies still leave by eth0/);
});

test('a blocked overlay is named with its port, and a listener says where it is blocked', async () => {
  const started = performance.now();
  const report = await withChains(
    lab.switch,
    chain('forward', ['udp dport 8472 drop']),
    () => probe(n1, c1, web, { listenOn: n2 }),
    'bridge',
  );
  const way =
    /left n1 by eth1 towards n2, in the VXLAN overlay \(UDP port 8472\) of flannel\.1 to 192\.168\.50\.12, and/;
  assertCause(
    about(report.alone, b1),
    'unanswered',
    'left_unanswered',
    way,
    /allow UDP port 8472 between the nodes/,
  );
  assertCause(about(report, b1), 'unanswered', 'never_arrived', /never arrived on n2/, /allow UDP port 8472/);
  assertCause(about(report, a1), 'answered', 'none');
  assert.equal(about(report, b1).tries, 3);
  assert.ok(performance.now() - started > 3000);

  await withChains(n2, chain('input', ['udp dport 8472 drop']), async () => {
    const dropped =
      /inside the VXLAN overlay \(UDP port 8472\), was dropped on n2 by .* chain input-filter-0/;
    const options = { listenOn: n2, family: 6, protocol: 'udp' };
    assertCause(await onlyBackend(n1, far, options), 'dropped', 'dropped', dropped, /allow UDP port 8472/);
  });
});

test('the overlay is not blamed while other packets pass, nor a backend that has left meanwhile', async () => {
  const rolling = await lab.service('rolling', { endpoints: [b1, b2] });
  await lab.settled();
  await withChains(n2, chain('forward', ['tcp dport 8080 counter drop']), async () => {
    const probing = probe(n1, c1, rolling);
    await until('the first requests', async () => (await countedOn(n2)) >= 2);
    await rolling.setEndpoints([b1]);
    await lab.settled();
    const { backends, notes, summary } = await probing;
    assert.equal(summary, '1 of 1 backend of default/rolling failed.');
    assertCause(
      backends[0],
      'unanswered',
      'left_unanswered',
      /Other packets do get to n2 and back/,
      /^check the application, and the NetworkPolicies/,
    );
    assert.equal(notes[0], `Not an eligible backend, or no longer one: ${b2.ip[4]}.`);
  });
});

test("the backend's node shows its own drops, a silent backend and a reply that is lost", async () => {
  const [b3, b4] = [await lab.addPod('b3', n2), await lab.addPod('b4', n2)];
  const many = await lab.service('many', { endpoints: [b1, b2, b3, b4] });
  await lab.settled();
  // This pod takes the SYN, and cannot answer it.
  await b3.configure(`route add blackhole ${c1.ip[4]}`);
  const rules = chain('forward', [`ip daddr ${b1.ip[4]} drop`, `ip saddr ${b2.ip[4]} drop`]);
  const noReturn = chain('forward', [`ip saddr ${n2.ip[4]} udp dport 8472 drop`]);
  const report = await withChains(n2, rules, () =>
    withChains(lab.switch, noReturn, () => probe(n1, c1, many, { listenOn: n2 }), 'bridge'),
  );
  assertCause(
    about(report, b1),
    'dropped',
    'dropped',
    /The request was dropped on n2 by .* chain forward-filter-0/,
  );
  assertCause(
    about(report, b2),
    'dropped',
    'reply_lost',
    /The reply was dropped on n2 by .* chain forward-filter-0/,
  );
  assertCause(
    about(report, b3),
    'unanswered',
    'backend_silent',
    new RegExp(`${b3.veth} on n2, and nothing answered`),
  );
  assertCause(
    about(report, b4),
    'unanswered',
    'reply_lost',
    /the reply was lost: it left n2 by eth1 in the VXLAN/,
  );
  await assertNothingOpen(b2, b4);
});

test('a black hole for large packets is measured, and a smaller MTU that is announced is no fault', async (t) => {
  const longer = (from) => chain('forward', [`ip saddr ${from.ip[4]} ip length > 1400 drop`]);
  const across = (from, action) => withChains(lab.switch, longer(from), action, 'bridge');
  const both = await lab.service('both', { endpoints: [a1, b1, b2] });
  await lab.settled();
  await across(n1, async () => {
    const report = await probe(n1, c1, both);
    assertCause(about(report, a1), 'answered', 'none');
    for (const pod of [b1, b2]) {
      assertCause(
        about(report, pod),
        'failed',
        'large_packets',
        /from n1 to n2 are lost: the largest that passes has 1350 bytes/,
        /MTU to 1350/,
      );
    }
    assert.deepEqual((await onlyBackend(n1, far)).size, { expected: 1430, largest: 1350, loses: 'requests' });
    await assertNothingOpen(b1, b2);
  });
  await across(n2, async () => {
    await withChains(b1, chain('input', ['icmp type echo-request drop']), async () => {
      assert.match((await probe(n1, c1, far)).notes[0], /large packets were tested only on the way there/);
    });
    assert.deepEqual((await onlyBackend(c1, far)).size, { expected: 1430, largest: 1350, loses: 'replies' });
  });

  await n1.configure('link set flannel-v6.1 mtu 1300');
  t.after(() => n1.configure('link set flannel-v6.1 mtu 1430'));
  const announced = await onlyBackend(c1, far, { family: 6 });
  assertCause(announced, 'answered', 'none');
  assert.deepEqual(announced.size, { expected: 1300, largest: 1300 });
  await withChains(n1, chain('output', ['icmpv6 type packet-too-big drop']), async () => {
    const muted = /1300 bytes.* The ICMP error about them was dropped on n1 by .* chain output-filter-0/;
    assertCause(await onlyBackend(c1, far, { family: 6 }), 'failed', 'large_packets', muted);
  });
});

test('a DNS server is asked a real question', async () => {
  const ports = ['UDP', 'TCP'].map((protocol) => ({
    name: protocol.toLowerCase(),
    protocol,
    port: 53,
    targetPort: 5353,
  }));
  await lab.service('dns', { endpoints: [a1, lab.a2, b1, b2], ports });
  const dnsmasq = async (host, ...flags) => {
    const common = ['--no-daemon', '--conf-file=/dev/null', '--no-resolv', '--no-hosts', '--port=5353'];
    const server = host.spawn(['dnsmasq', ...common, ...flags], { env: unpacked('dnsmasq-base').env });
    await server.logged(/started, version/);
    return server;
  };
  const [, , stuck] = await Promise.all([
    dnsmasq(b1, '--host-record=kubernetes.default.svc.cluster.local,10.96.0.1'),
    dnsmasq(b2),
    dnsmasq(a1),
    lab.settled(),
  ]);
  const report = await stuck.whilePaused(() => probe(n1, c1, 'default/dns'));
  assert.deepEqual(report.notes, ['This port has TCP too. Add /tcp to probe that.']);
  assertCause(about(report, b1), 'answered', 'none');
  assertCause(
    about(report, b2),
    'failed',
    'dns_error',
    /answered REFUSED to a query for kubernetes\.default/,
  );
  assertCause(about(report, a1), 'unanswered', 'backend_silent', /nothing answered\.$/);
  assertCause(about(report, lab.a2), 'refused', 'not_listening');
});

test('an overlay on a NAT adapter is named', async () => {
  await n1.exec(['bridge', 'fdb', 'replace', '02:00:00:00:04:02', 'dev', 'flannel.1', 'dst', '10.0.2.15']);
  const sameAddress = /flannel\.1 sends the traffic for n2 to 10\.0\.2\.15, which is n1's own address too/;
  assertCause(await onlyBackend(c1, far), 'unreachable', 'overlay_address', sameAddress, /--iface/);
});
