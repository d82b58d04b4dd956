// A run's temporary pods and Services. One object owns them all, so deleting it removes them.
import type { V1ObjectMeta, V1Pod, V1PodSpec, V1ContainerStateTerminated } from '@kubernetes/client-node';
import { messageOf, OperatorError } from '../support/errors.js';
import { Api, hasCode, pathOf, type Stored } from './api.js';
import { nameOf } from './nodes.js';
import { takeLease, type Owner } from './owners.js';
import { PodError, PodWatch } from './pod-problems.js';
import type { Progress } from './progress.js';
import { poll } from './wait.js';

const RENEWAL_MS = 2000;

export interface PodRun {
  /** Part of the pod's name. */
  readonly purpose: string;
  readonly node: string;
  readonly spec: V1PodSpec;
  readonly timeoutMs: number;
  /** Called at each poll. It ends the wait by throwing. */
  readonly meanwhile?: () => Promise<unknown>;
}

export interface EndedPod extends V1ContainerStateTerminated {
  readonly log: string | undefined;
}

export class Workspace {
  /** Rejects if the owner cannot be renewed, as after a laptop's sleep. Another run may have begun by then. */
  readonly lost: Promise<never>;
  /**
   * For the run's own work. After `close` it answers no more, so that work which was interrupted changes nothing, and does
   * not take the loss of its pods for a failed check.
   */
  readonly api: Api;
  #isClosed = false;
  #renewal: NodeJS.Timeout | undefined;

  constructor(
    private readonly lastingApi: Api,
    readonly namespace: string,
    private readonly owner: Owner,
  ) {
    const api = (this.api = new Api((request) =>
      this.#isClosed ? new Promise(() => {}) : lastingApi.transport(request),
    ));
    this.lost = new Promise((_, reject) => {
      const { kind, name, uid } = owner.reference;
      const renew = (): Promise<unknown> =>
        api.patch(owner.path, { metadata: { uid }, spec: owner.renewal() });
      const lose = (cause: unknown): void =>
        reject(
          new OperatorError(`the ${kind} ${name} is lost: ${messageOf(cause)}`, 'run this again', { cause }),
        );
      this.#renewal = setInterval(() => void renew().catch(lose), RENEWAL_MS);
    });
    // A renewal that is under way may fail after close.
    this.lost.catch(() => {});
  }

  /** For a migration, of which one runs at a time. */
  static async open(api: Api, namespace: string, progress: Progress): Promise<Workspace> {
    try {
      return new Workspace(api, namespace, await takeLease(api, namespace, progress));
    } catch (cause) {
      if (hasCode(cause, 404))
        throw new OperatorError(
          `there is no namespace ${namespace}`,
          'create it with the privileged Pod Security level',
          { cause },
        );
      if (!hasCode(cause, 409)) throw cause;
      throw new OperatorError('another preflight, migration or rollback is running', 'wait for it to end', {
        cause,
      });
    }
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    clearInterval(this.#renewal);
    const { path, reference } = this.owner;
    // If a Lease is lost, the pods are another run's.
    if ((await this.lastingApi.find(path))?.metadata.uid !== reference.uid) return;
    await this.owner.deleteOwned();
    // By default, a Job leaves what it owns behind.
    await this.lastingApi.delete(
      path,
      {},
      { preconditions: { uid: reference.uid }, propagationPolicy: 'Background' },
    );
  }

  /** For an object that goes with the workspace. */
  metadata(purpose: string, labels: Record<string, string> = {}): V1ObjectMeta {
    return {
      generateName: `veer-${purpose}-`,
      labels: { ...this.owner.labels, ...labels },
      ownerReferences: [this.owner.reference],
    };
  }

  /** Binds the pod to its node itself, so that it also runs on a cordoned one. */
  createPod(
    { purpose, node, spec, timeoutMs }: PodRun,
    labels?: Record<string, string>,
  ): Promise<Stored<V1Pod>> {
    return this.api.create<V1Pod>(pathOf('pods', this.namespace), {
      // A service mesh would take the connections that a check makes, and keep the pod from ending.
      metadata: {
        ...this.metadata(purpose, { ...labels, 'sidecar.istio.io/inject': 'false' }),
        annotations: { 'linkerd.io/inject': 'disabled' },
      },
      spec: {
        automountServiceAccountToken: false,
        ...spec,
        nodeName: node,
        restartPolicy: 'Never',
        tolerations: [{ operator: 'Exists' }],
        activeDeadlineSeconds: Math.ceil(timeoutMs / 1000) + 60,
        terminationGracePeriodSeconds: 1,
        enableServiceLinks: false,
      },
    });
  }

  /** Waits until `isDone`. Rejects with a PodError if the pod cannot run. */
  async waitFor<T>(
    created: Stored<V1Pod>,
    run: PodRun,
    isDone: (pod: V1Pod) => T | undefined | false,
  ): Promise<T> {
    const what = `the ${run.purpose} pod on ${run.node}`;
    const watch = new PodWatch(this.api, what);
    const result = await poll(run.timeoutMs, async () => {
      const pod = await this.api.find<V1Pod>(pathOf('pods', this.namespace, nameOf(created)));
      if (!pod) throw new PodError(what, 'it was deleted');
      const done = isDone(pod);
      if (done) return done;
      const { phase, reason = phase, message = '' } = pod.status ?? {};
      if (phase === 'Failed') throw new PodError(`${what} cannot run`, `${reason}: ${message}`);
      watch.check(pod);
      await run.meanwhile?.();
      return false;
    });
    if (!result) throw await watch.timedOut(run.timeoutMs);
    return result;
  }

  /** Runs a pod of one container to its end, whatever its exit status. */
  async run(run: PodRun, { withLog = false } = {}): Promise<EndedPod> {
    const pod = await this.createPod(run);
    const path = pathOf('pods', this.namespace, nameOf(pod));
    try {
      const end = await this.waitFor(
        pod,
        run,
        ({ status }) => status?.containerStatuses?.[0]?.state?.terminated,
      );
      if (end.reason === 'StartError')
        throw new PodError(`the ${run.purpose} pod on ${run.node} cannot run`, end.message ?? '');
      return { ...end, log: withLog ? await this.api.text(`${path}/log`) : undefined };
    } finally {
      await this.api.delete(path);
    }
  }
}
