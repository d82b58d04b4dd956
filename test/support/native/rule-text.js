// The decoded form of netfilter rules as short text, so that tests read as tables.
import { SocketAddress } from 'node:net';
import { Trait } from '../../../dist/node/firewall/rules.js';

export const EVERY_TRAIT = ~0;

function number(value) {
  if (value < 65536n) return String(value);
  const hex = value.toString(16).padStart(32, '0');
  const { address } = new SocketAddress({ address: hex.match(/.{4}/g).join(':'), family: 'ipv6' });
  return address.replace(/^::ffff:(?=\d+\.)/, '');
}

export const rangesText = (ranges) =>
  ranges
    ?.map(([first, last]) => (first === last ? number(first) : `${number(first)}-${number(last)}`))
    .join();

const TRAITS = {
  source: Trait.READS_SOURCE,
  destination: Trait.READS_DESTINATION,
  nat: Trait.READS_NAT,
  out: Trait.READS_DEVICE,
  packet: Trait.PER_PACKET,
  connection: Trait.PER_CONNECTION,
  sport: Trait.SPLITS_SOURCE_PORTS,
  dport: Trait.SPLITS_DESTINATION_PORTS,
};
const traitsText = (traits) => `(${Object.keys(TRAITS).filter((name) => traits & TRAITS[name])})`;
const hex = (value) => `0x${value.toString(16)}`;

const TESTS = {
  family: ({ family }) => family,
  value: ({ field, ranges }) => `${field}=${rangesText(ranges)}`,
  ipset: ({ field, index }) => `${field}@${index}`,
  local: ({ field }) => `${field}=local`,
  device: ({ side, devices }) => `${side}=${devices}`,
  state: ({ states }) => `state=${states}`,
  mark: ({ mask, value }) => `mark=${hex(value)}/${hex(mask)}`,
  any: ({ alternatives }) =>
    `[${alternatives.map((matches) => matches.map(matchText).join(' ')).join(' | ')}]`,
  opaque: ({ traits }) => `?${traitsText(traits)}`,
};

const matchText = (match) => `${match.negated ? '!' : ''}${TESTS[match.kind](match)}`;

function actionText({ kind, chain, to, bits, traits }) {
  if (kind === 'other') return `other${traitsText(traits)}`;
  if (kind === 'mark') return `mark ${hex(bits)}`;
  const detail = chain ?? (typeof to === 'bigint' ? number(to) : to);
  return detail ? `${kind} ${detail}` : kind;
}

export const ruleText = ({ matches, action, comment }) =>
  [...matches.map(matchText), '->', actionText(action), ...(comment ? [`# ${comment}`] : [])].join(' ');

/** Every chain that a packet can reach, with all that is known of it. */
export function rulesetText(ruleset) {
  const chains = new Set(ruleset.baseChains);
  const lines = [];
  for (const chain of chains) {
    for (const target of chain.targets) chains.add(ruleset.find(chain, target) ?? chain);
    const { backend, family, table, name, hook, traits, markBits } = chain;
    const rules = [...chain.rules(EVERY_TRAIT)].map((rule) => `  ${rule.id}: ${ruleText(rule)}`);
    lines.push(
      [`${backend} ${family} ${table} ${name} ${JSON.stringify(hook)} ${traits} ${markBits}`, ...rules].join(
        '\n',
      ),
    );
  }
  return [...lines.sort(), `translates ${ruleset.translates}`, ...ruleset.failures].join('\n');
}
