// The objects that own a run's temporary pods and Services. The run keeps renewing its owner, so a killed run shows.
import type { V1Job, V1Lease, V1PodSpec } from '@kubernetes/client-node';
import { randomUUID } from 'node:crypto';
import { hostname } from 'node:os';
import { hasCode, pathOf, selectorOf, type Api } from './api.js';
import type { Progress } from './progress.js';
import { poll } from './wait.js';

const LEASE = 'veer-migration';
const LEASE_MS = 8000;
const JOB = 'veer-check';
/** How long a Job outlives its last renewal. */
const JOB_SECONDS = 20;
const NAME_LABEL = 'app.kubernetes.io/name';

export interface Owner {
  readonly reference: Readonly<Record<'apiVersion' | 'kind' | 'name' | 'uid', string>>;
  readonly path: string;
  /** They select what it owns. */
  readonly labels: Readonly<Record<string, string>>;
  /** The change to its spec that renews it. */
  renewal(): object;
  /** At once and not by the garbage collector, so that no step of an earlier run acts on a node later. */
  deleteOwned(): Promise<void>;
}

/** The API server takes microseconds here, and nothing else. */
const now = (): string => new Date().toISOString().replace('Z', '000Z');

const deletePods = (api: Api, namespace: string, labels: Owner['labels']): Promise<void> =>
  api.delete(pathOf('pods', namespace), { labelSelector: selectorOf(labels) }, { gracePeriodSeconds: 0 });

/** Removes the Lease if nobody renews it. The clocks of two machines may differ, so this watches it for a while. */
async function takeOver(api: Api, path: string, progress: Progress): Promise<void> {
  const held = await api.find<V1Lease>(path);
  if (!held) return;
  const { resourceVersion } = held.metadata;
  progress.say(`Checking whether the run on ${held.spec?.holderIdentity} has ended.`);
  const changed = async (): Promise<boolean> =>
    (await api.find(path))?.metadata.resourceVersion !== resourceVersion;
  if (!(await poll(LEASE_MS, changed))) await api.delete(path, {}, { preconditions: { resourceVersion } });
}

/** The Lease lets one migration run at a time, and the next run removes what a killed one left. Rejects with 409 if it is held. */
export async function takeLease(api: Api, namespace: string, progress: Progress): Promise<Owner> {
  const path = pathOf('leases', namespace, LEASE);
  await takeOver(api, path, progress);
  const spec = { holderIdentity: hostname(), leaseDurationSeconds: LEASE_MS / 1000, renewTime: now() };
  const { metadata } = await api.create(pathOf('leases', namespace), { metadata: { name: LEASE }, spec });
  const labels = { [NAME_LABEL]: LEASE };
  const deleteOwned = async (): Promise<void> => {
    await deletePods(api, namespace, labels);
    // A Lease cannot own preflight's binding. The uninstall hook makes none, and may not delete any.
    await api
      .delete(pathOf('clusterrolebindings'), { labelSelector: selectorOf(labels) })
      .catch((error: unknown) => {
        if (!hasCode(error, 403)) throw error;
      });
  };
  await deleteOwned();
  return {
    reference: { apiVersion: 'coordination.k8s.io/v1', kind: 'Lease', name: LEASE, uid: metadata.uid },
    path,
    labels,
    renewal: () => ({ renewTime: now() }),
    deleteOwned,
  };
}

/**
 * A Job is the only object that Kubernetes deletes at a time which a client can put off. This one runs no pod, and its
 * deadline removes what a killed run left. `pod` only has to pass the cluster's admission rules.
 */
export async function createExpiringJob(api: Api, namespace: string, pod: V1PodSpec): Promise<Owner> {
  const labels = { [NAME_LABEL]: JOB, 'app.kubernetes.io/instance': randomUUID() };
  const started = performance.now();
  const renewal = () => ({
    activeDeadlineSeconds: Math.round((performance.now() - started) / 1000) + JOB_SECONDS,
  });
  const template = { spec: { ...pod, restartPolicy: 'Never' } };
  const { metadata } = await api.create<V1Job>(pathOf('jobs', namespace), {
    metadata: { generateName: `${JOB}-`, labels },
    spec: { ...renewal(), parallelism: 0, ttlSecondsAfterFinished: 0, template },
  });
  return {
    reference: { apiVersion: 'batch/v1', kind: 'Job', name: metadata.name, uid: metadata.uid },
    path: pathOf('jobs', namespace, metadata.name),
    labels,
    renewal,
    deleteOwned: () => deletePods(api, namespace, labels),
  };
}
