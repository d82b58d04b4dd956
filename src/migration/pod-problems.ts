// Tells why a pod does not start, or keeps crashing, and how to mend that.
import type { CoreV1Event, V1ContainerStatus, V1Pod } from '@kubernetes/client-node';
import { OperatorError } from '../support/errors.js';
import { pathOf, type Api, type Stored } from './api.js';
import { inSeconds } from './wait.js';

/** The kubelet often gets past a fault at its next try, so a problem counts only once it has lasted this long. */
const PATIENCE_MS = 5000;
const NORMAL_WAITS = new Set(['ContainerCreating', 'PodInitializing']);

const FIXES: readonly (readonly [RegExp, string])[] = [
  [
    /unable to apply caps/,
    "the node's runtime cannot grant CAP_BPF or CAP_PERFMON; on kind, use the values in deploy/kind/values.yaml",
  ],
  [/ImagePull|ErrImage|InvalidImageName/, 'get the image onto the node, or name one that it can pull'],
  [
    /configmap "veer" not found/,
    "give the API server's own address, with --set flags.api-servers=https://HOST:6443",
  ],
  [/OutOf|Insufficient/, "make room for the pod on the node, or lower the chart's resources"],
  [/^it is Pending$/, 'check that the node is up, and that its kubelet runs'],
];

/** A pod could not do its work. */
export class PodError extends OperatorError {
  constructor(
    what: string,
    readonly reason: string,
  ) {
    super(
      `${what}: ${reason}`,
      FIXES.find(([pattern]) => pattern.test(reason))?.[1] ?? 'mend that, and run this again',
    );
  }
}

export const lastLineOf = (text = ''): string => text.trim().split('\n').at(-1) ?? '';

export function describeEnd({
  reason,
  exitCode,
  message,
}: {
  reason?: string;
  exitCode: number;
  message?: string;
}): string {
  return `${reason === 'Error' || !reason ? `exit status ${exitCode}` : reason}${message ? `: ${lastLineOf(message)}` : ''}`;
}

export function problemOf({ state, lastState, restartCount }: V1ContainerStatus): string | undefined {
  const end = state?.terminated ?? (state?.waiting && lastState?.terminated);
  if (end)
    return end.exitCode !== 0 && restartCount > 0 ? `it keeps ending with ${describeEnd(end)}` : undefined;
  const { reason, message = '' } = state?.waiting ?? {};
  return reason && !NORMAL_WAITS.has(reason) ? `${reason}: ${message}` : undefined;
}

/** Follows one pod through repeated reads. */
export class PodWatch {
  #pod: Stored<V1Pod> | undefined;
  #troubledSince: number | undefined;

  constructor(
    private readonly api: Api,
    private readonly what: string,
  ) {}

  /** Throws once the pod has had a problem for a while. */
  check(pod: Stored<V1Pod> | undefined): void {
    this.#pod = pod;
    const { initContainerStatuses = [], containerStatuses = [] } = pod?.status ?? {};
    const problem = [...initContainerStatuses, ...containerStatuses].map(problemOf).find(Boolean);
    this.#troubledSince = problem ? (this.#troubledSince ?? performance.now()) : undefined;
    if (problem && performance.now() - this.#troubledSince! >= PATIENCE_MS)
      throw new PodError(`${this.what} cannot run`, problem);
  }

  /** Scheduling, volumes and the CNI report their failures only as Events. */
  async timedOut(timeoutMs: number): Promise<PodError> {
    const what = `${this.what} is not done after ${inSeconds(timeoutMs)}`;
    if (!this.#pod) return new PodError(what, 'it was never created');
    const { namespace, uid } = this.#pod.metadata;
    const fieldSelector = `involvedObject.uid=${uid},type=Warning`;
    const events = await this.api.list<CoreV1Event>(pathOf('events', namespace), { fieldSelector });
    return new PodError(what, events.at(-1)?.message ?? `it is ${this.#pod.status?.phase}`);
  }
}
