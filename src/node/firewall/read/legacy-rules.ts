// Decodes one rule of legacy iptables. Its record holds the name of the chain that it jumps to, then a struct
// ipt_entry or ip6t_entry, its matches and its target.
import type { Family } from '../../../support/address.js';
import { only } from '../ranges.js';
import { Trait, type Action, type Match } from '../rules.js';
import { textAt } from './attributes.js';
import { RuleBuilder } from './builder.js';
import { notIf, opaque, valueIn } from './matches.js';
import { unpack } from './packing.js';
import { decodeMatch, maskedAddress, type Extension } from './xt-matches.js';
import { decodeTarget } from './xt-targets.js';

const JUMP_BYTES = 32;
const DEVICE_BYTES = 16;
const EXTENSION = { name: 2, revision: 31, info: 32 };

const LAYOUTS = {
  IPv4: {
    address: 4,
    devices: 16,
    protocol: 80,
    flags: 82,
    inverted: 83,
    targetOffset: 88,
    matches: 112,
    goto: 2,
  },
  IPv6: {
    address: 16,
    devices: 64,
    protocol: 128,
    flags: 131,
    inverted: 132,
    targetOffset: 140,
    matches: 168,
    goto: 4,
  },
} as const;

const INVERT = { in: 1, out: 2, source: 8, destination: 0x10, protocol: 0x40 };
const IPV4_FRAGMENT = 1;
const VERDICTS = new Map<number, Action>([
  [-1, { kind: 'drop' }],
  [-2, { kind: 'accept' }],
  [-4, { kind: 'queue' }],
  [-5, { kind: 'return' }],
]);

function device(side: 'in' | 'out', entry: Buffer, at: number): Match[] {
  const mask = at + 2 * DEVICE_BYTES;
  let compared = 0;
  while (compared < DEVICE_BYTES && entry[mask + compared]) compared++;
  if (compared === 0) return [];
  const name = textAt(entry, at, compared);
  const isPrefix = entry[at + compared - 1] !== 0;
  if (!isPrefix && name.endsWith('*')) return [opaque(side === 'out' ? Trait.READS_DEVICE : 0)];
  return [{ kind: 'device', side, devices: [isPrefix ? `${name}*` : name] }];
}

function decodeHeader(entry: Buffer, family: Family, rule: RuleBuilder): void {
  const { address, devices, ...layout } = LAYOUTS[family];
  const inverted = entry.readUInt8(layout.inverted);
  const protocol = entry.readUInt16LE(layout.protocol);
  rule.test(notIf(inverted & INVERT.in, device('in', entry, devices)));
  rule.test(notIf(inverted & INVERT.out, device('out', entry, devices + DEVICE_BYTES)));
  if (protocol) rule.test(notIf(inverted & INVERT.protocol, valueIn('protocol', only(protocol))));
  rule.test(notIf(inverted & INVERT.source, maskedAddress('source', family, entry, 0, 2 * address)));
  rule.test(
    notIf(inverted & INVERT.destination, maskedAddress('destination', family, entry, address, 3 * address)),
  );
  if (family === 'IPv4' && entry.readUInt8(layout.flags) & IPV4_FRAGMENT)
    rule.test([opaque(Trait.PER_PACKET)]);
}

function extensionAt(entry: Buffer, at: number, family: Family): Extension {
  return {
    name: textAt(entry, at + EXTENSION.name, EXTENSION.revision - EXTENSION.name),
    revision: entry.readUInt8(at + EXTENSION.revision),
    info: entry.subarray(at + EXTENSION.info, at + entry.readUInt16LE(at)),
    family,
  };
}

export function decodeLegacyRule(code: string, family: Family): RuleBuilder {
  const rule = new RuleBuilder(family === 'IPv4' ? 'ip' : 'ip6');
  const record = unpack(code);
  const [chain, entry] = [textAt(record, 0, JUMP_BYTES), record.subarray(JUMP_BYTES)];
  const layout = LAYOUTS[family];
  decodeHeader(entry, family, rule);

  const targetOffset = entry.readUInt16LE(layout.targetOffset);
  for (let at: number = layout.matches; at < targetOffset; at += entry.readUInt16LE(at)) {
    decodeMatch(extensionAt(entry, at, family), rule);
  }

  const target = extensionAt(entry, targetOffset, family);
  if (target.name) decodeTarget(target, rule);
  else if (chain) rule.act({ kind: entry.readUInt8(layout.flags) & layout.goto ? 'goto' : 'jump', chain });
  else if (target.info.readInt32LE(0) !== 0) {
    const action = VERDICTS.get(target.info.readInt32LE(0));
    if (action) rule.act(action);
    else rule.mayDoAnything();
  }
  return rule;
}
