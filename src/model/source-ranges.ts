// The annotation veer.io/source-ranges, which limits outside clients on every frontend but a cluster IP. It guards
// access, so each mistake in it shuts those clients out.

import { distance } from 'fastest-levenshtein';
import { ANNOTATION_PREFIX, type Annotations } from '../kube/records.js';
import { familyOf, formatCidr, parseCidr, type Cidr, type Family } from '../support/address.js';
import { quoted, type Report } from './problems.js';

const SOURCE_RANGES_KEY = `${ANNOTATION_PREFIX}source-ranges`;

/** The annotation is parsed again at each change of the Service's endpoints. */
export const MAX_OUTSIDE_RANGES = 4096;
/** A key with this many typos is surely meant to be the annotation. */
const MAX_TYPOS = 2;

/** The outside clients that may connect. Undefined admits all of a family, and an empty list none. */
export type OutsideRanges = Readonly<Record<Family, readonly Cidr[] | undefined>>;

const CLOSED: OutsideRanges = { IPv4: [], IPv6: [] };

function isMisspelt(key: string): boolean {
  return distance(key.toLowerCase(), SOURCE_RANGES_KEY) <= MAX_TYPOS;
}

/** The annotation's entries, up to one more than the limit. */
export function entriesOf(annotations: Annotations): string[] {
  const entries = annotations[SOURCE_RANGES_KEY]?.split(/[\s,]+/, MAX_OUTSIDE_RANGES + 2) ?? [];
  return entries.filter((entry) => entry !== '');
}

/** Undefined for a Service that does not limit outside clients. */
export function outsideRangesOf(annotations: Annotations, report: Report): OutsideRanges | undefined {
  const close = (mistake: string, fix: string) => {
    report('InvalidSourceRange', `${mistake}, so every outside client is dropped; ${fix}`);
    return CLOSED;
  };
  if (annotations[SOURCE_RANGES_KEY] === undefined) {
    for (const key in annotations)
      if (isMisspelt(key)) return close(`${quoted(key)} is misspelt`, `write ${SOURCE_RANGES_KEY}`);
    return undefined;
  }
  const entries = entriesOf(annotations);
  if (entries.length === 0) return close(`${SOURCE_RANGES_KEY} is empty`, 'list CIDRs, or remove it');
  if (entries.length > MAX_OUTSIDE_RANGES)
    return close(`${SOURCE_RANGES_KEY} has over ${MAX_OUTSIDE_RANGES} entries`, 'merge some');

  const ranges = new Map<string, Cidr>();
  for (const entry of entries) {
    const range = parseCidr(entry);
    if (!range) {
      const fix = 'give a list such as 192.0.2.0/24, 198.51.100.7/32, 2001:db8::/32';
      return close(`${SOURCE_RANGES_KEY}: ${quoted(entry)} is not a CIDR`, fix);
    }
    ranges.set(formatCidr(range), range);
  }
  const inFamily = (family: Family) => {
    const own = [...ranges.values()].filter(({ address }) => familyOf(address) === family);
    return own.some(({ prefixLength }) => prefixLength === 0) ? undefined : own;
  };
  return { IPv4: inFamily('IPv4'), IPv6: inFamily('IPv6') };
}
