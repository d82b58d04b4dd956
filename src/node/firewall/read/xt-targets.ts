// Decodes the targets of x_tables, which legacy iptables and iptables-nft share.
import { Trait, type Action } from '../rules.js';
import type { RuleBuilder } from './builder.js';
import { opaque } from './matches.js';
import { addressAt, withTraits, type Extension } from './xt-matches.js';

const { READS_SOURCE, READS_DESTINATION, PER_PACKET, PER_CONNECTION } = Trait;
const EVERY_BIT = 0xffff_ffff;

function snat({ info, revision, family }: Extension, rule: RuleBuilder): void {
  // Revision 0 has a count of ranges before its one range.
  const range = revision === 0 ? 4 : 0;
  const hasAddress = info.readUInt32LE(range) & 1;
  rule.act({ kind: 'snat', to: hasAddress ? addressAt(info, range + 4, family) : 'unknown' });
}

/** NETMAP changes the source or the destination, depending on the hook from which it is reached. */
function netmap(_target: Extension, rule: RuleBuilder): void {
  rule.act({ kind: 'dnat' }, [opaque(0)]);
  rule.act({ kind: 'snat', to: 'unknown' });
}

const CT_FLAG = { notrack: 1 | 2, zoneFromMark: 16 };

function ct({ info }: Extension, rule: RuleBuilder): void {
  const flags = info.readUInt16LE(0);
  if (flags & CT_FLAG.notrack) return rule.act({ kind: 'notrack' });
  rule.needsConntrack();
  const [hasZone, hasHelper] = [info.readUInt16LE(2) || flags & CT_FLAG.zoneFromMark, info.readUInt8(12)];
  if (hasZone) rule.act({ kind: 'zone' });
  if (hasHelper) rule.act({ kind: 'helper' });
  if (!hasZone && !hasHelper) rule.effect(0);
}

function mark({ info }: Extension, rule: RuleBuilder): void {
  const [value, mask] = [info.readUInt32LE(0), info.readUInt32LE(4)];
  // The value's bits outside the mask are flipped.
  rule.act({ kind: 'mark', bits: value, ...((value & ~mask) === 0 && { writes: { mask, value } }) });
}

function hmark(_target: Extension, rule: RuleBuilder): void {
  rule.act({ kind: 'mark', bits: EVERY_BIT }, [opaque(READS_SOURCE | READS_DESTINATION | PER_CONNECTION)]);
}

const CONNMARK_RESTORE = 2;

function connmark({ info, revision }: Extension, rule: RuleBuilder): void {
  if (info.readUInt8(revision < 2 ? 12 : 14) !== CONNMARK_RESTORE) return rule.effect(0);
  const isShifted = revision >= 2 && info.readUInt8(13);
  rule.act({ kind: 'mark', bits: isShifted ? EVERY_BIT : info.readUInt32LE(4), restores: true });
}

function tproxy({ info }: Extension, rule: RuleBuilder): void {
  const bits = info.readUInt32LE(4);
  if (bits) rule.act({ kind: 'mark', bits });
  rule.act({ kind: 'dnat' });
}

function set({ info }: Extension, rule: RuleBuilder): void {
  rule.effect(READS_SOURCE | READS_DESTINATION | PER_PACKET);
  const mapsMark = info.length >= 20 && info.readUInt8(10) > 0;
  if (mapsMark) rule.act({ kind: 'mark', bits: EVERY_BIT });
}

type Decoder = (target: Extension, rule: RuleBuilder) => void;

/** Each target's decoder, with the newest revision whose layout it knows. */
const DECODERS = new Map<string, readonly [revision: number, Decoder]>([
  ['SNAT', [2, snat]],
  ['NETMAP', [0, netmap]],
  ['CT', [2, ct]],
  ['MARK', [2, mark]],
  ['CONNMARK', [2, connmark]],
  ['HMARK', [0, hmark]],
  ['TPROXY', [1, tproxy]],
  ['SET', [3, set]],
  ['SYNPROXY', [0, (_, rule) => rule.act({ kind: 'drop' }, [opaque(PER_PACKET)])]],
]);

const ACTIONS = new Map<string, Action>([
  ['DNAT', { kind: 'dnat' }],
  ['REDIRECT', { kind: 'dnat' }],
  ['MASQUERADE', { kind: 'snat' }],
  ['NOTRACK', { kind: 'notrack' }],
  ['REJECT', { kind: 'drop' }],
  ['NFQUEUE', { kind: 'queue' }],
]);

const EFFECTS = new Map([
  ...withTraits(0, 'TCPMSS CONNSECMARK'),
  ...withTraits(PER_PACKET, 'LOG NFLOG TRACE AUDIT TEE CHECKSUM CLASSIFY DSCP TOS ECN TTL HL TCPOPTSTRIP'),
  ...withTraits(PER_PACKET, 'SECMARK IDLETIMER LED RATEEST'),
]);

const NEED_CONNTRACK = new Set(
  'DNAT SNAT MASQUERADE REDIRECT NETMAP CONNMARK CONNSECMARK SYNPROXY'.split(' '),
);

export function decodeTarget(target: Extension, rule: RuleBuilder): void {
  if (NEED_CONNTRACK.has(target.name)) rule.needsConntrack();
  const [newest = -1, decode] = DECODERS.get(target.name) ?? [];
  const [action, traits] = [ACTIONS.get(target.name), EFFECTS.get(target.name)];
  if (decode && target.revision <= newest) decode(target, rule);
  else if (action) rule.act(action);
  else if (traits !== undefined) rule.effect(traits);
  else rule.mayDoAnything();
}
