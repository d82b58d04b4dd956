// The entries by which the programs find a port range. Each lists the ranges of one address and protocol, which
// may be those of several Services.

import { frontendKey, portList, PortListSize, type FrontendKey } from '../layout/layout.generated.js';
import { compareClaims } from '../model/claims.js';
import type { Claim } from '../model/plan.js';
import { readRow, rowOf, type Row } from './rows.js';

const { port: PORT_AT, lastPort: LAST_PORT_AT } = frontendKey.offsets;
const LIST_PORTS = { port: 0, lastPort: 65_535 };

export interface RangeClaim extends Claim {
  readonly row: Row;
}

export interface Conflict {
  readonly row: Row;
  readonly loser: Claim['service'];
  /** Undefined for a port range that does not fit its list. */
  readonly winner: Claim['service'] | undefined;
  /** The ports that a range loses, if another range overlaps it. */
  readonly overlap?: Pick<FrontendKey, 'port' | 'lastPort'>;
}

const isZeroAt = (row: Row, offset: number) => row.startsWith('\0\0', offset);

export function isPortRange(row: Row): boolean {
  return !isZeroAt(row, LAST_PORT_AT) && !isZeroAt(row, PORT_AT);
}

export function isPortList(row: Row): boolean {
  return !isZeroAt(row, LAST_PORT_AT) && isZeroAt(row, PORT_AT);
}

function listKeyOf(row: Row): string {
  return rowOf(frontendKey, { ...readRow(frontendKey, row), ...LIST_PORTS });
}

/** The keys of the lists that hold the ranges among these frontends. */
export function listKeysOf(frontends: readonly Row[]): Set<string> {
  return new Set(frontends.filter(isPortRange).map(listKeyOf));
}

export class PortLists {
  /** By the list's key: the ranges that won their frontends, the first to get a port first. */
  readonly #ranges = new Map<string, RangeClaim[]>();

  get size(): number {
    return this.#ranges.size;
  }

  has(key: string): boolean {
    return this.#ranges.has(key);
  }

  /** Replaces some ranges with others. Returns the lists that this can affect. */
  replace(removed: readonly Row[], added: readonly RangeClaim[]): { before: Row[]; after: Row[] } {
    const keys = listKeysOf([...removed, ...added.map(({ row }) => row)]);
    const before = this.rows(keys);
    const gone = new Set(removed);
    const lists = new Map(
      [...keys].map((key) => [key, this.#ranges.get(key)?.filter(({ row }) => !gone.has(row)) ?? []]),
    );
    for (const claim of added) lists.get(listKeyOf(claim.row))!.push(claim);
    for (const [key, claims] of lists) {
      // The rows of one Service differ first in their ports.
      claims.sort((a, b) => compareClaims(a, b) || (a.row < b.row ? -1 : 1));
      if (claims.length > 0) this.#ranges.set(key, claims);
      else this.#ranges.delete(key);
    }
    return { before, after: this.rows(keys) };
  }

  rows(keys: Iterable<string> = this.#ranges.keys()): Row[] {
    return [...keys].flatMap((key) => {
      const listed = this.#ranges.get(key)?.slice(0, PortListSize.RANGES);
      if (!listed) return [];
      const ranges = listed.map(({ row }) => readRow(frontendKey, row));
      return rowOf(portList, {
        key: readRow(frontendKey, key),
        first: ranges.map(({ port }) => port),
        last: ranges.map(({ lastPort }) => lastPort),
      });
    });
  }

  *conflicts(): Generator<Conflict> {
    for (const claims of this.#ranges.values()) {
      if (claims[0]!.service === claims.at(-1)!.service && claims.length <= PortListSize.RANGES) continue;
      const listed = claims.slice(0, PortListSize.RANGES).map(({ row }) => readRow(frontendKey, row));
      for (const [place, { row, service: loser }] of claims.entries()) {
        const own = listed[place];
        if (!own) {
          yield { row, loser, winner: undefined };
          continue;
        }
        for (const [earlier, other] of listed.slice(0, place).entries()) {
          const [port, lastPort] = [Math.max(own.port, other.port), Math.min(own.lastPort, other.lastPort)];
          const winner = claims[earlier]!.service;
          if (port <= lastPort && winner !== loser) yield { row, loser, winner, overlap: { port, lastPort } };
        }
      }
    }
  }
}
