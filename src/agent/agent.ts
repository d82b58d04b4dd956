// Wires the API server, the maps and the hooks together.

import { setTimeout as sleep } from 'node:timers/promises';
import { byTable } from '../compile/rows.js';
import { compileConfig } from '../compile/node-config.js';
import type { Settings } from '../config/settings.js';
import { raiseEpoch, readConfig, updateConfig, wasProgrammed } from '../dataplane/config-map.js';
import { cutFlows } from '../dataplane/flow-cut.js';
import { configureFlows } from '../dataplane/flow-tables.js';
import { collectOldAffinities, collectOldFlows, install } from '../dataplane/install.js';
import { putInService } from '../dataplane/layout-1.js';
import { Hooks } from '../layout/layout.generated.js';
import type { Loaded } from '../dataplane/load.js';
import { ServiceTables } from '../dataplane/service-tables.js';
import { Metrics } from '../metrics/metrics.js';
import { ProxyHealth } from '../health/proxy-health.js';
import { startServers } from '../health/servers.js';
import { ApiClient } from '../kube/client.js';
import { EventRecorder } from '../kube/events.js';
import type { Identity } from '../kube/identity.js';
import { addon } from '../native/addon.js';
import { staleRulesIn } from '../node/firewall/kube-proxy.js';
import { NodeNetwork } from '../node/network.js';
import { tuneNode } from '../node/sysctls.js';
import type { Logger } from '../support/log.js';
import { packageVersion } from '../support/version.js';
import { Admission } from './admission.js';
import { BalancedServices } from './balanced.js';
import type { Budget } from './budget.js';
import { dropSysAdmin } from '../control/capabilities.js';
import { Cluster } from './cluster.js';
import { requireProof, serveControl, type Handlers } from '../control/socket.js';
import { awaitDrained, type DrainState } from '../control/drain.js';
import { DrainDeadlines } from './drain-deadlines.js';
import { FirewallFollower } from './firewall.js';
import { answerHandovers } from './handovers.js';
import { addAgentMetrics } from '../metrics/agent.js';
import { Problems } from './problems.js';
import { controlHandlers } from './control-handlers.js';
import { Reconciler } from './reconciler.js';
import { Reporter } from './reporter.js';
import { grantShortcuts } from './shortcuts/busy-flows.js';
import { leaseVerdicts } from './shortcuts/verdict-lease.js';
import { MAX_PROBLEMS, type Status } from '../control/status.js';
import { Sweeper } from './sweeper.js';

const ADMISSION_RETRY_MS = 2000;
/** Flows that find no room in a smaller table can keep the old one for long, and Services must not wait for that. */
const OLD_FLOWS_PATIENCE_MS = 30_000;

/** A promise with its two ends. */
function deferred(): { promise: Promise<void>; resolve: () => void; reject: (error: unknown) => void } {
  let ends!: { resolve: () => void; reject: (error: unknown) => void };
  const promise = new Promise<void>((resolve, reject) => (ends = { resolve, reject }));
  return { promise, ...ends };
}

export class Agent {
  readonly problems: Problems;
  readonly reconciler: Reconciler;
  readonly balanced = new BalancedServices();
  drainState: DrainState = 'off';
  // Set as the start goes on. Commands and metrics are served only once all are there.
  network!: NodeNetwork;
  cluster!: Cluster;
  tables!: ServiceTables;

  readonly #health = new ProxyHealth();
  readonly #metrics: Metrics;
  readonly #reporter: Reporter;
  readonly #drainDeadlines: DrainDeadlines;
  readonly #admission: Admission;
  readonly #synced = deferred();
  readonly #programmed = deferred();
  readonly #flowsCollected = deferred();
  readonly #failure = deferred();
  #events: EventRecorder | undefined;
  #installed = false;
  #hooked = false;
  #conflictVersion = 0;

  constructor(
    readonly settings: Settings,
    private readonly log: Logger,
    readonly loaded: Loaded,
    private readonly budget: Budget,
    inherited: Set<string>,
  ) {
    this.#metrics = new Metrics(log);
    this.problems = new Problems(
      log,
      (...event) => this.#events?.warn(...event),
      (fullName) => this.reconciler.inputsOf(fullName)?.service?.uid,
    );
    this.#reporter = new Reporter(this.#health, this.#metrics, this.problems);
    this.#drainDeadlines = new DrainDeadlines(
      (isOverdue) => this.#flowsCollected.promise.then(() => cutFlows(this.loaded.dataplane, isOverdue)),
      log,
    );
    this.#admission = new Admission({
      budget,
      inherited,
      reconciler: () => this.reconciler,
      forget: (record) =>
        ('endpoints' in record ? this.cluster.slices : this.cluster.services).forget(record),
      relist: () => Promise.all([this.cluster.services.relist(), this.cluster.slices.relist()]),
      report: (fullName, isRefused) => this.problems.set('write', fullName, isRefused ? memoryFull : []),
    });
    // One list for all of them, because there may be very many.
    const memoryFull = [
      { reason: 'MemoryFull', message: `the Service keeps its last state: ${this.#admission.advice}` },
    ];
    this.reconciler = new Reconciler(
      {
        applied: (fullName, service, plan) => {
          this.#reporter.applied(fullName, service, plan);
          // Its records may have been dropped during the write.
          if (this.#admission.lacksRecords(fullName)) this.problems.set('write', fullName, memoryFull);
          this.#drainDeadlines.follow(fullName, plan);
          this.balanced.follow(fullName, plan);
          this.network.noteBackends(plan);
        },
        refused: (...outcome) => this.#reporter.refused(...outcome),
        batchDone: ({ scope, seconds, moreQueued }) => {
          this.#finishBatch();
          this.#reporter.batchDone(scope, seconds, moreQueued);
          this.#programmed.resolve();
        },
        failed: this.#failure.reject,
      },
      this.#admission,
    );
  }

  /** Only ever rejects. */
  async run(): Promise<void> {
    await Promise.all([this.#start(), this.#failure.promise]);
  }

  status(): Status {
    const { settings, cluster, network, loaded, tables } = this;
    return {
      version: packageVersion(),
      wantedNodeName: settings.nodeName,
      nodeName: cluster.node?.name,
      unready: this.#health.reasons(),
      settings: { ...settings, configz: undefined },
      limits: loaded.limits,
      memory: this.budget.status(),
      usesConntrack: loaded.usesConntrack,
      stalenessSeconds: cluster.stalenessSeconds(),
      backlogSeconds: this.reconciler.queued.waitedMs / 1000,
      devices: network.status(),
      socketHooks: network.socketHooks(),
      tables: byTable((table) => ({ used: tables.used[table], size: tables.sizes[table] })),
      healthCheckPorts: this.#reporter.healthCheckPorts(),
      drain: this.drainState,
      problems: this.problems.first(MAX_PROBLEMS),
    };
  }

  async #start(): Promise<void> {
    const { settings, log } = this;
    this.#reportHooks();
    // Before the agent listens, reads from the API server or starts a credential plugin.
    await dropSysAdmin(log);
    await this.#follow();
    const { dataplane, limits, storedVersion } = this.loaded;
    await install(this.loaded);
    this.#installed = true;
    tuneNode(settings, log);
    if (settings.drain) this.#drain(settings.drainTimeoutMs);
    this.#writeConfig();
    configureFlows(dataplane.map('flow_config'), readConfig(dataplane.map('config')));
    this.tables = new ServiceTables((table) => dataplane.map(table), this.loaded.resizable);
    addAgentMetrics(this.#metrics, this);
    serveControl(settings.pinDir, this.#commands(), log);
    log.info(
      { version: packageVersion(), ...limits, adopted: storedVersion !== undefined },
      'loaded the programs',
    );

    answerHandovers(dataplane, log);
    const { network, loaded } = this;
    const { usesConntrack } = loaded;
    const sweeper = new Sweeper(dataplane);
    const firewall = await FirewallFollower.start({
      dataplane,
      network,
      usesConntrack,
      log,
      onChange: () => sweeper.hurry(),
      onFailure: this.#failure.reject,
    });
    // Maps that were once complete serve new pods better than no hook does. Empty ones would drop their traffic.
    if (wasProgrammed(dataplane.map('config'))) await this.#attach(firewall, sweeper);
    await this.#synced.promise;
    // The budget has room for a second flow table or for reading the maps back, but not for both at once.
    if (this.#hooked && this.budget.limit)
      await Promise.race([this.#flowsCollected.promise, sleep(OLD_FLOWS_PATIENCE_MS)]);
    this.reconciler.start(this.tables);
    await this.#programmed.promise;
    if (!this.#hooked) await this.#attach(firewall, sweeper);
    log.info({ node: this.cluster.node?.name, ...this.tables.used }, 'serving');
    setInterval(() => void this.#admission.retryIfDue(), ADMISSION_RETRY_MS).unref();

    for (const { problem, fix } of await staleRulesIn(firewall.ruleset, network.view))
      log.warn(`${problem}; ${fix}`);
    addon().trimHeap();
  }

  async #follow(): Promise<void> {
    const { settings, log, reconciler } = this;
    const reporter = this.#reporter;
    const [client, network] = await Promise.all([
      ApiClient.connect({
        kubeconfig: settings.kubeconfig,
        servers: settings.apiServers,
        log,
        userAgent: `veer/${packageVersion()}`,
        onRequest: (sample) => this.#metrics.apiRequest(sample),
        onAddresses: () => this.#updateContext(),
      }),
      NodeNetwork.start({
        settings,
        log,
        onAddresses: () => this.#addressesChanged(),
        onHooks: () => this.#reportHooks(),
        onConflict: (message) => this.#warnAboutNode('HookConflict', message),
      }),
      startServers({ settings, health: this.#health, metrics: this.#metrics, log }),
    ]);
    this.network = network;
    this.#events = new EventRecorder(client, settings.nodeName);
    this.cluster = new Cluster({
      settings,
      client,
      events: this.#events,
      machineAddresses: () => network.machineAddresses(),
      services: this.#admission.guard('service', {
        upsert(service) {
          reporter.serviceChanged();
          reconciler.upsertService(service);
        },
        remove(service) {
          reporter.serviceChanged();
          reconciler.removeService(service);
        },
      }),
      slices: this.#admission.guard('slice', {
        upsert(slice, previous) {
          reporter.sliceChanged(slice, previous);
          reconciler.upsertSlice(slice, previous);
        },
        remove(slice) {
          reporter.sliceChanged();
          reconciler.removeSlice(slice);
        },
      }),
      onIdentity: (identity) => this.#setIdentity(identity),
      onContext: () => this.#updateContext(),
    });
    this.#addressesChanged();
  }

  async #attach(firewall: FirewallFollower, sweeper: Sweeper): Promise<void> {
    const { dataplane } = this.loaded;
    await this.network.attach({
      map: (name) => dataplane.map(name),
      program: (name) => dataplane.program(name),
      putInService: (mode) =>
        putInService(dataplane.map('config'), mode === 'clsact' ? Hooks.CLSACT : Hooks.TCX),
    });
    this.#hooked = true;
    this.#reportHooks();
    if (this.settings.shortcuts) {
      grantShortcuts(dataplane, this.log);
      leaseVerdicts({
        dataplane,
        isSafe: () => !sweeper.isBehind() && firewall.vouches(),
        smallestRouteMtu: () => this.network.view.smallestRouteMtu,
        onFailure: this.#failure.reject,
      });
    }
    await collectOldAffinities(this.loaded);
    collectOldFlows(this.loaded, this.log).then(this.#flowsCollected.resolve, this.#failure.reject);
    sweeper.run().catch(this.#failure.reject);
  }

  #commands(): Handlers {
    return {
      ...controlHandlers(this),
      status: () => this.status(),
      drain: ({ timeoutMs, proof }) => {
        requireProof(this.settings.pinDir, proof);
        return this.#drain(typeof timeoutMs === 'number' ? timeoutMs : this.settings.drainTimeoutMs);
      },
    };
  }

  #drain(timeoutMs: number): DrainState {
    if (this.drainState === 'draining') return this.drainState;
    this.drainState = 'draining';
    this.#writeConfig();
    awaitDrained(this.loaded.dataplane, this.loaded.pins, timeoutMs, this.log).then(
      (state) => (this.drainState = state),
      this.#failure.reject,
    );
    return this.drainState;
  }

  #setIdentity(identity: Identity): void {
    this.#health.setNode(identity.node);
    this.#health.setNotReadyReason('node', identity.node ? undefined : identity.reason);
    this.network.setNode(identity.node);
    this.#writeConfig();
  }

  #addressesChanged(): void {
    if (!this.cluster) return;
    this.cluster.follower.addressesChanged();
    this.#reporter.healthChecks.setAddresses(this.settings.drain ? [] : this.network.nodePortAddresses());
    this.#writeConfig();
  }

  #warnAboutNode(reason: string, message: string): void {
    const { name = this.settings.nodeName, uid } = this.cluster.node ?? {};
    this.#events?.warn({ kind: 'Node', name, uid }, reason, message);
  }

  #reportHooks(): void {
    this.#health.setNotReadyReason(
      'hooks',
      this.#hooked ? this.network.notReadyReason() : 'the hooks are not attached yet',
    );
  }

  #updateContext(): void {
    const context = this.cluster?.context();
    if (!context) return;
    this.reconciler.setContext(context);
    this.#synced.resolve();
  }

  #writeConfig(): void {
    if (!this.#installed) return;
    const facts = {
      node: this.cluster.node,
      draining: this.drainState !== 'off',
      coversLoopback: this.network.coversLoopback(),
    };
    updateConfig(this.loaded.dataplane.map('config'), compileConfig(this.settings, facts));
  }

  #finishBatch(): void {
    const { claims } = this.tables;
    if (this.tables.takeRecheck()) raiseEpoch(this.loaded.dataplane.map('config'));
    if (claims.conflictVersion === this.#conflictVersion) return;
    this.#conflictVersion = claims.conflictVersion;
    this.problems.setConflicts(claims.conflicts());
  }
}
