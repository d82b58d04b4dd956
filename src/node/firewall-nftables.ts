// The numbers are those of linux/netfilter/nf_tables.h. iptables-nft keeps its rules here too.
import { constants } from 'node:os';
import { getSystemErrorName } from 'node:util';
import { addon } from '../native/addon.js';
import type { Chain, ChainFilter } from './firewall.js';

const NETLINK_NETFILTER = 12;
const GET_TABLE = 0x0a01;
const GET_CHAIN = 0x0a04;
const TABLE = { name: 1, flags: 2 };
const CHAIN = { table: 1, name: 3, hook: 4, policy: 5 };
const HOOK_NUMBER = 1;
const FORWARD_HOOK = 2;
const POLICY_DROP = 0;
const TABLE_DORMANT = 1;
const IP_FAMILIES: Readonly<Record<number, Chain['family']>> = { 1: 'inet', 2: 'ip', 10: 'ip6' };

type Attributes = Map<number, Buffer>;

function attributesOf(bytes: Buffer): Attributes {
  const attributes: Attributes = new Map();
  for (let at = 0; at < bytes.length; at += (bytes.readUInt16LE(at) + 3) & ~3) {
    attributes.set(bytes.readUInt16LE(at + 2) & 0x3fff, bytes.subarray(at + 4, at + bytes.readUInt16LE(at)));
  }
  return attributes;
}

function stringOf(bytes: Buffer | undefined): string {
  return bytes?.toString('utf8', 0, bytes.length - 1) ?? '';
}

function dump(type: number, visit: (family: Chain['family'], attributes: Attributes) => void): Promise<void> {
  return new Promise((resolve, reject) => {
    const socket = addon().openNetlink({
      protocol: NETLINK_NETFILTER,
      onError: reject,
      onOverflow() {},
      onData(datagram) {
        for (let at = 0; at < datagram.length; at += (datagram.readUInt32LE(at) + 3) & ~3) {
          const body = datagram.subarray(at + 16, at + datagram.readUInt32LE(at));
          if (datagram.readUInt16LE(at + 4) > 3) {
            const family = IP_FAMILIES[body.readUInt8(0)];
            if (family) visit(family, attributesOf(body.subarray(4)));
            continue;
          }
          socket.close();
          const status = body.readInt32LE(0);
          if (status === 0 || status === -constants.errno.EINVAL) resolve();
          else reject(new Error(getSystemErrorName(status)));
        }
      },
    });
    const request = Buffer.alloc(20);
    request.writeUInt32LE(request.length);
    request.writeUInt16LE(type, 4);
    request.writeUInt16LE(0x301, 6);
    socket.send(request);
  });
}

export async function readNftablesChains(wanted: ChainFilter): Promise<Chain[]> {
  const dormant = new Set<string>();
  await dump(GET_TABLE, (family, attributes) => {
    const flags = attributes.get(TABLE.flags)?.readUInt32BE() ?? 0;
    if (flags & TABLE_DORMANT) dormant.add(`${family} ${stringOf(attributes.get(TABLE.name))}`);
  });
  const chains: Chain[] = [];
  await dump(GET_CHAIN, (family, attributes) => {
    const table = stringOf(attributes.get(CHAIN.table));
    const hook = attributes.get(CHAIN.hook);
    const dropsForwarded =
      hook !== undefined &&
      attributesOf(hook).get(HOOK_NUMBER)?.readUInt32BE() === FORWARD_HOOK &&
      attributes.get(CHAIN.policy)?.readUInt32BE() === POLICY_DROP;
    const name = stringOf(attributes.get(CHAIN.name));
    const chain = { backend: 'nftables', family, table, name, dropsForwarded } as const;
    if (wanted(chain) && !dormant.has(`${family} ${table}`)) chains.push(chain);
  });
  return chains;
}
