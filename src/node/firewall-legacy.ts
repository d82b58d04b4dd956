// Legacy iptables hands out a table as one block of rules, through getsockopt. The layouts are in linux/netfilter_ipv4/ip_tables.h.
import { existsSync, readFileSync } from 'node:fs';
import { addon } from '../native/addon.js';
import { FAMILIES, type Family } from '../support/address.js';
import type { Chain, ChainFilter } from './firewall.js';

const GET_INFO = 64;
const GET_ENTRIES = 65;
const FORWARD_HOOK = 2;
const VERDICT_DROP = -1;

/** Offsets in struct ipt_getinfo, ipt_get_entries and xt_entry_target, which both families share. */
const INFO = { validHooks: 32, underflows: 56, size: 80, bytes: 84 };
const ENTRIES = { size: 32, rules: 40 };
const TARGET = { name: 2, data: 32 };
const NAME_BYTES = 29;

const LAYOUTS = {
  IPv4: { family: 'ip', tableList: '/proc/net/ip_tables_names', targetOffset: 88, nextOffset: 90 },
  IPv6: { family: 'ip6', tableList: '/proc/net/ip6_tables_names', targetOffset: 140, nextOffset: 142 },
} as const;

/** kube-proxy's nat table can outweigh the whole agent. Its small filter table gives it away just as well. */
const LARGEST_NAT_TABLE = 4 * 2 ** 20;

function nameAt(rules: Buffer, offset: number): string {
  return rules.toString('latin1', offset, offset + NAME_BYTES).split('\0', 1)[0] ?? '';
}

function* chainsOf(family: Family, table: string): Generator<Chain> {
  const layout = LAYOUTS[family];
  const info = Buffer.alloc(INFO.bytes);
  info.write(table);
  addon().readIpOption(family, GET_INFO, info);
  const size = info.readUInt32LE(INFO.size);
  if (table === 'nat' && size > LARGEST_NAT_TABLE) return;

  const entries = Buffer.alloc(ENTRIES.rules + size);
  entries.write(table);
  entries.writeUInt32LE(size, ENTRIES.size);
  addon().readIpOption(family, GET_ENTRIES, entries);
  const rules = entries.subarray(ENTRIES.rules);
  const targetOf = (rule: number): number => rule + rules.readUInt16LE(rule + layout.targetOffset);
  const place = { backend: 'iptables-legacy', family: layout.family, table } as const;

  if (info.readUInt32LE(INFO.validHooks) & (1 << FORWARD_HOOK)) {
    // A built-in chain's last rule, its underflow, holds the policy.
    const policy = targetOf(info.readUInt32LE(INFO.underflows + 4 * FORWARD_HOOK));
    yield {
      ...place,
      name: 'FORWARD',
      dropsForwarded: rules.readInt32LE(policy + TARGET.data) === VERDICT_DROP,
    };
  }
  for (let rule = 0; rule < size; rule += rules.readUInt16LE(rule + layout.nextOffset)) {
    // Any other chain starts with a rule whose target is ERROR, and whose data is the chain's name.
    const target = targetOf(rule);
    if (nameAt(rules, target + TARGET.name) !== 'ERROR') continue;
    yield { ...place, name: nameAt(rules, target + TARGET.data), dropsForwarded: false };
  }
}

/** Asking for a table that is not listed would create it. */
function tablesOf(family: Family): string[] {
  const { tableList } = LAYOUTS[family];
  return existsSync(tableList) ? readFileSync(tableList, 'utf8').split('\n').filter(Boolean).sort() : [];
}

export function readLegacyChains(wanted: ChainFilter): Chain[] {
  return FAMILIES.flatMap((family) =>
    tablesOf(family).flatMap((table) => [...chainsOf(family, table)].filter(wanted)),
  );
}
