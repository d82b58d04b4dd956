// A default-deny firewall. It stops any packet that conntrack does not expect, so a wrong shortcut breaks the
// connection.
import assert from 'node:assert/strict';
import { BACKEND_PORT } from '../../lab/index.js';
import { droppedByRules } from '../../lab/drops.js';

const RULES = `table inet strict
delete table inet strict
table inet strict {
  set banned { type ipv4_addr; }
  set denied { type inet_service; }
  chain forward {
    type filter hook forward priority -10; policy drop;
    meta l4proto ipv6-icmp ct state != related accept
    ct state invalid counter drop
    tcp sport @denied counter drop
    ct state established,related accept
    ip saddr @banned counter drop
    th dport ${BACKEND_PORT}-${BACKEND_PORT + 9} accept
  }
}`;

/** Only backends' ports accept new connections, and conntrack does not pick up a connection in mid-stream. */
export async function denyByDefault(node) {
  await node.exec(['nft', '-f', '-'], { input: RULES });
  node.sysctl('net.netfilter.nf_conntrack_tcp_loose', '0');
  await node.rulesRead();
}

export const byStrictTable = (node) => droppedByRules(node, 'inet strict');

export async function assertNothingInvalid(node) {
  const { stdout } = await node.exec(['nft', 'list', 'table', 'inet', 'strict']);
  assert.match(stdout, /invalid counter packets 0 /);
}
