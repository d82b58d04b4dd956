// Beside a CNI's routes and devices.
import assert from 'node:assert/strict';
import { BACKEND_PORT, countedBy } from '../../lab/index.js';
import { combinations, each } from '../../support/concurrency.js';
import { tcpCounter } from '../../support/parity/counters.js';
import { everydayTraffic } from '../../support/parity/everyday.js';
import { frontendsOf, target } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';
import { addCable, addTunnel, plugIntoSwitch, untilServed } from '../../support/parity/wiring.js';
import { until } from '../../lab/wait.js';

const ALONE = { alone: true };

/** Turns on strict rp_filter, and gives it as a dropper. IPv6 has no rp_filter, so a rule does the same. */
async function checkSources(t, host) {
  t.sysctl(host, 'net.ipv4.conf.all.rp_filter', 1);
  const { dropped } = await t.firewall(
    host,
    `chain sources { type filter hook prerouting priority -300;
    meta nfproto ipv6 meta l4proto { tcp, udp } iif != lo fib saddr . iif oif missing counter drop; }`,
  );
  const filtered = countedBy(`rp_filter on ${host.name}`, () => tcpCounter(host, 'IPReversePathFilter'));
  return { counters: (flow) => (flow.family === 4 ? filtered : dropped).counters(flow) };
}

/** A second NIC from n1 to the router, which accepts on each link only the sources that it routes there. */
async function secondNic(t) {
  const { n1, rtr } = t.lab;
  const [own, gateway] = await addCable(t, [n1, rtr], 'eth2', 2);
  return { own, gateway, wrongSource: await checkSources(t, rtr) };
}

export const behaviours = [
  behaviour(
    'everything works under strict rp_filter',
    async (t, { nodes, a1, b1, c1 }) => {
      const everyday = await everydayTraffic(t);
      for (const host of [...nodes, a1, b1, c1]) t.sysctl(host, 'net.ipv4.conf.all.rp_filter', 1);
      await everyday();
    },
    { ...ALONE, when: ({ families }) => families.includes(4) },
  ),

  behaviour(
    'a reply leaves by the NIC of its request, although the pod is routed over another',
    async (t, lab) => {
      const { a1, n1, ext } = lab;
      const [local, anywhere] = await Promise.all([
        t.served([a1], { externalTrafficPolicy: 'Local' }),
        t.served([a1]),
      ]);
      const { gateway, wrongSource } = await secondNic(t);
      await t.add(n1, (family) => [
        `route ${ext.ip[family]} via ${gateway[family]} table 100`,
        `rule from ${a1.ip[family]} lookup 100 priority 100`,
      ]);
      // After conntrack's NAT, the kernel asks for the gateway in the frontend's name, which this router ignores.
      if (t.setting.mode === 'conntrack' || !underVeer(t.setting))
        await each(lab.families, (family) => n1.probe(gateway[family], 9));
      const wanted = t.differs('Replies and source routing', { veer: [a1], kubeProxy: wrongSource });
      if (wanted !== wrongSource) await untilServed(t, ext, local.at.nodePort);
      await each([local, anywhere], ({ at }) => t.expect(ext, at.nodePort, wanted));

      // The AWS VPC CNI marks connections that came in by the first NIC, and routes their replies by the main table.
      await t.firewall(
        n1,
        `chain marks { type filter hook prerouting priority -150;
      iifname ${n1.uplink} ct state new ct mark set 0x80
      iifname != ${n1.uplink} ct mark 0x80 meta mark set meta mark | 0x80
    }`,
      );
      await t.add(n1, () => 'rule fwmark 0x80/0x80 lookup main priority 99');
      await each([local, anywhere], ({ at }) => t.expect(ext, at.nodePort, [a1]));
    },
    ALONE,
  ),

  behaviour(
    'a second NIC takes flows, and masquerades those that leave by it with its own address',
    async (t, lab) => {
      const { a1, b1, c1, n1, rtr, ext } = lab;
      const { own, gateway } = await secondNic(t);
      await t.serve(rtr, 8091, { addresses: Object.values(gateway) });
      const [behind, inside] = await Promise.all([
        t.served(Object.values(gateway), {
          ports: ['TCP', 'UDP'].map((protocol) => ({ port: 8091, protocol })),
        }),
        t.served([a1, b1], { externalIPs: Object.values(own) }),
      ]);
      await untilServed(t, ext, behind.at.nodePort);
      await t.expectEverywhere(behind, [rtr], { source: { name: "the second NIC's address", ip: own } });
      await t.expect(c1, behind.at.clusterIP, [rtr]);
      await t.expect(rtr, inside.at.externalIP, [a1, b1], { source: n1 });
    },
    ALONE,
  ),

  behaviour(
    'flows cross a tunnel that has no Ethernet header',
    async (t, lab) => {
      const { a1, c1, n1, n2 } = lab;
      const [pod, peer] = await Promise.all([t.pod(n2), t.host()]);
      const [near, far] = await addTunnel(t, [n1, n2], 'overlay', 3);
      await t.add(n1, (family) => `route ${pod.ip[family]} via ${far[family]}`);
      await t.add(n2, (family) => `route ${c1.ip[family]} via ${near[family]}`);
      await t.exempt(n1, () => ['-o', 'overlay']);
      const [gateway, outside] = await addTunnel(t, [n1, peer], 'vpn', 4);
      peer.ip = outside;
      await peer.configure(Object.values(gateway).map((ip) => `route add default via ${ip}`));

      const [remote, local, empty] = await Promise.all([
        t.served([pod]),
        t.served([a1], { externalTrafficPolicy: 'Local' }),
        t.served([]),
      ]);
      await untilServed(t, peer, remote.at.nodePort);
      const tunnelEnd = { name: "the tunnel's address", ip: near };
      for (const options of [{ count: 1 }, { count: 1, size: 4000 }]) {
        await Promise.all([
          t.expect(n1, remote.at.clusterIP, [pod], options),
          t.expect(c1, remote.at.clusterIP, [pod], { ...options, source: c1 }),
          t.expect(peer, remote.at.nodePort, [pod], { ...options, source: tunnelEnd }),
          t.expect(peer, local.at.loadBalancerIP, [a1], { ...options, source: peer }),
        ]);
      }
      await t.expectEverywhere(remote, [pod], { count: 1 });
      await t.expect(peer, empty.at.nodePort, 'refused');
    },
    ALONE,
  ),

  behaviour(
    "traffic that is not a Service's may pass a node in one direction only",
    async (t, lab) => {
      const { n1, n3, rtr, ext } = lab;
      const far = await plugIntoSwitch(t, 61);
      await t.serve(far, BACKEND_PORT);
      await t.add(rtr, (family) => `route ${far.ip[family]} via ${n1.ip[family]}`);
      await far.configure(Object.values(n3.ip).map((ip) => `route add default via ${ip}`));
      await t.exempt(n1, (family) => ['-d', far.ip[family]]);
      await t.exempt(n3, (family) => ['-s', far.ip[family]]);
      // A redirect would straighten the path.
      for (const key of ['ipv4.conf.all', 'ipv4.conf.eth0', 'ipv6.conf.eth0'])
        far.sysctl(`net.${key}.accept_redirects`, 0);
      const to = target('a host behind the nodes', far.ip, BACKEND_PORT);
      await t.expect(ext, to, [far], { source: ext });
      await t.expect(ext, to, [far], { protocols: ['tcp'], count: 1, size: 200_000 });
    },
    ALONE,
  ),

  behaviour(
    'the first packet passes although the neighbour table is empty',
    async (t, lab) => {
      const { a1, b1, c1, n1, n3, ext } = lab;
      const [near, far] = await each([a1, b1], (backend) => t.served([backend]));
      const paths = [
        [ext, frontendsOf(far, n3).nodePort, b1],
        [ext, near.at.nodePort, a1],
        ...[c1, n1].flatMap((client) => [
          [client, near.at.clusterIP, a1],
          [client, far.at.clusterIP, b1],
        ]),
      ];
      const repeats = () => [ext, c1].map((host) => tcpCounter(host, 'TCPSynRetrans'));
      const before = repeats();
      for (const [[client, to, backend], protocol] of combinations(paths, ['udp', 'tcp'])) {
        await each([n1, n3], (node) => node.configure('neighbour flush all'));
        await t.expect(client, to, [backend], { protocols: [protocol], count: 1 });
      }
      assert.deepEqual(repeats(), before);
    },
    ALONE,
  ),

  behaviour(
    'a stale neighbour entry is refreshed by Service traffic',
    async (t, { families, b1, n3, rtr, ext }) => {
      const { nodePort } = frontendsOf(await t.served([b1]), n3);
      await t.expect(ext, nodePort, [b1]);
      for (const family of families) {
        t.sysctl(n3, `net.ipv${family}.neigh.${n3.uplink}.delay_first_probe_time`, 0);
        t.sysctl(n3, `net.ipv${family}.neigh.${n3.uplink}.retrans_time_ms`, 20);
        await n3.configure(
          `neighbour replace ${rtr.ip[family]} lladdr 02:00:00:00:de:ad dev ${n3.uplink} nud stale`,
        );
      }
      // An answer alone proves nothing, because a verdict from just before still has the right MAC address.
      await until('the entries to be refreshed', async () => {
        await untilServed(t, ext, nodePort);
        const { stdout } = await n3.exec(['ip', 'neighbour', 'show', 'dev', n3.uplink]);
        return !stdout.includes('de:ad');
      });
      await t.expect(ext, nodePort, [b1]);
    },
    ALONE,
  ),
];
