// Decodes one nftables rule, which is a list of expressions that pass values through registers. The numbers
// are those of linux/netfilter/nf_tables.h. Each decoder names its attributes where it reads them.
import { aligned, attribute } from '../../netlink/message.js';
import { only, type Ranges } from '../ranges.js';
import { Trait, type Action, type Chain, type Match } from '../rules.js';
import { AttributeList, bigEndian, textAt } from './attributes.js';
import { FamilyBit, RuleBuilder } from './builder.js';
import { addressBase, allOnes, opaque, traitsOfTcpOption, UNKNOWN_TRAITS } from './matches.js';
import { loadCt, loadFib, loadMeta, loadPayload, META_MARK } from './nft-loads.js';
import { membership, outcomes, traitsOfKey } from './nft-lookups.js';
import { matchesOf, opaqueOperand, operand, shortened, swap32, type Operand } from './nft-operands.js';
import { verdictOf, type SetContents } from './nft-sets.js';
import { pack, unpack } from './packing.js';
import { decodeMatch, type Extension } from './xt-matches.js';
import { decodeTarget } from './xt-targets.js';

const { READS_SOURCE, READS_DESTINATION, READS_DEVICE, PER_PACKET, PER_CONNECTION } = Trait;

const RULE = { expressions: 4, userData: 7 };
const EXPRESSION = { name: 1, data: 2 };
const VERDICT_REGISTER = 0;
const COMMENT = 0;

/** What a decoder needs to know of the rule's chain and table. */
export interface RuleScope {
  readonly family: Chain['family'];
  readonly isBelowIp: boolean;
  /** `use` tells whether the rule depends on the set's elements, or changes them. */
  set(name: string, use: 'read' | 'write'): SetContents | undefined;
}

/** The registers, which are 16 words of four bytes. A longer value runs on into the next words. */
class Registers {
  readonly #words: (Operand | undefined)[] = [];

  /** Registers 1 to 4 are aliases for the same words, four words each. */
  static #wordOf(register: number): number {
    return register < 8 ? 4 * (register - 1) : register - 8;
  }

  store(register: number | undefined, value: Operand): void {
    const first = Registers.#wordOf(register ?? 1);
    for (let word = 0; word < first; word++) {
      const earlier = this.#words[word];
      if (earlier && 4 * word + earlier.length > 4 * first)
        this.#words[word] = shortened(earlier, 4 * (first - word));
    }
    this.#words[first] = value;
    for (let word = 1; 4 * word < value.length; word++) this.#words[first + word] = undefined;
  }

  read(register: number | undefined): Operand {
    return this.#words[Registers.#wordOf(register ?? 1)] ?? opaqueOperand(4, UNKNOWN_TRAITS);
  }

  /** The operands that make up `length` bytes from the register on. */
  key(register: number | undefined, length: number): Operand[] {
    const parts: Operand[] = [];
    for (let at = 0; at < length; at += aligned(parts.at(-1)!.length)) {
      const part = this.read(8 + Registers.#wordOf(register ?? 1) + at / 4);
      parts.push(shortened(part, Math.min(part.length, length - at)));
    }
    return parts;
  }

  /** The same bytes as a single operand. */
  value(register: number | undefined, length: number): Operand {
    const parts = this.key(register, length);
    return parts.length === 1 ? shortened(parts[0]!, length) : opaqueOperand(length, traitsOfKey(parts));
  }
}

interface Context {
  readonly rule: RuleBuilder;
  readonly registers: Registers;
  readonly scope: RuleScope;
}

type Decoder = (data: AttributeList, context: Context) => void;

/** The value in an nft_data. */
function constantOf(data: AttributeList): { value: bigint; length: number } {
  const { buffer, start, length } = data.nested(1);
  return { value: length > 0 ? bigEndian(buffer, start, length) : 0n, length };
}

function giveVerdict(verdict: string, rule: RuleBuilder, guards?: readonly Match[]): void {
  const space = verdict.indexOf(' ');
  if (space >= 0)
    rule.act({ kind: verdict.startsWith('goto') ? 'goto' : 'jump', chain: verdict.slice(space + 1) }, guards);
  else if (verdict !== 'continue' && verdict !== 'break') rule.act({ kind: verdict } as Action, guards);
}

/** A statement that uses a value counts as reading whatever that value was computed from. */
const guardFor = (traits: number): Match[] => (traits ? [opaque(traits)] : []);

const immediate: Decoder = (data, { rule, registers }) => {
  const [register, content] = [data.u32(1), data.nested(2)];
  if (register === VERDICT_REGISTER) return giveVerdict(verdictOf(content), rule);
  const { value, length } = constantOf(content);
  registers.store(register, operand({ kind: 'constant', value }, length));
};

const COMPARISON = { equal: 0, unequal: 1, less: 2, atMost: 3, greater: 4 };

function rangesFor(comparison: number | undefined, value: bigint, length: number): Ranges {
  const between = (first: bigint, last: bigint): Ranges => (first > last ? [] : [[first, last]]);
  if (comparison === COMPARISON.equal || comparison === COMPARISON.unequal) return only(value);
  if (comparison === COMPARISON.less) return between(0n, value - 1n);
  if (comparison === COMPARISON.atMost) return between(0n, value);
  return between(comparison === COMPARISON.greater ? value + 1n : value, allOnes(length));
}

const cmp: Decoder = (data, { rule, registers }) => {
  const [register, comparison, { value, length }] = [data.u32(1), data.u32(2), constantOf(data.nested(3))];
  rule.test(
    matchesOf(
      registers.value(register, length),
      rangesFor(comparison, value, length),
      comparison === COMPARISON.unequal,
    ),
  );
};

const range: Decoder = (data, { rule, registers }) => {
  const [register, isInverted, first, last] = [
    data.u32(1),
    data.u32(2) === 1,
    constantOf(data.nested(3)),
    constantOf(data.nested(4)),
  ];
  const ranges: Ranges = first.value > last.value ? [] : [[first.value, last.value]];
  rule.test(matchesOf(registers.value(register, first.length), ranges, isInverted));
};

const bitwise: Decoder = (data, { registers }) => {
  const [from, to, length = 4, operation, second] = [
    data.u32(1),
    data.u32(2),
    data.u32(3),
    data.u32(6),
    data.u32(8),
  ];
  const value = registers.value(from, length);
  if (operation || value.source.kind === 'constant') {
    const traits = value.traits | (second === undefined ? 0 : registers.value(second, length).traits);
    return registers.store(to, opaqueOperand(length, traits));
  }
  const [mask, xor] = [constantOf(data.nested(4)).value, constantOf(data.nested(5)).value];
  registers.store(to, { ...value, mask: value.mask & mask, xor: (value.xor & mask) ^ xor });
};

const byteorder: Decoder = (data, { registers }) => {
  const [from, to, length = 4] = [data.u32(1), data.u32(2), data.u32(4)];
  registers.store(to, opaqueOperand(length, registers.value(from, length).traits));
};

const lookup: Decoder = (data, { rule, registers, scope }) => {
  const [set, from, to, flags = 0] = [scope.set(data.text(1), 'read'), data.u32(2), data.u32(3), data.u32(5)];
  if (!set) {
    if (to === VERDICT_REGISTER) rule.mayDoAnything();
    else if (to !== undefined) registers.store(to, opaqueOperand(4, UNKNOWN_TRAITS));
    return rule.test([opaque(UNKNOWN_TRAITS)]);
  }
  const key = registers.key(from, set.keyLength);
  if (to === VERDICT_REGISTER) {
    for (const [verdict, matches] of outcomes(set, key)) giveVerdict(verdict, rule, matches);
    // Only the verdict "continue" leads to what follows.
    return rule.test([opaque(traitsOfKey(key))]);
  }
  if (set.isStateful) rule.testWithEffect(traitsOfKey(key) | PER_PACKET);
  else rule.test(membership(set, key, Boolean(flags & 1)));
  if (to !== undefined) registers.store(to, opaqueOperand(set.dataLength, traitsOfKey(key)));
};

const dynset: Decoder = (data, { rule, registers, scope }) => {
  const [set, key, value] = [scope.set(data.text(1), 'write'), data.u32(4), data.u32(5)];
  const traits = set ? traitsOfKey(registers.key(key, set.keyLength)) : UNKNOWN_TRAITS;
  rule.testWithEffect(
    PER_PACKET | traits | (value === undefined ? 0 : traitsOfKey(registers.key(value, set?.dataLength ?? 4))),
  );
};

const payload: Decoder = (data, { rule, registers }) => {
  const [to, base = 0, offset = 0, length = 0, from] = [
    data.u32(1),
    data.u32(2),
    data.u32(3),
    data.u32(4),
    data.u32(5),
  ];
  const field = loadPayload(base, offset, length, rule);
  if (from === undefined) return registers.store(to, field);
  rule.effect(PER_PACKET | field.traits | registers.value(from, length).traits);
  // This is stateless NAT. Unlike other NAT it does not end the chain, so the guard lets flows continue too.
  if (field.traits & READS_DESTINATION) rule.act({ kind: 'dnat' }, [opaque(0)]);
};

const meta: Decoder = (data, { rule, registers, scope }) => {
  const [to, key = -1, from] = [data.u32(1), data.u32(2), data.u32(3)];
  if (from === undefined) return registers.store(to, loadMeta(key, scope.isBelowIp));
  if (key !== META_MARK) return rule.effect(PER_PACKET | registers.read(from).traits);
  const { source, mask, xor, traits } = registers.value(from, 4);
  const bits = source.kind === 'constant' ? source.value : source.kind === 'mark' ? xor : mask | xor;
  const isConstant = source.kind === 'constant' || (source.kind === 'mark' && (mask & xor) === 0n);
  const writes = {
    mask: swap32(source.kind === 'mark' ? BigInt.asUintN(32, ~mask) : 0xffff_ffff),
    value: swap32(bits),
  };
  rule.act({ kind: 'mark', bits: swap32(bits), ...(isConstant && { writes }) }, guardFor(traits));
};

const CT_EXTENSIONS = new Map<number, Action>([
  [13, { kind: 'label' }],
  [17, { kind: 'zone' }],
]);

const ct: Decoder = (data, { rule, registers }) => {
  const [to, key = -1, isReply, from] = [data.u32(1), data.u32(2), data.u8(3) === 1, data.u32(4)];
  rule.needsConntrack();
  if (from === undefined) return registers.store(to, loadCt(key, isReply, rule));
  const [action, { traits }] = [CT_EXTENSIONS.get(key), registers.read(from)];
  if (action) rule.act(action, guardFor(traits));
  else rule.effect(traits);
};

const NAT_FAMILIES = new Map<number | undefined, 'IPv4' | 'IPv6'>([
  [2, 'IPv4'],
  [10, 'IPv6'],
]);
const NAT_NETMAP = 0x40;

const nat: Decoder = (data, { rule, registers }) => {
  const [isDnat, family, address, flags = 0] = [
    data.u32(1) === 1,
    NAT_FAMILIES.get(data.u32(2)),
    data.u32(3),
    data.u32(7),
  ];
  rule.needsConntrack(family && FamilyBit[family]);
  // In an inet table, the statement ignores packets of the other family.
  const guards: Match[] =
    family &&
    rule.family === 'inet' &&
    !rule.matches.some((match) => match.kind === 'family' && match.family === family)
      ? [{ kind: 'family', family }]
      : [];
  if (isDnat) return rule.act({ kind: 'dnat' }, guards);
  const source = address === undefined ? undefined : registers.read(address).source;
  const isKnown = family && source?.kind === 'constant' && !(flags & NAT_NETMAP);
  rule.act({ kind: 'snat', to: isKnown ? addressBase(family) + source.value : 'unknown' }, guards);
};

const TCP_OPTION = 1;

const exthdr: Decoder = (data, { rule, registers }) => {
  const [to, type = 0, length = 4, header] = [data.u32(1), data.u8(2), data.u32(4), data.u32(6)];
  const traits = header === TCP_OPTION ? traitsOfTcpOption(type) : PER_PACKET;
  if (to === undefined) rule.effect(traits);
  else registers.store(to, opaqueOperand(length, traits));
};

const hash: Decoder = (data, { registers }) => {
  const [from, to, length = 4] = [data.u32(1), data.u32(2), data.u32(3)];
  const traits =
    from === undefined
      ? READS_SOURCE | READS_DESTINATION | PER_CONNECTION
      : traitsOfKey(registers.key(from, length));
  registers.store(to, opaqueOperand(4, traits));
};

const ROUTE_KEY = { nextHop6: 2, mss: 3, ipsec: 4 };

const rt: Decoder = (data, { registers }) => {
  const [to, key] = [data.u32(1), data.u32(2)];
  // An IPsec policy may select by port.
  const traits =
    (key === ROUTE_KEY.mss ? 0 : READS_DESTINATION | READS_DEVICE) |
    (key === ROUTE_KEY.ipsec ? PER_CONNECTION : 0);
  registers.store(to, opaqueOperand(key === ROUTE_KEY.nextHop6 ? 16 : 4, traits));
};

const synproxy = (rule: RuleBuilder, guards: readonly Match[] = []): void =>
  rule.act({ kind: 'drop' }, [...guards, opaque(PER_PACKET)]);

const OBJECT = {
  counter: 1,
  quota: 2,
  helper: 3,
  limit: 4,
  connlimit: 5,
  timeout: 7,
  expectation: 9,
  synproxy: 10,
};

const objref: Decoder = (data, { rule, registers, scope }) => {
  let type = data.u32(1);
  if (type === undefined) {
    const set = scope.set(data.text(4), 'read');
    rule.test(
      set ? membership(set, registers.key(data.u32(3), set.keyLength), false) : [opaque(UNKNOWN_TRAITS)],
    );
    type = set?.objectType;
  }
  switch (type) {
    case OBJECT.counter:
      return;
    case OBJECT.quota:
    case OBJECT.limit:
    case OBJECT.connlimit:
      return rule.testWithEffect(PER_PACKET);
    case OBJECT.helper:
    case OBJECT.expectation:
      return rule.act({ kind: 'helper' });
    case OBJECT.timeout:
      return rule.effect(0);
    case OBJECT.synproxy:
      return synproxy(rule);
    default:
      return type === undefined ? rule.mayDoAnything() : rule.effect(PER_PACKET);
  }
};

/** For nft_compat, through which iptables-nft uses the extensions of x_tables. */
function extensionOf(data: AttributeList, { family }: RuleBuilder): Extension | undefined {
  if (family !== 'ip' && family !== 'ip6') return undefined;
  return {
    name: data.text(1),
    revision: data.u32(2) ?? 0,
    info: data.nested(3).bytes,
    family: family === 'ip' ? 'IPv4' : 'IPv6',
  };
}

const match: Decoder = (data, { rule }) => {
  const extension = extensionOf(data, rule);
  if (extension) decodeMatch(extension, rule);
  else rule.testWithEffect(UNKNOWN_TRAITS);
};

const target: Decoder = (data, { rule }) => {
  const extension = extensionOf(data, rule);
  if (extension) decodeTarget(extension, rule);
  else rule.mayDoAnything();
};

const acts =
  (action: Action): Decoder =>
  (_, { rule }) =>
    rule.act(action);
const seesEachPacket: Decoder = (_, { rule }) => rule.effect(PER_PACKET);
const limits: Decoder = (_, { rule }) => rule.test([opaque(PER_PACKET)]);
const counts: Decoder = () => {};
const loads =
  (register: number, length: number, traits: number): Decoder =>
  (data, { registers }) =>
    registers.store(data.u32(register), opaqueOperand(length, traits));
const tracked =
  (decode: Decoder): Decoder =>
  (data, context) => {
    context.rule.needsConntrack();
    decode(data, context);
  };

const DECODERS = new Map<string, Decoder>(
  Object.entries({
    ...{ immediate, cmp, range, bitwise, byteorder, lookup, dynset, payload, meta, ct, nat },
    ...{ exthdr, hash, rt, objref, match, target },
    counter: counts,
    last: counts,
    fib: (data, { registers }) => registers.store(data.u32(1), loadFib(data.u32(2) ?? 0, data.u32(3) ?? 0)),
    numgen: loads(1, 4, PER_PACKET),
    osf: loads(1, 16, PER_CONNECTION),
    socket: loads(2, 4, READS_SOURCE | READS_DESTINATION | PER_CONNECTION),
    xfrm: loads(1, 4, PER_CONNECTION),
    tunnel: loads(2, 4, PER_CONNECTION),
    limit: limits,
    quota: limits,
    connlimit: tracked(limits),
    log: seesEachPacket,
    dup: seesEachPacket,
    flow_offload: tracked(seesEachPacket),
    masq: tracked(acts({ kind: 'snat' })),
    redir: tracked(acts({ kind: 'dnat' })),
    tproxy: acts({ kind: 'dnat' }),
    notrack: acts({ kind: 'notrack' }),
    queue: acts({ kind: 'queue' }),
    reject: acts({ kind: 'drop' }),
    // The packet leaves this path, as one that is queued may.
    fwd: acts({ kind: 'queue' }),
    synproxy: tracked((_, { rule }) => synproxy(rule)),
  } satisfies Record<string, Decoder>),
);

function commentOf({ buffer, start, end }: AttributeList): string | undefined {
  for (let at = start; at + 2 <= end; at += 2 + buffer[at + 1]!) {
    if (buffer[at] === COMMENT) return textAt(buffer, at + 2, buffer[at + 1]!);
  }
  return undefined;
}

const COUNTER_NAME = attribute(EXPRESSION.name, 'counter');

/**
 * A rule's code is the packed form in which it is stored. Counters are cleared, in the message too, so that
 * equal rules give equal codes.
 */
export function codeOfRule(message: AttributeList): string {
  const { buffer } = message;
  const [expressions, userData] = [message.nested(RULE.expressions), message.nested(RULE.userData)];
  for (const { start, end } of expressions.items()) {
    const isCounter =
      buffer[start + 6] === COUNTER_NAME[6] &&
      COUNTER_NAME.every((byte, index) => buffer[start + index] === byte);
    if (isCounter) buffer.fill(0, start + COUNTER_NAME.length, end);
  }
  // The kernel puts the user data right after the expressions.
  return pack(buffer.subarray(expressions.start - 4, Math.max(expressions.end, userData.end)));
}

export function decodeNftRule(code: string, scope: RuleScope): RuleBuilder {
  const attributes = new AttributeList(unpack(code));
  const rule = new RuleBuilder(scope.family);
  const context = { rule, registers: new Registers(), scope };
  rule.comment = commentOf(attributes.nested(RULE.userData));
  for (const expression of attributes.nested(RULE.expressions).items()) {
    const decode = DECODERS.get(expression.text(EXPRESSION.name));
    if (decode) decode(expression.nested(EXPRESSION.data), context);
    else {
      // An unknown expression may be a statement, a test, or a load into any register.
      rule.mayDoAnything();
      rule.test([opaque(UNKNOWN_TRAITS)]);
      context.registers = new Registers();
    }
  }
  return rule;
}
