// Takes the node from loaded programs to serving Services: it connects, pins the maps, analyses the firewall,
// writes the Services and attaches the hooks.

import { setTimeout as sleep } from 'node:timers/promises';
import { compileConfig } from '../compile/node-config.js';
import type { Settings } from '../config/settings.js';
import { dropSysAdmin } from '../control/capabilities.js';
import { awaitDrained, type DrainState } from '../control/drain.js';
import { serveControl } from '../control/socket.js';
import { readConfig, updateConfig, wasProgrammed } from '../dataplane/config-map.js';
import { configureFlows } from '../dataplane/flow-tables.js';
import { collectOldAffinities, collectOldFlows, install } from '../dataplane/install.js';
import { putInService } from '../dataplane/layout-1.js';
import type { Loaded } from '../dataplane/load.js';
import { hasYielded } from '../dataplane/presence-map.js';
import { ProxyHealth } from '../health/proxy-health.js';
import type { Identity } from '../kube/identity.js';
import { Hooks } from '../layout/layout.generated.js';
import { addAgentMetrics } from '../metrics/agent.js';
import { addon } from '../native/addon.js';
import { staleRulesIn } from '../node/firewall/kube-proxy.js';
import { tuneNode } from '../node/sysctls.js';
import type { Logger } from '../support/log.js';
import { packageVersion } from '../support/version.js';
import type { Budget } from './budget.js';
import { connect, type Connections } from './connect.js';
import { controlHandlers } from './control-handlers.js';
import { deferred } from './deferred.js';
import { FirewallFollower } from './firewall.js';
import { answerHandovers } from './handovers.js';
import { announceAgent } from './presence.js';
import { ServiceSync } from './service-sync.js';
import { grantShortcuts } from './shortcuts/busy-flows.js';
import { leaseVerdicts } from './shortcuts/verdict-lease.js';
import { Sweeper } from './sweeper.js';

/** Flows that do not fit a smaller flow table can keep the old table for long. Services wait only this long. */
const OLD_FLOWS_TIMEOUT_MS = 30_000;
const YIELD_CHECK_MS = 1000;

export interface AgentOptions {
  readonly settings: Settings;
  readonly log: Logger;
  readonly loaded: Loaded;
  readonly budget: Budget;
  /** The Services that an earlier agent left in the maps. */
  readonly inherited: Set<string>;
}

/** Never resolves. Rejects when the node cannot be served. */
export async function serveNode(options: AgentOptions): Promise<void> {
  const { settings, log } = options;
  const health = new ProxyHealth();
  health.setNotReadyReason('hooks', 'the hooks are not attached yet');
  // Drop the capability before the agent listens, reads from the API server or starts a credential plugin.
  await dropSysAdmin(log);
  // This comes before the health server, which the programs would otherwise take for another proxy's.
  await announceAgent(options.loaded.dataplane);
  const connections = await connect(settings, health, log);
  await new Agent(options, connections).run();
}

class Agent {
  readonly #services: ServiceSync;
  readonly #flowsCollected = deferred();
  readonly #failure = deferred();
  #drainState: DrainState = 'off';
  #installed = false;
  #hooked = false;
  #programmed = false;

  constructor(
    private readonly options: AgentOptions,
    private readonly connections: Connections,
  ) {
    this.#services = new ServiceSync({
      ...options,
      connections,
      flowsCollected: this.#flowsCollected.promise,
      onIdentity: (identity) => this.#setIdentity(identity),
      onFailure: this.#failure.reject,
    });
    connections.changes
      .on('nodeAddresses', () => this.#addressesChanged())
      .on('hooks', () => this.#reportHooks())
      .on('hookConflict', (message) => this.#warnAboutNode('HookConflict', message));
    this.#addressesChanged();
  }

  async run(): Promise<void> {
    await Promise.all([this.#start(), this.#failure.promise]);
  }

  async #start(): Promise<void> {
    const { settings, log, loaded, budget } = this.options;
    const { dataplane, limits, storedVersion, usesConntrack } = loaded;
    const { network } = this.connections;
    const services = this.#services;
    await install(loaded);
    this.#installed = true;
    tuneNode(settings, log);
    if (settings.drain) this.#startDrain(settings.drainTimeoutMs);
    this.#writeConfig();
    configureFlows(dataplane.map('flow_config'), readConfig(dataplane.map('config')));
    this.#serveMetricsAndCommands();
    log.info(
      { version: packageVersion(), ...limits, adopted: storedVersion !== undefined },
      'loaded the programs',
    );

    answerHandovers(dataplane, log);
    const sweeper = new Sweeper(dataplane);
    const firewall = await FirewallFollower.start({
      dataplane,
      network,
      usesConntrack,
      log,
      onChange: () => sweeper.hurry(),
      onFailure: this.#failure.reject,
    });
    // If an earlier agent filled the maps, attach now so that new pods are served before the watches sync.
    // Hooks over empty maps would drop Service traffic, so a fresh node attaches after its first batch.
    if (wasProgrammed(dataplane.map('config'))) await this.#attach(firewall, sweeper);
    await services.synced;
    // The memory budget allows for a second flow table or for reading the maps back, but not for both at once.
    if (this.#hooked && budget.limit)
      await Promise.race([this.#flowsCollected.promise, sleep(OLD_FLOWS_TIMEOUT_MS)]);
    await services.program();
    this.#programmed = true;
    this.#endYield();
    // A program that missed this agent's start by a moment may still yield afterwards.
    setInterval(() => this.#endYield(), YIELD_CHECK_MS).unref();
    if (!this.#hooked) await this.#attach(firewall, sweeper);
    log.info({ node: services.cluster.node?.name, ...services.tables.used }, 'serving');
    services.startAdmissionRetries();

    for (const { problem, fix } of await staleRulesIn(firewall.ruleset, network.view))
      log.warn(`${problem}; ${fix}`);
    addon().trimHeap();
  }

  /** Both read the maps, so they start only after the maps are installed and configured. */
  #serveMetricsAndCommands(): void {
    const { settings, log, loaded, budget } = this.options;
    const { health, metrics, network } = this.connections;
    const { tables, cluster, problems, balanced, reporter, reconciler, tunnel } = this.#services;
    const shared = { tables, cluster, problems, network, tunnel, drainState: () => this.#drainState };
    addAgentMetrics(metrics, {
      ...shared,
      dataplane: loaded.dataplane,
      usesConntrack: loaded.usesConntrack,
      maxServiceMetrics: settings.maxServiceMetrics,
      balanced,
    });
    const handlers = controlHandlers({
      ...shared,
      settings,
      loaded,
      budget,
      health,
      reporter,
      reconciler,
      startDrain: (timeoutMs) => this.#startDrain(timeoutMs),
    });
    serveControl(settings.pinDir, handlers, log);
  }

  async #attach(firewall: FirewallFollower, sweeper: Sweeper): Promise<void> {
    const { settings, log, loaded } = this.options;
    const { dataplane } = loaded;
    const { network } = this.connections;
    await network.attach({
      map: (name) => dataplane.map(name),
      program: (name) => dataplane.program(name),
      putInService: (mode) =>
        putInService(dataplane.map('config'), mode === 'clsact' ? Hooks.CLSACT : Hooks.TCX),
    });
    this.#hooked = true;
    this.#reportHooks();
    if (settings.shortcuts) {
      grantShortcuts(dataplane, log);
      leaseVerdicts({
        dataplane,
        isSafe: () => !sweeper.isBehind() && firewall.isAnalysisCurrent(),
        smallestRouteMtu: () => network.view.smallestRouteMtu,
        onFailure: this.#failure.reject,
      });
    }
    await collectOldAffinities(loaded);
    collectOldFlows(loaded, log).then(this.#flowsCollected.resolve, this.#failure.reject);
    sweeper.run().catch(this.#failure.reject);
  }

  #startDrain(timeoutMs: number): DrainState {
    if (this.#drainState === 'draining') return this.#drainState;
    const { loaded, log } = this.options;
    this.#drainState = 'draining';
    this.#writeConfig();
    awaitDrained(loaded.dataplane, loaded.pins, timeoutMs, log).then(
      (state) => (this.#drainState = state),
      this.#failure.reject,
    );
    return this.#drainState;
  }

  #endYield(): void {
    if (!hasYielded(this.options.loaded.dataplane)) return;
    this.options.log.info('ending the yield: the programs had left this node to another proxy');
    this.#writeConfig();
  }

  #setIdentity(identity: Identity): void {
    const { health, network } = this.connections;
    health.setNode(identity.node);
    health.setNotReadyReason('node', identity.node ? undefined : identity.reason);
    network.setNode(identity.node);
    this.#writeConfig();
  }

  #addressesChanged(): void {
    const { cluster, reporter } = this.#services;
    const { network } = this.connections;
    cluster.follower.addressesChanged();
    reporter.healthChecks.setAddresses(this.options.settings.drain ? [] : network.nodePortAddresses());
    this.#writeConfig();
  }

  #warnAboutNode(reason: string, message: string): void {
    const { name = this.options.settings.nodeName, uid } = this.#services.cluster.node ?? {};
    this.connections.events.warn({ kind: 'Node', name, uid }, reason, message);
  }

  #reportHooks(): void {
    const { health, network } = this.connections;
    if (this.#hooked) health.setNotReadyReason('hooks', network.notReadyReason());
  }

  #writeConfig(): void {
    // The installation may still be refused, and must then leave the node as it was.
    if (!this.#installed) return;
    const { settings, loaded } = this.options;
    const state = {
      node: this.#services.cluster.node,
      draining: this.#drainState !== 'off',
      // The maps are out of date until the first batch, so a yield lasts until then.
      yielded: !this.#programmed && hasYielded(loaded.dataplane),
      coversLoopback: this.connections.network.coversLoopback(),
    };
    updateConfig(loaded.dataplane.map('config'), compileConfig(settings, state));
  }
}
