// More hosts and links for the lab's network. Each is removed when its trial ends.
import { closeSync, constants, openSync, readSync, writeSync } from 'node:fs';
import { NODE_NETWORK, until, withPrefix } from '../../lab/index.js';
import { syscall } from '../../lab/syscalls.js';
import { cable } from '../../lab/topology.js';
import { each } from '../concurrency.js';
import { chain, forFamilies, PORTS } from './rules.js';

const TUNSETIFF = 0x400454ca;
const IFF_TUN_WITHOUT_HEADER = 0x1001;

/** An address on link number `number`, as `{ 4, 6 }`. */
export const addressOnLink = (lab, number, host) =>
  lab.only({ 4: `172.30.${number}.${host}`, 6: `fd00:30:${number}::${host}` });

const endsOf = (lab, number) => [1, 2].map((end) => addressOnLink(lab, number, end));

const bringUp = (host, device, ip) =>
  host.configure(
    Object.values(ip).map((address) => `address add ${withPrefix(address)} dev ${device}`),
    `link set ${device} up`,
  );

/** A proxy needs a moment to notice a new device. Until then, flows that cross it fail. */
export const untilServed = (t, client, { ip, port }) =>
  each(t.lab.families, (family) =>
    until(`${client.name} to reach ${ip[family]}`, async () => {
      const result = await t.cluster.probe(client, ip[family], port, { protocol: 'udp', timeout: 100 });
      return result.backend;
    }),
  );

/**
 * The expectation that flows to `target` end at a router, which has no counter for the packets that it cannot deliver.
 * A rule counts them at `hook`, which must be a place that a delivered packet would not pass.
 */
export async function lostAt(t, router, hook, { ip, port }, match = '') {
  const rule = (name, family) => `${match} ${name} daddr ${ip[family]} ${PORTS} dport ${port} counter`;
  return (await t.firewall(router, chain(hook, forFamilies(t.lab, rule)))).dropped;
}

/** The expectation that n1 passes flows to `target` on untranslated, by its default route. */
export const untranslated = (t, target) =>
  t.lab.n1.uplink === 'eth0'
    ? lostAt(t, t.lab.rtr, 'prerouting', target, 'iifname eth0')
    : lostAt(t, t.lab.nat, 'prerouting', target);

/** A host beside the nodes, with this host number. */
export async function plugIntoSwitch(t, number) {
  const host = await t.host();
  host.ip = t.lab.only(NODE_NETWORK.host(number));
  await t.lab.switch.configure(cable(host.name, 'eth0', host), `link set ${host.name} master br0 up`);
  await bringUp(host, 'eth0', host.ip);
  return host;
}

/** Joins two hosts with a veth pair named `device` at both ends, and gives the ends' addresses. */
export async function addCable(t, hosts, device, number) {
  const ends = endsOf(t.lab, number);
  await hosts[0].configure(cable(device, device, hosts[1]));
  t.after(() => hosts[0].configure(`link delete ${device}`));
  await Promise.all(hosts.map((host, end) => bringUp(host, device, ends[end])));
  await until(`${device} to have a carrier`, async () => {
    const links = await Promise.all(hosts.map((host) => host.exec(['ip', 'link', 'show', device])));
    return links.every(({ stdout }) => stdout.includes('state UP'));
  });
  return ends;
}

function openTun(device) {
  const fd = openSync('/dev/net/tun', constants.O_RDWR | constants.O_NONBLOCK);
  const request = Buffer.alloc(40);
  request.write(device);
  request.writeUInt16LE(IFF_TUN_WITHOUT_HEADER, 16);
  syscall('ioctl', fd, TUNSETIFF, request);
  return fd;
}

/** Like `addCable`, with TUN devices: no Ethernet header, and the pods' MTU. This process carries their packets. */
export async function addTunnel(t, hosts, device, number) {
  const ends = endsOf(t.lab, number);
  const fds = hosts.map((host) => host.within(() => openTun(device)));
  const { mtu } = (await t.lab.c1.links()).find(({ ifname }) => ifname === 'eth0');
  await Promise.all(hosts.map((host) => host.configure(`link set ${device} mtu ${mtu}`)));
  await Promise.all(hosts.map((host, end) => bringUp(host, device, ends[end])));
  const packet = Buffer.alloc(65_536);
  const carry = (from, to) => {
    try {
      for (;;) writeSync(to, packet, 0, readSync(from, packet));
    } catch (error) {
      if (error.code !== 'EAGAIN') throw error;
    }
  };
  const timer = setInterval(() => fds.forEach((fd, end) => carry(fd, fds[1 - end])), 1);
  t.after(() => {
    clearInterval(timer);
    fds.forEach((fd) => closeSync(fd));
  });
  return ends;
}
