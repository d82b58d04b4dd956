// Keeps the programs' reading of the node's firewall current, and vouches for it with a lease.
//
// Without a lease, new flows go through conntrack and nothing takes a shortcut, which is exact whatever the rules
// have become. So a slow reading, a stalled agent or a dead one costs only speed.
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import type { Dataplane } from '../dataplane/dataplane.js';
import {
  endLease,
  leaseHolds,
  readReading,
  renewLease,
  writeReading,
  type StoredReading,
} from '../dataplane/firewall-map.js';
import { Demand, ReadingFlag, ReadingSize } from '../dataplane/layout.generated.js';
import { familiesOf, nodeFactsOf, type NodeFacts } from '../node/firewall/node-facts.js';
import { addOwnTable, removeOwnTable } from '../node/firewall/own-table.js';
import { RuleWatcher } from '../node/firewall/read/watcher.js';
import type { Demanded } from '../node/firewall/inquiry.js';
import { readDemands } from '../node/firewall/reading.js';
import { isPossible, planRegions } from '../node/firewall/regions.js';
import { OWN_TABLE, type Ruleset } from '../node/firewall/rules.js';
import type { NodeNetwork } from '../node/network.js';
import { FAMILIES, type Family } from '../support/address.js';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { pauseIfDue } from '../support/pacing.js';

const LEASE_MS = 500;
const RENEWAL_MS = 100;
/** How long the old reading still counts after a change. */
const GRACE_MS = 40;
/** In the long run, reading takes at most this share of the agent's time. */
const SHARE_OF_TIME = 0.25;
/** But it may be ahead of that share by this much, for a burst of changes. */
const CREDIT_MS = 4000;
/** So many readings in a row may be given up because the rules have changed again. */
const MOST_RESTARTS = 8;
/** Of an earlier reading's regions, so that those of the rules that can be read have room too. */
const MOST_KEPT = 192;
/** A firewall that reloads is without its rules for a moment. */
const TABLE_LINGERS_MS = 5000;

/** What a reading depends on beside the rules. */
interface Circumstances {
  readonly facts: NodeFacts;
  readonly families: readonly Family[];
  readonly hasForeignPrograms: boolean;
}

export interface FirewallOptions {
  readonly dataplane: Dataplane;
  readonly network: NodeNetwork;
  readonly usesConntrack: boolean;
  readonly log: Logger;
  readonly onFailure: (error: unknown) => void;
}

class Outdated extends Error {}

export class FirewallFollower {
  #watcher!: RuleWatcher;
  #circumstances: Circumstances;
  #networkChanges: number;
  /** What the reading in force was made from. */
  #read: { ruleset: Ruleset; circumstances: Circumstances } | undefined;
  /** Its demands, of which the first are those of the NAT chains. */
  #demands: readonly Demanded[] = [];
  #natCount = 0;
  /** While some rules cannot be read: what was in force before, which may stem from those. */
  #kept: StoredReading | undefined;
  #reading = false;
  #paidUntil = 0;
  #tableUnneededSince: number | undefined;
  #lastWarning = '';

  private constructor(private readonly options: FirewallOptions) {
    this.#networkChanges = options.network.changes;
    this.#circumstances = this.#observe();
  }

  /** Resolves once the programs have a reading. */
  static async start(options: FirewallOptions): Promise<FirewallFollower> {
    const follower = new FirewallFollower(options);
    follower.#watcher = await RuleWatcher.start({
      log: options.log,
      onStale: () => follower.#shortenLease(),
      onChange: () => follower.#catchUp(),
    });
    follower.#reading = true;
    await follower.#readOnce(false);
    follower.#reading = false;
    follower.#tick();
    // One turn after the timer, when any news that waited during a stall has been read.
    setInterval(() => setImmediate(() => follower.#tick()), RENEWAL_MS).unref();
    process.once('exit', () => endLease(options.dataplane));
    return follower;
  }

  get ruleset(): Ruleset {
    return this.#watcher.current;
  }

  get #isCurrent(): boolean {
    return this.#read?.ruleset === this.#watcher.current && this.#read?.circumstances === this.#circumstances;
  }

  #observe(): Circumstances {
    const { network } = this.options;
    return {
      facts: nodeFactsOf(network.view),
      families: familiesOf(network.view),
      hasForeignPrograms: network.hasForeignPrograms(),
    };
  }

  #shortenLease(): void {
    const { dataplane } = this.options;
    if (leaseHolds(dataplane, GRACE_MS)) renewLease(dataplane, GRACE_MS);
  }

  #renewLease(): void {
    if (this.#isCurrent && this.#watcher.isCurrent && this.#watcher.current.failures.length === 0)
      renewLease(this.options.dataplane, LEASE_MS);
  }

  #followNetwork(): void {
    const { changes } = this.options.network;
    if (changes === this.#networkChanges) return;
    this.#networkChanges = changes;
    const observed = this.#observe();
    // A rule may be waiting for a new address. Pods come too often, and the reading allows for them.
    if (!isDeepStrictEqual(observed.facts.addresses, this.#circumstances.facts.addresses))
      this.#shortenLease();
    if (!isDeepStrictEqual(observed, this.#circumstances)) this.#circumstances = observed;
  }

  #tick(): void {
    this.#followNetwork();
    this.#renewLease();
    this.#catchUp();
    if (performance.now() - (this.#tableUnneededSince ?? Infinity) < TABLE_LINGERS_MS) return;
    this.#tableUnneededSince = undefined;
    removeOwnTable().catch((error: unknown) =>
      this.#warn(`cannot remove the table inet ${OWN_TABLE}: ${messageOf(error)}`),
    );
  }

  #catchUp(): void {
    if (this.#reading || this.#isCurrent) return;
    this.#reading = true;
    this.#readUntilCurrent().catch(this.options.onFailure);
  }

  async #readUntilCurrent(): Promise<void> {
    for (let restarts = 0; !this.#isCurrent;) {
      const rest = this.#paidUntil - performance.now() - CREDIT_MS;
      if (rest > 0) await sleep(rest, undefined, { ref: false });
      const start = performance.now();
      try {
        await this.#readOnce(restarts < MOST_RESTARTS);
        restarts = 0;
      } catch (error) {
        if (!(error instanceof Outdated)) throw error;
        restarts++;
      }
      this.#paidUntil = Math.max(this.#paidUntil, start) + (performance.now() - start) / SHARE_OF_TIME;
      this.#renewLease();
    }
    this.#reading = false;
  }

  /** While the rest is being read, flows go through conntrack, and their entries have to do the CNI's NAT. */
  #updateNat(nat: readonly Demanded[]): void {
    const { dataplane } = this.options;
    const essence = (demands: readonly Demanded[]) => demands.map(({ demand, box }) => [demand, box]);
    if (this.#read && !isDeepStrictEqual(essence(nat), essence(this.#demands.slice(0, this.#natCount)))) {
      this.#demands = [...nat, ...this.#demands.slice(this.#natCount)];
      this.#write(readReading(dataplane).flags);
    }
    this.#natCount = nat.length;
  }

  #write(flags: number): void {
    const kept = this.#kept?.regions.slice(0, MOST_KEPT) ?? [];
    const fresh = planRegions(this.#demands, ReadingSize.REGIONS - kept.length).regions.filter(
      (region) => !kept.some((each) => isDeepStrictEqual(each, region)),
    );
    writeReading(this.options.dataplane, { flags, regions: [...kept, ...fresh] });
  }

  async #readOnce(mayRestart: boolean): Promise<void> {
    const { dataplane, usesConntrack } = this.options;
    this.#followNetwork();
    const [ruleset, circumstances] = [this.#watcher.current, this.#circumstances];
    const { facts, families, hasForeignPrograms } = circumstances;
    const isPartial = ruleset.failures.length > 0;
    this.#kept = isPartial ? (this.#kept ?? readReading(dataplane)) : undefined;
    const reading = await readDemands(ruleset, facts, {
      pace: () => {
        if (mayRestart && this.#watcher.current !== ruleset) throw new Outdated();
        return pauseIfDue();
      },
      onNat: (demands) => this.#updateNat(demands),
    });
    this.#demands = reading.demands;

    // Where a firewall needs conntrack, the table also keeps NAT on while that firewall reloads.
    const isForFirewall = reading.demands.some(
      ({ demand, isNat, box }) => demand === Demand.CONNTRACK && !isNat && isPossible(box),
    );
    const lacksNat = (family: Family): boolean =>
      !ruleset.translates.includes(family) && (hasForeignPrograms || reading.filters.includes(family));
    const needsTable = usesConntrack && (isPartial || isForFirewall || families.some(lacksNat));
    let hasTable = ruleset.hasOwnTable;
    if (needsTable && !hasTable) {
      try {
        await addOwnTable();
        hasTable = true;
        this.options.log.info(
          `added the nftables table inet ${OWN_TABLE}, which only turns conntrack and NAT on`,
        );
      } catch (error) {
        this.#warn(`conntrack and NAT are off, and cannot be turned on: ${messageOf(error)}`);
      }
    }
    if (needsTable || !hasTable) this.#tableUnneededSince = undefined;
    else this.#tableUnneededSince ??= performance.now();

    const translates = hasTable ? FAMILIES : ruleset.translates;
    const flags =
      (this.#kept?.flags ?? 0) |
      (translates.includes('IPv4') ? ReadingFlag.TRANSLATES_V4 : 0) |
      (translates.includes('IPv6') ? ReadingFlag.TRANSLATES_V6 : 0) |
      (isPartial || reading.filters.length > 0 ? ReadingFlag.FILTERS : 0) |
      (hasForeignPrograms ? ReadingFlag.FOREIGN_PROGRAMS : 0);
    this.#write(usesConntrack ? flags : flags & ReadingFlag.FILTERS);
    this.#read = { ruleset, circumstances };
  }

  #warn(text: string): void {
    if (text !== this.#lastWarning) this.options.log.warn(text);
    this.#lastWarning = text;
  }
}
