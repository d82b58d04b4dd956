// The numbers are those of linux/netfilter/nf_tables.h. iptables-nft keeps its rules here too.
import { codeOf } from '../support/errors.js';
import type { Chain, ChainFilter } from './firewall.js';
import { Channel } from './netlink/channel.js';
import { NETLINK_NETFILTER, attributesOf, textOf, type Attributes, type Message } from './netlink/message.js';

const GET_TABLE = 0x0a01;
const GET_CHAIN = 0x0a04;
/** struct nfgenmsg, which starts with the family. Zero asks for every family. */
const HEADER_BYTES = 4;
const IP_FAMILIES: Readonly<Record<number, Chain['family']>> = { 1: 'inet', 2: 'ip', 10: 'ip6' };

const TABLE = { name: 1, flags: 2 };
const TABLE_DORMANT = 1;
const CHAIN = { table: 1, name: 3, hook: 4, policy: 5 };
const HOOK_NUMBER = 1;
const FORWARD_HOOK = 2;
const POLICY_DROP = 0;

const ATTEMPTS = 3;

async function dump(
  type: number,
  visit: (family: Chain['family'], attributes: Attributes) => void,
): Promise<void> {
  const onMessage = ({ body }: Message): void => {
    const family = IP_FAMILIES[body.readUInt8(0)];
    if (family) visit(family, attributesOf(body, HEADER_BYTES));
  };
  // A loss also rejects the dump.
  const channel = new Channel(NETLINK_NETFILTER, { groups: [], onMessage, onLoss: () => {} });
  try {
    await channel.dump(type, Buffer.alloc(HEADER_BYTES));
  } finally {
    channel.close();
  }
}

async function readChains(wanted: ChainFilter): Promise<Chain[]> {
  const dormant = new Set<string>();
  await dump(GET_TABLE, (family, attributes) => {
    const flags = attributes.get(TABLE.flags)?.readUInt32BE() ?? 0;
    if (flags & TABLE_DORMANT) dormant.add(`${family} ${textOf(attributes.get(TABLE.name))}`);
  });
  const chains: Chain[] = [];
  await dump(GET_CHAIN, (family, attributes) => {
    const table = textOf(attributes.get(CHAIN.table)) ?? '';
    const name = textOf(attributes.get(CHAIN.name)) ?? '';
    const dropsForwarded =
      attributes.get(CHAIN.policy)?.readUInt32BE() === POLICY_DROP &&
      attributesOf(attributes.get(CHAIN.hook)).get(HOOK_NUMBER)?.readUInt32BE() === FORWARD_HOOK;
    const chain = { backend: 'nftables', family, table, name, dropsForwarded } as const;
    if (wanted(chain) && !dormant.has(`${family} ${table}`)) chains.push(chain);
  });
  return chains;
}

export async function readNftablesChains(wanted: ChainFilter, attempts = ATTEMPTS): Promise<Chain[]> {
  try {
    return await readChains(wanted);
  } catch (error) {
    const code = codeOf(error);
    // The kernel has no nftables, or no netfilter sockets at all.
    if (code === 'EINVAL' || code === 'EPROTONOSUPPORT') return [];
    // Another program changed the rules during the dump.
    if (code === 'EINTR' && attempts > 1) return readNftablesChains(wanted, attempts - 1);
    throw error;
  }
}
