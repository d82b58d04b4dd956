// Joins the parts that carry Services from the API server to the maps: the watches, admission to the memory
// budget, the reconciler, and the parts that report on its work.

import type { Settings } from '../config/settings.js';
import { announcePortRanges, raiseEpoch } from '../dataplane/config-map.js';
import { cutFlows } from '../dataplane/flow-cut.js';
import type { Loaded } from '../dataplane/load.js';
import { ServiceTables } from '../dataplane/service-tables.js';
import type { Identity } from '../kube/identity.js';
import type { Logger } from '../support/log.js';
import { Admission } from './admission.js';
import { BalancedServices } from './balanced.js';
import type { Budget } from './budget.js';
import { Cluster } from './cluster.js';
import type { Connections } from './connect.js';
import { deferred } from './deferred.js';
import { DrainDeadlines } from './drain-deadlines.js';
import { Problems } from './problems.js';
import { Reconciler } from './reconciler.js';
import { Reporter } from './reporter.js';
import { Tunnel } from './tunnel/tunnel.js';

const ADMISSION_RETRY_MS = 2000;
const CLOSED_TO_OUTSIDE = {
  reason: 'ClosedToOutside',
  message:
    'the Service keeps its last state, which lacks its new veer.io/source-ranges, so outside clients are dropped; mend its other problem',
};

export interface ServiceSyncOptions {
  readonly settings: Settings;
  readonly log: Logger;
  readonly loaded: Pick<Loaded, 'dataplane' | 'resizable'>;
  readonly budget: Budget;
  /** The Services that an earlier agent left in the maps. */
  readonly inherited: Set<string>;
  readonly connections: Connections;
  /** Resolves once no flow is left in an older flow table, where a search for drain deadlines would miss it. */
  readonly flowsCollected: Promise<void>;
  readonly onIdentity: (identity: Identity) => void;
  readonly onFailure: (error: unknown) => void;
}

/** The watches start at once, but nothing is written to the maps before `program` is called. */
export class ServiceSync {
  readonly balanced = new BalancedServices();
  readonly tables: ServiceTables;
  readonly problems: Problems;
  readonly reporter: Reporter;
  readonly reconciler: Reconciler;
  readonly cluster: Cluster;
  readonly tunnel: Tunnel;

  readonly #admission: Admission;
  readonly #synced = deferred();
  readonly #programmed = deferred();
  #conflictVersion = 0;

  constructor(private readonly options: ServiceSyncOptions) {
    const { settings, log, loaded, budget, inherited, connections } = options;
    const { client, events, network, health, metrics, changes } = connections;
    const { dataplane } = loaded;
    this.tables = new ServiceTables(
      (table) => dataplane.map(table),
      loaded.resizable,
      (exist) => announcePortRanges(dataplane.map('config'), exist),
    );
    const problems = new Problems(
      log,
      (...event) => events.warn(...event),
      (fullName) => reconciler.inputsOf(fullName)?.service?.uid,
    );
    const reporter = new Reporter(health, metrics, problems);
    const drainDeadlines = new DrainDeadlines(
      (isOverdue) => options.flowsCollected.then(() => cutFlows(dataplane, isOverdue)),
      log,
    );
    this.tunnel = new Tunnel({
      client,
      dataplane,
      log,
      events,
      problems,
      budget,
      port: settings.tunnelPort,
      // No Service is planned before the Node is known, and a deleted Node's record stays.
      self: () => cluster.node!,
    });
    const admission: Admission = new Admission({
      budget,
      inherited,
      reconciler: () => reconciler,
      forget: (record) => ('endpoints' in record ? cluster.slices : cluster.services).forget(record),
      relist: () => Promise.all([cluster.services.relist(), cluster.slices.relist()]),
      report: (fullName, isRefused) => problems.set('write', fullName, isRefused ? memoryFull : []),
    });
    // All refused Services share this list, because there may be very many of them.
    const memoryFull = [
      { reason: 'MemoryFull', message: `the Service keeps its last state: ${admission.advice}` },
    ];
    const reconciler: Reconciler = new Reconciler(
      {
        applied: (fullName, service, plan) => {
          reporter.applied(fullName, service, plan);
          // Admission may have dropped the Service's records during the write.
          if (admission.lacksRecords(fullName)) problems.set('write', fullName, memoryFull);
          drainDeadlines.follow(fullName, plan);
          this.balanced.follow(fullName, plan);
          this.tunnel.follow(fullName, plan);
          network.noteBackends(plan);
        },
        refused: (fullName, refusal, service, plan) => {
          reporter.refused(fullName, refusal, service, plan);
          this.tunnel.refused(fullName, plan);
        },
        closed: (fullName) => problems.report(fullName, CLOSED_TO_OUTSIDE),
        batchDone: ({ scope, seconds, moreQueued }) => {
          this.#finishBatch();
          this.tunnel.batchDone();
          reporter.batchDone(scope, seconds, moreQueued);
          this.#programmed.resolve();
        },
        failed: options.onFailure,
      },
      admission,
    );
    const cluster: Cluster = new Cluster({
      settings,
      client,
      events,
      machineAddresses: () => network.machineAddresses(),
      services: admission.guard('service', {
        upsert(service) {
          reporter.serviceChanged();
          reconciler.upsertService(service);
        },
        remove(service) {
          reporter.serviceChanged();
          reconciler.removeService(service);
        },
      }),
      slices: admission.guard('slice', {
        upsert(slice, previous) {
          reporter.sliceChanged(slice, previous);
          reconciler.upsertSlice(slice, previous);
        },
        remove(slice) {
          reporter.sliceChanged();
          reconciler.removeSlice(slice);
        },
      }),
      onIdentity: (identity) => {
        options.onIdentity(identity);
        this.tunnel.ownNodeChanged();
      },
      onContext: () => this.#updateContext(),
    });
    this.problems = problems;
    this.reporter = reporter;
    this.reconciler = reconciler;
    this.cluster = cluster;
    this.#admission = admission;
    changes.on('apiAddresses', () => this.#updateContext());
  }

  /** Resolves once every watch has synced and the Node is known. */
  get synced(): Promise<void> {
    return this.#synced.promise;
  }

  /** Starts writing to the maps, and resolves after the first batch. Call it once, after `synced`. */
  program(): Promise<void> {
    this.reconciler.start(this.tables);
    return this.#programmed.promise;
  }

  /** From now on, Services that did not fit the memory budget are tried again from time to time. */
  startAdmissionRetries(): void {
    setInterval(() => void this.#admission.retryIfDue(), ADMISSION_RETRY_MS).unref();
  }

  #updateContext(): void {
    const context = this.cluster.context();
    if (!context) return;
    this.reconciler.setContext(context);
    this.#synced.resolve();
  }

  #finishBatch(): void {
    const { claims } = this.tables;
    if (this.tables.takeRecheck()) raiseEpoch(this.options.loaded.dataplane.map('config'));
    if (claims.conflictVersion === this.#conflictVersion) return;
    this.#conflictVersion = claims.conflictVersion;
    this.problems.setConflicts(claims.conflicts());
  }
}
