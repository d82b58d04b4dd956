// The tunnel's control plane. It does nothing until some Service asks for a tunnel.

import {
  MAX_LISTED_PEERS,
  type PeerState,
  type PeerStatus,
  type TunnelStatus,
} from '../../control/status.js';
import { updateConfig } from '../../dataplane/config-map.js';
import { readEvent } from '../../dataplane/counters.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import type { EventRecorder } from '../../kube/events.js';
import { Event } from '../../layout/layout.generated.js';
import type { ServicePlan } from '../../model/plan.js';
import type { Logger } from '../../support/log.js';
import type { Budget } from '../budget.js';
import type { Problems } from '../problems.js';
import { Demand } from './demand.js';
import { Review, REVIEW_MS } from './review.js';
import { Session, type SessionOptions } from './session.js';

export interface TunnelOptions extends Omit<SessionOptions, 'hasBackends'> {
  readonly dataplane: Dataplane;
  readonly log: Logger;
  readonly events: Pick<EventRecorder, 'warn'>;
  readonly problems: Pick<Problems, 'set'>;
  readonly budget: Pick<Budget, 'addHeap'>;
}

interface Running {
  readonly session: Session;
  readonly review: Review;
  readonly timer: NodeJS.Timeout;
}

const urgencyOf = ({ hasBackends, state }: PeerStatus) =>
  Number(hasBackends) * 2 + Number(state !== 'usable');

export class Tunnel {
  readonly #demand = new Demand((name, family) =>
    this.#running?.session.peers?.backendsChanged(name, family),
  );
  #running: Running | undefined;
  /** True at first, to correct what an earlier agent left in the config. */
  #hasChanged = true;
  #bytes = 0;

  constructor(private readonly options: TunnelOptions) {}

  follow(fullName: string, plan: ServicePlan | undefined): void {
    if (this.#demand.follow(fullName, plan)) this.#hasChanged = true;
  }

  /** A refused Service keeps its last state. After a restart, its refused plan is the only hint of what that asks. */
  refused(fullName: string, plan: ServicePlan | undefined): void {
    if (!this.#demand.requests.has(fullName)) this.follow(fullName, plan);
  }

  /** Acts on the plans of a whole batch, so that a start never sees only some of the Services. */
  batchDone(): void {
    if (!this.#hasChanged) return;
    this.#hasChanged = false;
    updateConfig(this.options.dataplane.map('config'), { resumesFlows: Number(this.#demand.usesMaglev) });
    if (this.#demand.requests.size > 0) this.#running ??= this.#start();
    else this.#stop();
    this.#account();
  }

  ownNodeChanged(): void {
    this.#running?.session.nodesChanged();
  }

  /** Undefined while no Service asks for the tunnel. */
  status(): TunnelStatus | undefined {
    if (!this.#running) return undefined;
    const peers = this.#running.session.peers?.list('all') ?? [];
    const count = (state: PeerState) => peers.filter((peer) => peer.state === state).length;
    return {
      port: this.options.port,
      services: this.#demand.requests.size,
      peerCounts: { usable: count('usable'), pending: count('pending'), silent: count('silent') },
      peers: peers
        .sort((a, b) => urgencyOf(b) - urgencyOf(a) || a.node.localeCompare(b.node))
        .slice(0, MAX_LISTED_PEERS),
      problems: this.#running.review.problems,
    };
  }

  #start(): Running {
    const { dataplane, log, events, problems, port, self } = this.options;
    const demand = this.#demand;
    log.info({ port }, 'starting the tunnel, since a Service asks for it');
    const session = new Session({
      ...this.options,
      hasBackends: (name, family) => demand.hosts[family].has(name),
    });
    const review = new Review({
      port,
      fallbacks: () => readEvent(dataplane, Event.TUNNEL_FALLBACK),
      onProblem({ reason, problem, fix }) {
        const { name, uid } = self();
        log.warn({ reason }, `${problem}; ${fix}`);
        events.warn({ kind: 'Node', name, uid }, reason, `${problem}; ${fix}`);
      },
      onServiceProblem: (fullName, message) =>
        problems.set('tunnel', fullName, message ? [{ reason: 'UnknownBackendNode', message }] : []),
    });
    const timer = setInterval(() => {
      review.run(demand, session, session.peers?.list('lacking') ?? [], performance.now());
      this.#account();
    }, REVIEW_MS).unref();
    return { session, review, timer };
  }

  #stop(): void {
    if (!this.#running) return;
    const { session, review, timer } = this.#running;
    this.#running = undefined;
    this.options.log.info('stopping the hellos, since no Service asks for the tunnel');
    session.stop();
    review.stop();
    clearInterval(timer);
  }

  #account(): void {
    const bytes = this.#demand.bytes + (this.#running?.session.bytes ?? 0);
    this.options.budget.addHeap(bytes - this.#bytes);
    this.#bytes = bytes;
  }
}
