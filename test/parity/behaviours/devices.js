// Addresses that are not simply on the uplink, and frames and devices that are not quite ordinary.
import assert from 'node:assert/strict';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { addon } from '../../../dist/native/addon.js';
import { loadForeignPrograms } from '../../support/foreign-program.js';
import { BACKEND_PORT, EVERYWHERE, inFamilies, NODE_NETWORK, until, withPrefix } from '../../lab/index.js';
import { unpacked } from '../../lab/neighbours.js';
import { each } from '../../support/concurrency.js';
import { proxyOptions } from '../../support/parity/modes.js';
import { frontendsOf, target } from '../../support/parity/targets.js';
import { behaviour, underVeer } from '../../support/parity/trial.js';
import { addressOnLink, untilServed } from '../../support/parity/wiring.js';

const ALONE = { alone: true };
const MACVLAN_MAC = '02:00:00:00:77:01';
/** Many segments, and enough of them that a flow takes the shortcut. */
const BULK = { protocols: ['tcp'], count: 1, size: 200_000 };

/** In nftables mode, kube-proxy opens node ports only on the Node's address unless it is told otherwise. */
async function openEveryAddress(t) {
  const { lab, setting } = t;
  if (underVeer(setting)) return;
  const restart = (flags) =>
    lab.useProxy(setting.proxy, { nodes: [lab.n1], ...proxyOptions(setting, { flags }) });
  await restart([`--nodeport-addresses=${inFamilies(lab.families, EVERYWHERE)}`]);
  t.after(() => restart([]));
}

async function addMacvlan(t, { host = t.lab.n1, addresses }) {
  const { n1 } = t.lab;
  await n1.configure(
    `link add mv0 link ${n1.uplink} address ${MACVLAN_MAC} netns ${host.name} type macvlan mode bridge`,
  );
  t.after(() => host.configure('link delete mv0'));
  await host.configure(
    addresses.map((address) => `address add ${address} dev mv0`),
    'link set mv0 up',
  );
}

/** Any device of the node would answer an ARP request, so the router is told which one to use. */
const addressFramesToMacvlan = (t, ip) =>
  each(Object.values(ip), async (address) => {
    await t.lab.rtr.configure(`neighbour replace ${address} lladdr ${MACVLAN_MAC} dev eth0 nud permanent`);
    t.after(() => t.lab.rtr.configure(`neighbour delete ${address} dev eth0`));
  });

/** Services whose balancer has the address `ip`, each on its own port. */
async function balancedAt(t, ip) {
  const service = (endpoints, port, more) =>
    t.service(endpoints, {
      ingress: Object.values(ip),
      ports: ['TCP', 'UDP'].map((protocol) => ({ port, targetPort: BACKEND_PORT, protocol })),
      ...more,
    });
  const { a1, b1 } = t.lab;
  const [anywhere, local, empty] = await Promise.all([
    service([a1, b1], 81),
    service([a1], 82, { externalTrafficPolicy: 'Local' }),
    service([], 83),
  ]);
  await t.settled();
  const nodePortOf = ({ nodePort }) => target('a node port on that address', ip, nodePort);
  return { anywhere, local, empty, nodePortOf };
}

/** Checks load-balancer frontends and node ports on an address of n1's that is a load-balancer IP too. */
async function expectServedAt(t, ip) {
  const { a1, b1, c1, n1, ext } = t.lab;
  const { anywhere, local, empty, nodePortOf } = await balancedAt(t, ip);
  await untilServed(t, ext, nodePortOf(anywhere));
  await each([({ at }) => at.loadBalancerIP, nodePortOf], async (frontendOf) => {
    await each([ext, c1, n1], (client) => t.expect(client, frontendOf(anywhere), [a1, b1]));
    await t.expect(ext, frontendOf(anywhere), [a1, b1], BULK);
    await t.expect(ext, frontendOf(local), [a1], { source: ext });
    await t.expect(ext, frontendOf(empty), 'refused');
  });
  return nodePortOf(anywhere);
}

/** One VRRP instance for each family, whose addresses keepalived puts on macvlans. */
function startKeepalived(t, node, ip, priority) {
  const directory = join(node.directory, 'keepalived');
  const instances = Object.entries(ip).map(
    ([family, address]) => `vrrp_instance v${family} {
      interface ${node.uplink}
      virtual_router_id ${family}
      priority ${priority}
      version 3
      advert_int 0.2
      use_vmac
      virtual_ipaddress {
        ${address}
      }
    }\n`,
  );
  mkdirSync(directory, { recursive: true });
  writeFileSync(join(directory, 'conf'), instances.join(''));
  const files = [`--use-file=${directory}/conf`, `--pid=${directory}/pid`, `--vrrp_pid=${directory}/vrrp`];
  const keepalived = node.spawn(
    ['keepalived', '--vrrp', '--dont-fork', '--log-console', '--no-syslog', ...files],
    {
      env: unpacked('keepalived').env,
    },
  );
  t.after(() => keepalived.stop());
  return keepalived;
}

async function attachTo(t, host, device, direction, program) {
  const { ifindex } = (await host.links()).find(({ ifname }) => ifname === device);
  const link = host.within(() => addon().attachTcx(program, ifindex, direction));
  t.after(() => link.close());
}

export const behaviours = [
  behaviour(
    "a balancer's address and node ports are served on a macvlan of the uplink",
    async (t, lab) => {
      const ip = lab.only(NODE_NETWORK.host(101));
      await openEveryAddress(t);
      await addMacvlan(t, { addresses: Object.values(ip) });
      await addressFramesToMacvlan(t, ip);
      await expectServedAt(t, ip);
    },
    ALONE,
  ),

  behaviour(
    'flows that leave by a macvlan are masqueraded with its address',
    async (t, lab) => {
      const { a1, c1, n1, rtr, ext } = lab;
      const [own, far] = [1, 2].map((end) => addressOnLink(lab, 7, end));
      await addMacvlan(t, { addresses: Object.values(own).map(withPrefix) });
      await t.add(rtr, (family) => `address ${withPrefix(far[family])} dev eth0`);
      await addressFramesToMacvlan(t, own);
      await t.serve(rtr, 8092, { addresses: Object.values(far) });
      const [behind, inside] = await Promise.all([
        t.served(Object.values(far), { ports: ['TCP', 'UDP'].map((protocol) => ({ port: 8092, protocol })) }),
        t.served([a1], { externalIPs: Object.values(own) }),
      ]);
      await untilServed(t, rtr, inside.at.externalIP);
      await t.expectEverywhere(behind, [rtr], { source: { name: "the macvlan's address", ip: own } });
      await each([c1, n1], (client) => t.expect(client, behind.at.clusterIP, [rtr], BULK));
      await t.expect(ext, behind.at.nodePort, [rtr], BULK);
      await t.expect(rtr, inside.at.externalIP, [a1], BULK);
    },
    ALONE,
  ),

  behaviour(
    "the frames of another namespace's macvlan are not the node's",
    async (t, lab) => {
      const { b1, n2, rtr, ext } = lab;
      const guest = await t.host();
      guest.ip = lab.only(NODE_NETWORK.host(102));
      await addMacvlan(t, { host: guest, addresses: Object.values(guest.ip).map(withPrefix) });
      await guest.configure(
        lab.families.map((family) => `route add ${EVERYWHERE[family]} via ${rtr.ip[family]}`),
      );
      await t.serve(guest, 80);
      const [claimed, elsewhere] = await Promise.all([
        t.served([b1], { ingress: Object.values(guest.ip) }),
        t.served([b1], { externalTrafficPolicy: 'Local' }),
      ]);
      await t.expect(ext, claimed.at.loadBalancerIP, [guest]);
      await t.add(rtr, (family) => `route ${elsewhere.loadBalancerIP[family]} via ${n2.ip[family]}`);
      await t.expect(guest, frontendsOf(elsewhere, n2).loadBalancerIP, [b1], { source: guest });
    },
    ALONE,
  ),

  behaviour(
    "keepalived's address is served on its virtual MAC, before and after a failover",
    async (t, lab) => {
      const { a1, b1, n1, n2, rtr, ext } = lab;
      const ip = lab.only(NODE_NETWORK.host(103));
      const holds = (node) =>
        until(`${node.name} to hold the address`, async () => {
          const { stdout } = await node.exec(['ip', 'address', 'show', 'type', 'macvlan', '-tentative']);
          return Object.values(ip).every((address) => stdout.includes(`${address}/`));
        });
      await openEveryAddress(t);
      const master = startKeepalived(t, n1, ip, 200);
      await holds(n1);
      await expectServedAt(t, ip);
      const { stdout: neighbours } = await rtr.exec(['ip', 'neighbour']);
      for (const address of Object.values(ip))
        assert.match(neighbours, new RegExp(`^${address} .* 00:00:5e:00:0[12]:0[46] `, 'm'));

      startKeepalived(t, n2, ip, 100);
      const service = await t.served([a1, b1], { ingress: Object.values(ip) });
      await master.stop();
      await holds(n2);
      await untilServed(t, ext, service.at.loadBalancerIP);
      await t.expect(ext, service.at.loadBalancerIP, [a1, b1], { source: n2 });
    },
    { ...ALONE, when: (setting) => !underVeer(setting) || setting.mode === 'sockets' },
  ),

  behaviour(
    'an address that only a local route holds is served for as long as that route lasts',
    async (t, lab) => {
      const { n1, rtr, ext } = lab;
      const single = lab.only({ 4: '198.18.0.9', 6: '2001:db8:18::9' });
      const inRange = lab.only({ 4: '198.18.1.77', 6: '2001:db8:18:1::77' });
      const range = { 4: '198.18.1.0/24', 6: '2001:db8:18:1::/64' };
      const change = (verb) =>
        n1.configure(
          lab.families.map((family) => [
            `route ${verb} local ${single[family]} dev ${n1.uplink} proto 66`,
            `route ${verb} local ${range[family]} dev lo`,
          ]),
        );
      await openEveryAddress(t);
      await t.add(rtr, (family) => [single, range].map((to) => `route ${to[family]} via ${n1.ip[family]}`));
      await change('add');
      let nodePorts;
      try {
        nodePorts = await each([single, inRange], (ip) => expectServedAt(t, ip));
      } finally {
        await change('delete');
      }
      await each(nodePorts, ({ ip, port }) =>
        each(Object.values(ip), (address) =>
          until(`the node port on ${address} to close`, async () => {
            const result = await t.cluster.probe(ext, address, port, { timeout: t.cluster.silence });
            return !result.backend;
          }),
        ),
      );
    },
    ALONE,
  ),

  behaviour(
    'frames with a priority tag are served, and the tag goes no further',
    async (t, lab) => {
      const { a1, b1, n1, ext } = lab;
      const foreign = await loadForeignPrograms();
      t.after(foreign.close);
      const [service, empty] = await Promise.all([t.served([a1, b1]), t.served([])]);
      await attachTo(t, lab.switch, n1.name, 'egress', foreign.program('add_priority'));
      await attachTo(t, lab.switch, n1.name, 'ingress', foreign.program('refuse_tags'));
      await attachTo(t, a1, 'eth0', 'ingress', foreign.program('refuse_tags'));
      const tagInFrame = (on) => lab.switch.exec(['ethtool', '-K', n1.name, 'txvlan', on ? 'off' : 'on']);
      t.after(() => tagInFrame(false));
      // A NIC hands the tag over beside the frame, or leaves it inside, where XDP sees it.
      for (const inFrame of [false, true]) {
        await tagInFrame(inFrame);
        const tagged = foreign.seen();
        await t.expectEverywhere(service, [a1, b1]);
        await t.expect(ext, service.at.nodePort, [a1, b1], BULK);
        await t.expect(ext, empty.at.loadBalancerIP, 'refused');
        assert.ok(foreign.seen() > tagged, 'the switch tagged nothing');
      }
    },
    ALONE,
  ),

  behaviour(
    "the node's own flows do not depend on the forwarding of lo or of any one device",
    async (t, lab) => {
      const { a1, b1, n1 } = lab;
      const [service, local] = await Promise.all([t.served([a1, b1, n1]), t.served([a1])]);
      const stopForwarding = async (device) => {
        for (const family of lab.families) t.sysctl(n1, `net/ipv${family}/conf/${device}/forwarding`, 0);
        await untilServed(t, n1, local.at.clusterIP);
      };
      await stopForwarding('lo');
      await t.expectEverywhere(service, [a1, b1, n1]);
      for (const device of [a1.veth, n1.uplink]) {
        await stopForwarding(device);
        await each([service.at.clusterIP, service.at.nodePort], (to) => t.expect(n1, to, [a1, b1, n1]));
      }
    },
    ALONE,
  ),
];
