// Keeps the programs' reading of the node's firewall current, and vouches for it with a lease.
//
// Without a lease, new flows go through conntrack and nothing takes a shortcut. So a new filter rule holds even
// with a slow reading, a stalled agent or a dead one. docs/firewall.md lists the rules that wait for the agent.
import { isDeepStrictEqual } from 'node:util';
import type { Dataplane } from '../dataplane/dataplane.js';
import {
  endLease,
  leaseHolds,
  readAnalysis,
  renewLease,
  writeAnalysis,
  type StoredAnalysis,
} from '../dataplane/firewall-map.js';
import { Requirement, AnalysisFlag, AnalysisSize } from '../layout/layout.generated.js';
import { familiesOf, nodeContextOf, type NodeContext } from '../node/firewall/node-context.js';
import { addOwnTable, removeOwnTable } from '../node/firewall/own-table.js';
import { RuleWatcher } from '../node/firewall/read/watcher.js';
import type { RequiredFlows } from '../node/firewall/analysis.js';
import { analyseNat, type Analysis } from '../node/firewall/analyse.js';
import { isPossible, buildRegions } from '../node/firewall/regions.js';
import { OWN_TABLE, type Ruleset } from '../node/firewall/rules.js';
import type { NodeNetwork } from '../node/network.js';
import { FAMILIES, type Family } from '../support/address.js';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { pauseIfDue, type Pace } from '../support/pacing.js';
import { AnalysisQueue, type QueuedAnalysis } from './analysis-queue.js';

const LEASE_MS = 500;
const RENEWAL_MS = 100;
/** How long the old reading still counts after a change. */
const GRACE_MS = 40;
/** Of an earlier reading's regions, so that those of the rules that can be read have room too. */
const MOST_KEPT = 192;
/** A firewall that reloads is without its rules for a moment. */
const TABLE_LINGERS_MS = 5000;

/** What a reading depends on beside the rules. */
interface Circumstances {
  readonly facts: NodeContext;
  readonly families: readonly Family[];
  readonly hasForeignPrograms: boolean;
}

/** What one reading is made from. */
interface Subject {
  readonly ruleset: Ruleset;
  readonly circumstances: Circumstances;
}

export interface FirewallOptions {
  readonly dataplane: Dataplane;
  readonly network: NodeNetwork;
  readonly usesConntrack: boolean;
  readonly log: Logger;
  /** Called as soon as the rules are known to have changed. */
  readonly onChange: () => void;
  readonly onFailure: (error: unknown) => void;
}

const isPartial = ({ ruleset }: Subject): boolean => ruleset.failures.length > 0;

export class FirewallFollower {
  #watcher!: RuleWatcher;
  #circumstances: Circumstances;
  #networkChanges: number;
  /** What the newest reading is made from. It may still be under way. */
  #asked: Subject | undefined;
  /** What the last finished reading was made from. */
  #read: Subject | undefined;
  /**
   * Until a reading is whole, flows go through conntrack, and their entries have to do the CNI's NAT. So the NAT
   * chains are read in a queue of their own, where no slow reading of the other rules holds them up.
   */
  readonly #natQueue: AnalysisQueue;
  readonly #restQueue: AnalysisQueue;
  #natRequirements: readonly RequiredFlows[] = [];
  #isNatPartial = false;
  #otherRequirements: readonly RequiredFlows[] = [];
  /** While some rules cannot be read: what was in force before, which may stem from those. */
  #kept: StoredAnalysis | undefined;
  #tableUnneededSince: number | undefined;
  #lastWarning = '';

  private constructor(private readonly options: FirewallOptions) {
    this.#networkChanges = options.network.changes;
    this.#circumstances = this.#observe();
    this.#natQueue = new AnalysisQueue(options.onFailure);
    this.#restQueue = new AnalysisQueue(options.onFailure, this.#natQueue);
  }

  /** Resolves once the programs have a reading. */
  static async start(options: FirewallOptions): Promise<FirewallFollower> {
    const follower = new FirewallFollower(options);
    follower.#watcher = await RuleWatcher.start({
      log: options.log,
      onStale() {
        follower.#shortenLease();
        options.onChange();
      },
      onChange: () => follower.#catchUp(),
    });
    const rest = await follower.#analyseNat(follower.#newSubject(), pauseIfDue);
    await rest.run(pauseIfDue);
    follower.#tick();
    // One turn after the timer, when any news that waited during a stall has been read.
    setInterval(() => setImmediate(() => follower.#tick()), RENEWAL_MS).unref();
    process.once('exit', () => endLease(options.dataplane));
    return follower;
  }

  get ruleset(): Ruleset {
    return this.#watcher.current;
  }

  /**
   * Whether the reading in force is whole, and is that of the rules and the network as they are now. It is cheap
   * enough to be asked many times a second, and starts the reading of a change that it finds.
   */
  vouches(): boolean {
    this.#followNetwork();
    const isVerified = this.#watcher.verify();
    this.#catchUp();
    return isVerified && this.#isCurrent(this.#read);
  }

  #isCurrent(subject: Subject | undefined): boolean {
    return subject?.ruleset === this.#watcher.current && subject.circumstances === this.#circumstances;
  }

  #newSubject(): Subject {
    this.#followNetwork();
    return (this.#asked = { ruleset: this.#watcher.current, circumstances: this.#circumstances });
  }

  #observe(): Circumstances {
    const { network } = this.options;
    return {
      facts: nodeContextOf(network.view),
      families: familiesOf(network.view),
      hasForeignPrograms: network.hasForeignPrograms(),
    };
  }

  #shortenLease(): void {
    const { dataplane } = this.options;
    if (leaseHolds(dataplane, GRACE_MS)) renewLease(dataplane, GRACE_MS);
  }

  #renewLease(): void {
    if (this.#isCurrent(this.#read) && this.#watcher.isCurrent && this.#watcher.current.failures.length === 0)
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
    if (!this.#read || this.#isCurrent(this.#asked)) return;
    const subject = this.#newSubject();
    this.#natQueue.submit({
      ruleset: subject.ruleset,
      run: async (pace) => this.#restQueue.submit(await this.#analyseNat(subject, pace)),
    });
  }

  /** Puts the demands of the NAT chains in force, and resolves to the rest of the reading. */
  async #analyseNat(subject: Subject, pace: Pace): Promise<QueuedAnalysis> {
    const { dataplane } = this.options;
    const nat = await analyseNat(subject.ruleset, subject.circumstances.facts, pace);
    this.#isNatPartial = isPartial(subject);
    if (this.#isNatPartial) this.#kept ??= readAnalysis(dataplane);
    const essence = (requirements: readonly RequiredFlows[]) =>
      requirements.map(({ requirement, box }) => [requirement, box]);
    const hasChanged = !isDeepStrictEqual(essence(nat.requirements), essence(this.#natRequirements));
    this.#natRequirements = nat.requirements;
    if (this.#read && hasChanged) this.#write(readAnalysis(dataplane).flags);
    return {
      ruleset: subject.ruleset,
      run: async (laterPace) => {
        const analysis = await nat.analyseRest(laterPace);
        this.#otherRequirements = analysis.requirements.slice(nat.requirements.length);
        await this.#putInForce(subject, analysis);
      },
    };
  }

  #write(flags: number): void {
    // No verdict is cached while some rules cannot be read.
    const kept = (this.#kept?.regions ?? [])
      .filter(({ requirement }) => requirement !== Requirement.EVERY_CONNECTION)
      .slice(0, MOST_KEPT);
    const requirements = [...this.#natRequirements, ...this.#otherRequirements];
    const fresh = buildRegions(requirements, AnalysisSize.REGIONS - kept.length).regions.filter(
      (region) => !kept.some((each) => isDeepStrictEqual(each, region)),
    );
    writeAnalysis(this.options.dataplane, { flags, regions: [...kept, ...fresh] });
  }

  async #putInForce(subject: Subject, analysis: Analysis): Promise<void> {
    const { usesConntrack } = this.options;
    const { ruleset, circumstances } = subject;
    const { families, hasForeignPrograms } = circumstances;

    // Where a firewall needs conntrack, the table also keeps NAT on while that firewall reloads.
    const isForFirewall = analysis.requirements.some(
      ({ requirement, isNat, box }) => requirement === Requirement.CONNTRACK && !isNat && isPossible(box),
    );
    const lacksNat = (family: Family): boolean =>
      !ruleset.translates.includes(family) && (hasForeignPrograms || analysis.filters.includes(family));
    const needsTable = usesConntrack && (isPartial(subject) || isForFirewall || families.some(lacksNat));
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
      (translates.includes('IPv4') ? AnalysisFlag.TRANSLATES_V4 : 0) |
      (translates.includes('IPv6') ? AnalysisFlag.TRANSLATES_V6 : 0) |
      (isPartial(subject) || analysis.filters.length > 0 ? AnalysisFlag.FILTERS : 0) |
      (analysis.labels ? AnalysisFlag.LABELS : 0) |
      (hasForeignPrograms ? AnalysisFlag.FOREIGN_PROGRAMS : 0);
    // If a newer reading is partial already, this is the last whole one.
    if (!isPartial(subject))
      this.#kept = this.#isNatPartial
        ? { flags, regions: buildRegions(analysis.requirements).regions }
        : undefined;
    const allFlags = flags | (this.#kept?.flags ?? 0);
    this.#write(usesConntrack ? allFlags : allFlags & AnalysisFlag.FILTERS);
    this.#read = subject;
    this.#renewLease();
  }

  #warn(text: string): void {
    if (text !== this.#lastWarning) this.options.log.warn(text);
    this.#lastWarning = text;
  }
}
