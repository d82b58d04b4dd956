// Keeps the firewall analysis in the maps current, and renews the lease under which the programs trust it.
//
// Without a lease, new flows go through conntrack and nothing takes a shortcut. So a new filter rule takes effect
// even if the analysis is slow, or the agent is stalled or dead. docs/firewall.md lists the rules that wait for
// the agent.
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
import type { RequiredFlows } from '../node/firewall/analyser.js';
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
/** How long the old analysis stays valid after a change. */
const GRACE_MS = 40;
/** The most regions kept from an earlier analysis, so that the regions of the readable rules fit too. */
const MAX_KEPT_REGIONS = 192;
/** How long veer's own table stays once it is not needed. A firewall that reloads has no rules for a moment. */
const TABLE_LINGERS_MS = 5000;

/** What an analysis depends on besides the rules. */
interface Environment {
  readonly context: NodeContext;
  readonly families: readonly Family[];
  readonly hasForeignPrograms: boolean;
}

interface AnalysisInput {
  readonly ruleset: Ruleset;
  readonly environment: Environment;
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

const isPartial = ({ ruleset }: AnalysisInput): boolean => ruleset.failures.length > 0;

export class FirewallFollower {
  #watcher!: RuleWatcher;
  #environment: Environment;
  #networkChanges: number;
  /** The input of the newest analysis, which may still be running. */
  #requested: AnalysisInput | undefined;
  /** The input of the last finished analysis. */
  #analysed: AnalysisInput | undefined;
  /**
   * Until an analysis is complete, flows go through conntrack, and the entries that veer creates there must do
   * the CNI's NAT. So the NAT chains have their own queue, where a slow analysis of the other rules cannot delay
   * them.
   */
  readonly #natQueue: AnalysisQueue;
  readonly #otherQueue: AnalysisQueue;
  #natRequirements: readonly RequiredFlows[] = [];
  #isNatPartial = false;
  #otherRequirements: readonly RequiredFlows[] = [];
  /** While some rules cannot be read, the earlier analysis is kept, because its regions may come from those rules. */
  #kept: StoredAnalysis | undefined;
  #tableUnneededSince: number | undefined;
  #lastWarning = '';

  private constructor(private readonly options: FirewallOptions) {
    this.#networkChanges = options.network.changes;
    this.#environment = this.#observe();
    this.#natQueue = new AnalysisQueue(options.onFailure);
    this.#otherQueue = new AnalysisQueue(options.onFailure, this.#natQueue);
  }

  /** Resolves once the first analysis is in the maps. */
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
    const remainder = await follower.#analyseNat(follower.#newInput(), pauseIfDue);
    await remainder.run(pauseIfDue);
    follower.#tick();
    // Run one turn after the timer, so that netlink messages that queued up during a stall are read first.
    setInterval(() => setImmediate(() => follower.#tick()), RENEWAL_MS).unref();
    process.once('exit', () => endLease(options.dataplane));
    return follower;
  }

  get ruleset(): Ruleset {
    return this.#watcher.current;
  }

  /**
   * Whether the analysis in force is complete, and matches the rules and the network as they are now. This is
   * cheap enough to call many times a second. If it finds a change, it starts a new analysis.
   */
  isAnalysisCurrent(): boolean {
    this.#followNetwork();
    const isVerified = this.#watcher.verify();
    this.#catchUp();
    return isVerified && this.#isCurrent(this.#analysed);
  }

  #isCurrent(input: AnalysisInput | undefined): boolean {
    return input?.ruleset === this.#watcher.current && input.environment === this.#environment;
  }

  #newInput(): AnalysisInput {
    this.#followNetwork();
    return (this.#requested = { ruleset: this.#watcher.current, environment: this.#environment });
  }

  #observe(): Environment {
    const { network } = this.options;
    return {
      context: nodeContextOf(network.view),
      families: familiesOf(network.view),
      hasForeignPrograms: network.hasForeignPrograms(),
    };
  }

  #shortenLease(): void {
    const { dataplane } = this.options;
    if (leaseHolds(dataplane, GRACE_MS)) renewLease(dataplane, GRACE_MS);
  }

  #renewLease(): void {
    if (
      this.#isCurrent(this.#analysed) &&
      this.#watcher.isCurrent &&
      this.#watcher.current.failures.length === 0
    )
      renewLease(this.options.dataplane, LEASE_MS);
  }

  #followNetwork(): void {
    const { changes } = this.options.network;
    if (changes === this.#networkChanges) return;
    this.#networkChanges = changes;
    const observed = this.#observe();
    // An existing rule may match a new address, so shorten the lease. New pods do not shorten it: they come too
    // often, and the analysis allows for them.
    if (!isDeepStrictEqual(observed.context.addresses, this.#environment.context.addresses))
      this.#shortenLease();
    if (!isDeepStrictEqual(observed, this.#environment)) this.#environment = observed;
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
    if (!this.#analysed || this.#isCurrent(this.#requested)) return;
    const input = this.#newInput();
    this.#natQueue.submit({
      ruleset: input.ruleset,
      run: async (pace) => this.#otherQueue.submit(await this.#analyseNat(input, pace)),
    });
  }

  /** Puts the requirements of the NAT chains in force, and resolves to the remainder of the analysis. */
  async #analyseNat(input: AnalysisInput, pace: Pace): Promise<QueuedAnalysis> {
    const { dataplane } = this.options;
    const nat = await analyseNat(input.ruleset, input.environment.context, pace);
    this.#isNatPartial = isPartial(input);
    if (this.#isNatPartial) this.#kept ??= readAnalysis(dataplane);
    const comparable = (requirements: readonly RequiredFlows[]) =>
      requirements.map(({ requirement, box }) => [requirement, box]);
    const hasChanged = !isDeepStrictEqual(comparable(nat.requirements), comparable(this.#natRequirements));
    this.#natRequirements = nat.requirements;
    if (this.#analysed && hasChanged) this.#write(readAnalysis(dataplane).flags);
    return {
      ruleset: input.ruleset,
      run: async (laterPace) => {
        const analysis = await nat.analyseRest(laterPace);
        this.#otherRequirements = analysis.requirements.slice(nat.requirements.length);
        await this.#putInForce(input, analysis);
      },
    };
  }

  #write(flags: number): void {
    // No verdict is cached while some rules cannot be read.
    const kept = (this.#kept?.regions ?? [])
      .filter(({ requirement }) => requirement !== Requirement.EVERY_CONNECTION)
      .slice(0, MAX_KEPT_REGIONS);
    const requirements = [...this.#natRequirements, ...this.#otherRequirements];
    const fresh = buildRegions(requirements, AnalysisSize.REGIONS - kept.length).regions.filter(
      (region) => !kept.some((each) => isDeepStrictEqual(each, region)),
    );
    writeAnalysis(this.options.dataplane, { flags, regions: [...kept, ...fresh] });
  }

  async #putInForce(input: AnalysisInput, analysis: Analysis): Promise<void> {
    const { usesConntrack } = this.options;
    const { ruleset, environment } = input;
    const { families, hasForeignPrograms } = environment;

    // Where a firewall needs conntrack, the table also keeps NAT on while that firewall reloads.
    const isForFirewall = analysis.requirements.some(
      ({ requirement, isNat, box }) => requirement === Requirement.CONNTRACK && !isNat && isPossible(box),
    );
    const lacksNat = (family: Family): boolean =>
      !ruleset.translates.includes(family) && (hasForeignPrograms || analysis.filters.includes(family));
    const needsTable = usesConntrack && (isPartial(input) || isForFirewall || families.some(lacksNat));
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
      (isPartial(input) || analysis.filters.length > 0 ? AnalysisFlag.FILTERS : 0) |
      (analysis.labels ? AnalysisFlag.LABELS : 0) |
      (hasForeignPrograms ? AnalysisFlag.FOREIGN_PROGRAMS : 0);
    // If a newer analysis has already found unreadable rules, this is the last complete analysis, so keep it.
    if (!isPartial(input))
      this.#kept = this.#isNatPartial
        ? { flags, regions: buildRegions(analysis.requirements).regions }
        : undefined;
    const allFlags = flags | (this.#kept?.flags ?? 0);
    this.#write(usesConntrack ? allFlags : allFlags & AnalysisFlag.FILTERS);
    this.#analysed = input;
    this.#renewLease();
  }

  #warn(text: string): void {
    if (text !== this.#lastWarning) this.options.log.warn(text);
    this.#lastWarning = text;
  }
}
