// Keeps the programs' reading of the node's firewall current, and vouches for it with a lease.
//
// Without a lease, new flows go through conntrack and nothing takes a shortcut, which is exact whatever the rules
// have become. So a slow reading, a stalled agent or a dead one costs only speed.
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import type { Dataplane } from '../dataplane/dataplane.js';
import { leaseHolds, renewLease, writeReading } from '../dataplane/firewall-map.js';
import { ReadingFlag } from '../dataplane/layout.generated.js';
import { familiesOf, nodeFactsOf } from '../node/firewall/node-facts.js';
import { addOwnTable, removeOwnTable } from '../node/firewall/own-table.js';
import { RuleWatcher } from '../node/firewall/read/watcher.js';
import { readDemands, type NodeFacts } from '../node/firewall/reading.js';
import { planRegions } from '../node/firewall/regions.js';
import { OWN_TABLE, type Ruleset } from '../node/firewall/rules.js';
import type { NodeNetwork } from '../node/network.js';
import { FAMILIES, type Family } from '../support/address.js';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { pauseIfDue } from '../support/pacing.js';

const LEASE_MS = 500;
const RENEWAL_MS = 100;
/** How long the old reading still counts after a change. Most rulesets are read again by then. */
const GRACE_MS = 40;
/** Once a reading takes longer than the grace, the agent rests this many times as long before the next. */
const REST_FACTOR = 3;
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

export class FirewallFollower {
  #watcher!: RuleWatcher;
  #circumstances: Circumstances;
  #networkChanges: number;
  /** What the reading in force was made from. */
  #read: { ruleset: Ruleset; circumstances: Circumstances } | undefined;
  #reading = false;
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
    await follower.#readOnce();
    follower.#reading = false;
    follower.#tick();
    // One turn after the timer, when any news that waited during a stall has been read.
    setInterval(() => setImmediate(() => follower.#tick()), RENEWAL_MS).unref();
    process.once('exit', () => renewLease(options.dataplane, 0));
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

  #tick(): void {
    const { changes } = this.options.network;
    if (changes !== this.#networkChanges) {
      this.#networkChanges = changes;
      const observed = this.#observe();
      if (!isDeepStrictEqual(observed, this.#circumstances)) this.#circumstances = observed;
    }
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
    const readUntilCurrent = async (): Promise<void> => {
      while (!this.#isCurrent) {
        const start = performance.now();
        await this.#readOnce();
        this.#renewLease();
        const spent = performance.now() - start;
        if (spent > GRACE_MS && !this.#isCurrent) await sleep(spent * REST_FACTOR, undefined, { ref: false });
      }
      this.#reading = false;
    };
    readUntilCurrent().catch(this.options.onFailure);
  }

  async #readOnce(): Promise<void> {
    const { dataplane, usesConntrack } = this.options;
    const [ruleset, circumstances] = [this.#watcher.current, this.#circumstances];
    const { facts, families, hasForeignPrograms } = circumstances;
    const reading = await readDemands(ruleset, facts, pauseIfDue);
    const { regions } = planRegions(reading.demands);

    const needsTable =
      usesConntrack &&
      families.some(
        (family) =>
          !ruleset.translates.includes(family) &&
          (hasForeignPrograms || reading.needConntrack.includes(family)),
      );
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
      (translates.includes('IPv4') ? ReadingFlag.TRANSLATES_V4 : 0) |
      (translates.includes('IPv6') ? ReadingFlag.TRANSLATES_V6 : 0) |
      (reading.filters ? ReadingFlag.FILTERS : 0) |
      (hasForeignPrograms ? ReadingFlag.FOREIGN_PROGRAMS : 0);
    writeReading(dataplane, { flags: usesConntrack ? flags : flags & ReadingFlag.FILTERS, regions });
    this.#read = { ruleset, circumstances };
  }

  #warn(text: string): void {
    if (text !== this.#lastWarning) this.options.log.warn(text);
    this.#lastWarning = text;
  }
}
