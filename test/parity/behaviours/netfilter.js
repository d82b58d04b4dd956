// Beside a CNI's netfilter rules and chained plugins.
import assert from 'node:assert/strict';
import { BACKEND_PORT } from '../../lab/index.js';
import { each } from '../../support/concurrency.js';
import { everydayTraffic } from '../../support/parity/everyday.js';
import { MODES } from '../../support/parity/modes.js';
import { chain, forFamilies } from '../../support/parity/rules.js';
import { mark } from '../../support/parity/socket-options.js';
import { bothProtocols, target } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';
import { addCable } from '../../support/parity/wiring.js';

const ALONE = { alone: true };
const KUBE_PROXY_MARK = 0x4000;
const FOREIGN_MARK = 0x10;

/** A NetworkPolicy engine's rules: replies pass, and `rules` judge the first packet of each flow. */
const policy = (t, node, rules) =>
  t.firewall(
    node,
    chain('forward', [
      'ct state established,related accept',
      'meta l4proto ipv6-icmp accept',
      ...forFamilies(t.lab, rules),
    ]),
  );

/** The expectation for a flow that a table on n1 denies. A `transit` flow goes from outside to another node. */
function denied(t, { dropped }, backend, { transit = false } = {}) {
  const skipped = t.bypass === 'all' || (transit && t.bypass === 'transit');
  return skipped ? t.differs('Bypass modes', { veer: [backend] }) : dropped;
}

async function shapedBytes(node) {
  const qdiscs = JSON.parse((await node.exec(['tc', '-json', '-statistics', 'qdisc'])).stdout);
  return qdiscs.filter(({ kind }) => kind === 'tbf').map(({ bytes }) => bytes);
}

export const behaviours = [
  behaviour(
    "an ingress policy on the backend's node sees the client pod",
    async (t, { b1, c1, a2, n2 }) => {
      const { at } = await t.served([b1]);
      const { dropped } = await policy(t, n2, (ip, family) => [
        `${ip} daddr ${b1.ip[family]} ${ip} saddr ${c1.ip[family]} th dport ${BACKEND_PORT} accept`,
        `${ip} daddr ${b1.ip[family]} counter drop`,
      ]);
      await Promise.all([t.expect(c1, at.clusterIP, [b1]), t.expect(a2, at.clusterIP, dropped)]);
    },
    ALONE,
  ),

  behaviour(
    'an ingress policy on the entry node sees the client and the target port',
    async (t, lab) => {
      const { a1, a2, c1, n1, ext } = lab;
      const other = { name: 'another outside address', host: ext, ip: ext.otherIp };
      const { at } = await t.served([a1], { externalTrafficPolicy: 'Local' });
      const table = await policy(t, n1, (ip, family) => [
        `${ip} daddr ${a1.ip[family]} ${ip} saddr { ${c1.ip[family]}, ${ext.ip[family]} } th dport ${BACKEND_PORT} accept`,
        `${ip} daddr ${a1.ip[family]} counter drop`,
        `${ip} saddr ${a1.ip[family]} counter drop`,
      ]);
      await Promise.all([
        t.expect(c1, at.clusterIP, [a1], { size: 1000 }),
        t.expect(ext, at.nodePort, [a1], { size: 1000 }),
        t.expect(a2, at.clusterIP, denied(t, table, a1)),
        t.expect(other, at.loadBalancerIP, denied(t, table, a1)),
      ]);
    },
    ALONE,
  ),

  behaviour(
    'an egress policy sees the backend, not the frontend',
    async (t, { a1, a2, b1, b2, c1, n1 }) => {
      const services = await each([a1, b1, a2, b2], (backend) => t.served([backend]));
      const table = await policy(t, n1, (ip, family) => [
        `${ip} saddr ${c1.ip[family]} ${ip} daddr { ${a1.ip[family]}, ${b1.ip[family]} } accept`,
        `${ip} saddr ${c1.ip[family]} counter drop`,
      ]);
      const wanted = [[a1], [b1], denied(t, table, a2), denied(t, table, b2)];
      await each(services, ({ at }, index) =>
        each([at.clusterIP, at.nodePort], (to) => t.expect(c1, to, wanted[index])),
      );
    },
    ALONE,
  ),

  behaviour(
    "the entry node's forward rules judge flows that pass through it",
    async (t, { b1, b2, n1, ext }) => {
      const [open, closed] = await each([b1, b2], (backend) => t.served([backend]));
      const table = await policy(t, n1, (ip, family) => `${ip} daddr ${b2.ip[family]} counter drop`);
      await t.expect(ext, open.at.nodePort, [b1]);
      if (t.bypass !== 'transit')
        await t.expect(ext, closed.at.nodePort, denied(t, table, b2, { transit: true }));
    },
    ALONE,
  ),

  behaviour(
    'rules that drop INVALID packets drop nothing of a Service',
    async (t, { n1, n2 }) => {
      const everyday = await everydayTraffic(t);
      const rules = ['forward', 'input', 'output'].map((hook) => chain(hook, ['ct state invalid drop']));
      await each([n1, n2], (node) => t.firewall(node, rules.join('\n')));
      await everyday();
    },
    ALONE,
  ),

  behaviour(
    'everything works with bridge netfilter on',
    async (t, { n1, n2 }) => {
      const everyday = await everydayTraffic(t);
      for (const node of [n1, n2]) {
        for (const table of ['iptables', 'ip6tables'])
          t.sysctl(node, `net.bridge.bridge-nf-call-${table}`, 1);
      }
      await everyday();
    },
    { ...ALONE, when: ({ flavour }) => flavour === 'bridge' },
  ),

  behaviour(
    "the proxy's mark stays out of the tunnel, and another's mark survives",
    async (t, lab) => {
      const everyday = await everydayTraffic(t);
      const { at } = await t.served([lab.b1]);
      const tunnel = await t.firewall(
        lab.n1,
        `counter leaked {}\ncounter foreign {}\n${chain('output', [
          `udp dport 8472 meta mark & ${KUBE_PROXY_MARK} != 0 counter name leaked`,
          `udp dport 8472 meta mark ${FOREIGN_MARK} counter name foreign`,
        ])}`,
      );
      await everyday();
      await t.expect(lab.n1, at.clusterIP, [lab.b1], {
        protocols: ['udp'],
        count: 1,
        socketOptions: [mark(FOREIGN_MARK)],
      });
      assert.equal(await tunnel.count('leaked'), 0);
      assert.equal(await tunnel.count('foreign'), lab.families.length);
    },
    { ...ALONE, when: ({ flavour }) => flavour === 'vxlan' },
  ),

  behaviour(
    "the CNI still masquerades a pod's own traffic, and its flows to outside backends",
    async (t, { c1, n1, ext }) => {
      const { at } = await t.served([ext]);
      await t.expect(c1, target('an outside server', ext.ip, BACKEND_PORT), [ext], { source: n1 });
      await each([c1, n1], (client) => t.expect(client, at.clusterIP, [ext], { source: n1 }));
    },
  ),

  behaviour(
    "the bandwidth plugin shapes a pod's Service traffic in both directions",
    async (t, { b1, c1, n1, ext }) => {
      const [rate, burst, size] = [1e9, 1e7, 100_000];
      const limits = { ingressRate: rate, ingressBurst: burst, egressRate: rate, egressBurst: burst };
      const pod = await t.pod(n1, { plugins: [{ type: 'bandwidth', ...limits }] });
      const [served, remote] = await Promise.all([t.served([pod]), t.served([b1])]);
      const paths = [
        [pod, remote.at.clusterIP, b1],
        [c1, served.at.clusterIP, pod],
        [n1, served.at.clusterIP, pod],
        [ext, served.at.nodePort, pod],
      ];
      for (const [client, to, backend] of paths) {
        const before = await shapedBytes(n1);
        await t.expect(client, to, [backend], { protocols: ['tcp'], count: 1, size });
        await t.expect(client, to, [backend], { protocols: ['udp'], count: 1 });
        if (t.bypass === 'all') continue;
        const shaped = (await shapedBytes(n1)).map((bytes, index) => bytes - before[index]);
        const whole = shaped.map((bytes) => bytes >= size * t.lab.families.length);
        // Without socket hooks, a reply to the node is redirected before the plugin's filter sees it.
        const escapes =
          client === n1 && MODES[t.setting.mode]?.cgroupRoot === false && t.setting.mode !== 'conntrack';
        const egress = escapes ? t.differs('Shaping of replies to the node', { veer: false }) : true;
        assert.deepEqual(whole, [true, egress], `${client.name} to ${to.name}: ${shaped} bytes were shaped`);
      }
    },
    ALONE,
  ),

  behaviour(
    "the portmap plugin's host ports work, directly and as endpoints",
    async (t, { b1, c1, n1, n2, ext }) => {
      const hostPort = 8090;
      const portMappings = ['tcp', 'udp'].map((protocol) => ({
        hostPort,
        containerPort: BACKEND_PORT,
        protocol,
      }));
      const pod = await t.pod(n2, {
        plugins: [{ type: 'portmap', snat: false, runtimeConfig: { portMappings } }],
      });
      const [behindPort, remote] = await Promise.all([
        t.served([n2], { ports: bothProtocols(80, hostPort) }),
        t.served([b1]),
      ]);
      await each([c1, n1, ext], (client) => t.expect(client, target('a host port', n2.ip, hostPort), [pod]));
      await t.expectEverywhere(behindPort, [pod], { count: 1 });
      await t.expectEverywhere(remote, [b1], { count: 1 });
    },
    ALONE,
  ),

  behaviour(
    "a sidecar's redirect inside the pod sees the frontend, and the sidecar reaches it",
    async (t, lab) => {
      const [pod, { at }] = await Promise.all([t.pod(lab.n1), t.served([lab.b1])]);
      await t.serve(pod, 15_001, { name: 'sidecar', protocols: ['tcp'] });
      const rules = forFamilies(
        lab,
        (ip, family) => `meta mark 0 ${ip} daddr ${at.clusterIP.ip[family]} tcp dport 80 redirect to 15001`,
      );
      await t.firewall(pod, `chain capture { type nat hook output priority -100;\n${rules.join('\n')}\n}`);
      await t.expect(pod, at.clusterIP, ['sidecar'], { protocols: ['tcp'] });
      await t.expect(pod, at.clusterIP, [lab.b1], { socketOptions: [mark(1)], source: pod });
    },
  ),

  behaviour('a namespace that is routed through a pod reaches Services', async (t, { b1, b2, n1 }) => {
    const [pod, guest, { at }] = await Promise.all([t.pod(n1), t.host(), t.served([b1, b2])]);
    const [gateway] = await addCable(t, [pod, guest], 'nested', 1);
    await guest.configure(Object.values(gateway).map((ip) => `route add default via ${ip}`));
    pod.sysctl('net.ipv4.ip_forward', 1);
    pod.sysctl('net.ipv6.conf.all.forwarding', 1);
    await t.firewall(pod, 'chain hide { type nat hook postrouting priority 100; oifname eth0 masquerade; }');
    await t.expect(guest, at.clusterIP, [b1, b2], { source: pod });
  }),
];
