// The kernel's own network counters.
import { readFileSync } from 'node:fs';

const read = (host, file) => host.within(() => readFileSync(`/proc/thread-self/net/${file}`, 'utf8'));

function snmpCounter(host, group, name) {
  const lines = (read(host, 'snmp') + read(host, 'netstat')).split('\n').map((line) => line.split(' '));
  const row = lines.findIndex((words) => words[0].startsWith(group) && words.includes(name));
  return Number(lines[row + 1][lines[row].indexOf(name)]);
}

/** One of a host's TCP counters, such as OutRsts or TCPSynRetrans. They cover both families. */
export const tcpCounter = (host, name) => snmpCounter(host, 'Tcp', name);

/** The IPv4 packets that a host which does not forward has dropped because they were for another address. */
export const misaddressedPackets = (host) => snmpCounter(host, 'Ip', 'InAddrErrors');

/** The IPv4 packets that routing has dropped for an impossible destination. The kernel counts them machine-wide. */
export function martianDestinations(host) {
  const [names, ...cpus] = read(host, 'stat/rt_cache')
    .trim()
    .split('\n')
    .map((line) => line.trim().split(/ +/));
  return cpus.reduce((sum, values) => sum + parseInt(values[names.indexOf('in_martian_dst')], 16), 0);
}
