// Which addresses are frontends, and who may use them.
import assert from 'node:assert/strict';
import { BACKEND_PORT, countedBy, inFamilies, NODE_NETWORK } from '../../lab/index.js';
import { combinations, each } from '../../support/concurrency.js';
import { martianDestinations } from '../../support/parity/counters.js';
import { lostAt, plugIntoSwitch } from '../../support/parity/wiring.js';
import { bothProtocols, frontendsOf, target } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';

const LOOPBACK = { 4: '127.0.0.1', 6: '::1' };
const hasIPv4 = ({ families }) => families.includes(4);
const exactly = (ip) => Object.entries(ip).map(([family, each]) => `${each}/${family === '4' ? 32 : 128}`);

/** n1's node port on the address that its pods use as their gateway. */
const onGateway = ({ n1 }, service) => target('node port on the gateway', n1.pods.host(1), service.nodePort);
const onLoopback = (service) => target('node port on loopback', LOOPBACK, service.nodePort);

/** Whether an echo comes back. */
async function ping(host, address, seconds) {
  const argv = ['busybox', 'ping', '-c1', `-W${seconds}`, address];
  return (await host.exec(argv, { check: false })).code === 0;
}

export const behaviours = [
  behaviour(
    'source ranges guard the load-balancer IP only, against pods and the node too',
    async (t, lab) => {
      const { a1, b1, c1, n1, ext } = lab;
      const other = { name: 'another outside address', host: ext, ip: ext.otherIp };
      const ranges = (ip) => ({ loadBalancerSourceRanges: exactly(ip).map((cidr) => ` ${cidr} `) });
      const service = await t.served([a1, b1], { externalIPs: true, ...ranges(ext.ip) });
      const { loadBalancerIP, ...open } = service.at;
      const expectOnly = (allowed) =>
        each([ext, other, c1, n1], (client) =>
          t.expect(client, loadBalancerIP, client === allowed ? [a1, b1] : t.droppedByProxy('source_range')),
        );
      await Promise.all([expectOnly(ext), each(Object.values(open), (to) => t.expect(other, to, [a1, b1]))]);
      await t.change(service, { spec: ranges(c1.ip) });
      await expectOnly(c1);
      await t.change(service, { spec: { loadBalancerSourceRanges: null } });
      await t.expect(other, loadBalancerIP, [a1, b1]);
    },
  ),

  behaviour(
    "source ranges match the source address of the node's own flows",
    async (t, { families, b1, n1, ext }) => {
      const loadBalancerSourceRanges = inFamilies(families, NODE_NETWORK.cidr);
      const { at } = await t.served([b1], { loadBalancerSourceRanges });
      await t.add(n1, (family) => `route ${at.loadBalancerIP.ip[family]} via ${t.lab.rtr.ip[family]}`);
      await Promise.all([
        t.expect(n1, at.loadBalancerIP, [b1]),
        t.expect(ext, at.loadBalancerIP, t.droppedByProxy('source_range')),
      ]);
    },
  ),

  behaviour('a source outside the ranges is dropped even without endpoints', async (t, { c1, ext }) => {
    const { at } = await t.served([], { loadBalancerSourceRanges: exactly(ext.ip) });
    await Promise.all([
      t.expect(ext, at.loadBalancerIP, 'refused'),
      t.expect(c1, at.loadBalancerIP, t.droppedByProxy('source_range')),
    ]);
  }),

  behaviour(
    'a family without source ranges, or with a /0, is open',
    async (t, { b1, ext }) => {
      const closed = '192.0.2.0/32';
      await each([[closed], [closed, '2001:db8:dead::/48', '::/0']], async (loadBalancerSourceRanges) => {
        const { at } = await t.served([b1], { loadBalancerSourceRanges });
        await t.expect(ext, at.loadBalancerIP, [b1], { families: [6] });
        await t.expect(ext, at.loadBalancerIP, t.droppedByProxy('source_range'), { families: [4] });
      });
    },
    { when: ({ families }) => families.length === 2 },
  ),

  behaviour('ipMode Proxy leaves the address to the real load balancer', async (t, { b1, c1, n1, ext }) => {
    const ingress = (ipMode) => Object.values(ext.ip).map((ip) => ({ ip, ipMode }));
    await t.serve(ext, 8083);
    const ports = bothProtocols(8083, BACKEND_PORT);
    const service = await t.served([b1], {
      ports,
      ingress: ingress('Proxy'),
      externalTrafficPolicy: 'Local',
    });
    await each([c1, n1], (client) => t.expect(client, service.at.loadBalancerIP, [ext]));
    await t.expect(c1, service.at.nodePort, [b1]);
    await service.setIngress(ingress('VIP'));
    await t.settled();
    await each([c1, n1], (client) => t.expect(client, service.at.loadBalancerIP, [b1]));
  }),

  behaviour("a frontend on another node's address takes only its own port", async (t, lab) => {
    const { a1, b1, c1, n1, n2, ext } = lab;
    const ports = bothProtocols(8084, BACKEND_PORT);
    const [borrowed, other] = await Promise.all([
      t.served([a1], { ports, ingress: Object.values(n2.ip) }),
      t.served([b1]),
    ]);
    await each([c1, n1, n2, ext], async (client) => {
      await t.expect(client, borrowed.at.loadBalancerIP, [a1]);
      await t.expect(client, target("n2's own port", n2.ip, BACKEND_PORT), [n2]);
      await t.expect(client, frontendsOf(other, n2).nodePort, [b1]);
    });
    await each(Object.values(n2.ip), async (ip) => assert.ok(await ping(n1, ip, 8), `no echo from ${ip}`));
  }),

  behaviour(
    'no node answers ARP or neighbour discovery for a load-balancer IP',
    async (t, { b1, rtr, ext }) => {
      const ip = t.lab.only(NODE_NETWORK.host(99));
      const { at } = await t.served([b1], { ingress: Object.values(ip) });
      const unresolved = await lostAt(t, rtr, 'postrouting', at.loadBalancerIP);
      await t.expect(rtr, at.loadBalancerIP, unresolved, { protocols: ['udp'] });
      await each(Object.values(ip), async (address) => {
        const { stdout } = await rtr.exec(['ip', 'neighbour', 'show', address]);
        assert.match(stdout, /INCOMPLETE|FAILED/);
      });
      await t.lab.routeTo(t.lab.n1, ip);
      await t.expect(ext, at.loadBalancerIP, [b1]);
    },
  ),

  behaviour(
    "an external IP cannot take another Service's cluster IP",
    async (t, { a1, b1, c1, n1 }) => {
      const intruder = await t.service([a1]);
      const owner = await t.service([b1]);
      await t.change(intruder, { spec: { externalIPs: Object.values(owner.clusterIP) } });
      const wanted = t.differs('Contested frontends', { veer: [b1] });
      await each([c1, n1], (client) => t.expect(client, owner.at.clusterIP, wanted));
    },
    { when: underVeer },
  ),

  behaviour(
    'undefined ports of a cluster IP are refused, and unallocated addresses dropped',
    async (t, lab) => {
      const service = await t.served([lab.b1], { externalIPs: true });
      // Every node listens on this port, and must not get these flows.
      const undefinedPort = target('an undefined port', service.clusterIP, BACKEND_PORT);
      const unallocated = target(
        'an unallocated address',
        { 4: '10.96.0.99', 6: 'fd00:96::99' },
        BACKEND_PORT,
      );
      await each([lab.c1, lab.n1, lab.ext], (client) =>
        Promise.all([
          t.expect(client, undefinedPort, 'refused'),
          t.expect(client, unallocated, t.droppedByProxy('unallocated_address')),
        ]),
      );
    },
  ),

  behaviour('nothing for the Service range leaks to the router', async (t, lab) => {
    const { families, c1, n1, ext } = lab;
    const service = await t.served([lab.b1]);
    const unallocated = { 4: '10.96.0.98', 6: 'fd00:96::98' };
    const watched = families.flatMap((family) => [service.clusterIP[family], unallocated[family]]);
    await t.add(n1, (family) =>
      [service.clusterIP, unallocated].map((ip) => `route ${ip[family]} via ${lab.rtr.ip[family]}`),
    );
    const rules = watched.map(
      (ip) => `iifname eth0 ${ip.includes(':') ? 'ip6' : 'ip'} daddr ${ip} counter name leaked`,
    );
    const router = await t.firewall(
      lab.rtr,
      `counter leaked {}
      chain watch { type filter hook prerouting priority 0; ${rules.join('; ')}; }`,
    );
    await each(combinations([c1, n1, ext], watched), async ([client, ip]) => {
      await t.cluster.probe(client, ip, 9, { protocol: 'udp', timeout: t.cluster.silence, slow: true });
      assert.ok(!(await ping(client, ip, 1)), `${ip} answered ${client.name}'s ping`);
    });
    assert.equal(await router.count('leaked'), 0);
  }),

  behaviour('node ports answer on every local address', async (t, lab) => {
    const service = await t.served([lab.b1]);
    const wanted = t.differs('Node-port addresses', { veer: [lab.b1], kubeProxy: 'refused' });
    await each([lab.c1, lab.n1], (client) => t.expect(client, onGateway(lab, service), wanted));
  }),

  behaviour(
    "node ports answer the node's own processes on 127.0.0.1, without route_localnet",
    async (t, lab) => {
      const { a1, b1, c1, n1 } = lab;
      const service = await t.served([a1, b1, n1], { externalTrafficPolicy: 'Local' });
      const wanted = t.differs('Localhost node ports', { veer: [a1, b1, n1], kubeProxy: 'refused' });
      await Promise.all([
        t.expect(n1, onLoopback(service), wanted, { families: [4] }),
        t.expect(n1, onLoopback(service), 'refused', { families: [6] }),
        t.expect(c1, onLoopback(service), 'refused'),
      ]);
      for (const device of ['all', 'default', 'lo', n1.uplink, a1.veth]) {
        assert.equal(n1.sysctl(`net/ipv4/conf/${device}/route_localnet`), '0', device);
      }
    },
    { when: hasIPv4 },
  ),

  behaviour(
    "a host on the node's link reaches nothing on the node's 127.0.0.1",
    async (t, { a1, b1, n1 }) => {
      const service = await t.served([a1, b1]);
      await t.serve(n1, 8085, { addresses: [LOOPBACK[4]] });
      const sender = await plugIntoSwitch(t, 60);
      sender.sysctl('net.ipv4.conf.all.route_localnet', 1);
      await sender.configure('address flush dev lo', `route add ${LOOPBACK[4]} via ${n1.ip[4]}`);
      await t.expect(sender, service.at.nodePort, [a1, b1]);
      const martian = countedBy('martian destinations', () => martianDestinations(n1));
      await each([onLoopback(service), target('a local listener', LOOPBACK, 8085)], (to) =>
        t.expect(sender, to, martian, { families: [4] }),
      );
    },
    { when: hasIPv4 },
  ),

  behaviour(
    "nodePortAddresses 'primary' leaves the other addresses to the host",
    async (t, lab) => {
      const service = await t.served([lab.b1]);
      await t.expectEverywhere(service, [lab.b1], { count: 1 });
      await each([lab.c1, lab.n1], (client) => t.expect(client, onGateway(lab, service), 'refused'));
      await t.expect(lab.n1, onLoopback(service), 'refused');
    },
    { restart: () => ({ flags: ['--nodeport-addresses=primary'] }), tags: ['bridge-only'] },
  ),

  behaviour(
    'nodePortAddresses as ranges serves only the addresses in them',
    async (t, lab) => {
      const service = await t.served([lab.b1]);
      await each([lab.c1, lab.n1], (client) => t.expect(client, onGateway(lab, service), [lab.b1]));
      await each([lab.ext, lab.n1], (client) => t.expect(client, service.at.nodePort, 'refused'));
      await t.expect(lab.ext, service.at.loadBalancerIP, [lab.b1]);
    },
    {
      restart: ({ families, n1 }) => ({
        flags: [`--nodeport-addresses=${inFamilies(families, n1.pods.cidr)}`],
      }),
      tags: ['vxlan-only'],
    },
  ),
];
