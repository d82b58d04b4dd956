// Reads which ipsets hold addresses, and their members. The numbers are those of
// linux/netfilter/ipset/ip_set.h.
import { attribute } from '../../netlink/message.js';
import { subtract, union, type Range, type Ranges } from '../ranges.js';
import { AttributeList, bigEndian, headerFor } from './attributes.js';
import { Dumper } from './dumper.js';
import { addressBase } from './matches.js';

const LIST = 0x0607;
const GET_BY_INDEX = 0x060f;
const SET = { protocol: 1, name: 2, type: 3, flags: 6, header: 7, members: 8, index: 11 };
const DATA = { address: 1, prefixLength: 3, timeout: 6, flags: 8, bitmask: 12, netmask: 20, count: 24 };
const NO_MATCH = 4;
const HEADERS_ONLY = 4;
const REQUEST = [headerFor(0), attribute(SET.protocol, Buffer.of(7))];
const NETWORK_ORDER = 0x4000;

const TYPES = new Set(['hash:ip', 'hash:net', 'bitmap:ip']);
const MAX_MEMBERS = 4096;

interface Member {
  readonly range: Range;
  readonly hostBits: number;
  readonly isException: boolean;
}

function memberOf(data: AttributeList, netmask: number | undefined): Member {
  const { bytes } = data.nested(DATA.address).items()[0]!;
  const hostBits = 8 * bytes.length - (data.u8(DATA.prefixLength) ?? netmask ?? 8 * bytes.length);
  const first = addressBase(bytes.length === 4 ? 'IPv4' : 'IPv6') + bigEndian(bytes);
  const isException = Boolean((data.u32(DATA.flags) ?? 0) & NO_MATCH);
  return { range: [first, first + (1n << BigInt(hostBits)) - 1n], hostBits, isException };
}

/** Applies `nomatch` exceptions: the longest prefix that contains an address decides. */
function rangesOf(members: readonly Member[]): Ranges {
  if (!members.some((member) => member.isException)) return union(members.map((member) => member.range));
  let ranges: Ranges = [];
  for (const hostBits of [...new Set(members.map((member) => member.hostBits))].sort((a, b) => b - a)) {
    const those = (isException: boolean): Range[] =>
      members
        .filter((each) => each.hostBits === hostBits && each.isException === isException)
        .map((each) => each.range);
    ranges = subtract(union([...ranges, ...those(false)]), union(those(true)));
  }
  return ranges;
}

async function readMembers(dumper: Dumper, index: number): Promise<Ranges | undefined> {
  const named = await dumper.get(
    GET_BY_INDEX,
    ...REQUEST,
    attribute(SET.index | NETWORK_ORDER, Buffer.of(index >> 8, index & 0xff)),
  );
  const members: Member[] = [];
  let netmask: number | undefined;
  let isKnown = false;
  await dumper.dump(
    LIST,
    [...REQUEST, attribute(SET.name, AttributeList.of(named).text(SET.name))],
    (message) => {
      const set = AttributeList.of(message);
      if (set.has(SET.type)) {
        const header = set.nested(SET.header);
        netmask = header.u8(DATA.netmask);
        // Members with a timeout are added by packets, and may come and go between two polls.
        isKnown = TYPES.has(set.text(SET.type)) && !header.has(DATA.timeout) && !header.has(DATA.bitmask);
        isKnown &&= (header.u32(DATA.count) ?? 0) <= MAX_MEMBERS;
      }
      if (isKnown)
        members.push(
          ...set
            .nested(SET.members)
            .items()
            .map((data) => memberOf(data, netmask)),
        );
      return (isKnown &&= members.length <= MAX_MEMBERS);
    },
  );
  return isKnown ? rangesOf(members) : undefined;
}

/** The indexes of the sets that hold nothing but addresses. If they cannot be listed, some or all are missing. */
export async function readAddressSets(): Promise<Set<number>> {
  const indexes = new Set<number>();
  const dumper = new Dumper();
  const request = [...REQUEST, attribute(SET.flags | NETWORK_ORDER, Buffer.of(0, 0, 0, HEADERS_ONLY))];
  await dumper
    .dump(LIST, request, (message) => {
      const set = AttributeList.of(message);
      if (set.has(SET.index) && TYPES.has(set.text(SET.type)))
        indexes.add(set.nested(SET.index).bytes.readUInt16BE());
    })
    .catch(() => undefined);
  dumper.close();
  return indexes;
}

/** A set that is too large, of another type or unreadable is left out, which makes a test of it opaque. */
export async function readIpsets(indexes: Iterable<number>): Promise<Map<number, Ranges>> {
  const sets = new Map<number, Ranges>();
  const dumper = new Dumper();
  for (const index of indexes) {
    const members = await readMembers(dumper, index).catch(() => undefined);
    if (members) sets.set(index, members);
  }
  dumper.close();
  return sets;
}
