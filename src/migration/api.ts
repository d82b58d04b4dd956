// The requests that a migration makes of the API server, as JSON.
import type { V1ObjectMeta } from '@kubernetes/client-node';
import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf, OperatorError } from '../support/errors.js';

const RETRY_FOR_MS = 30_000;
const RETRY_MS = 1000;
const PAGE_SIZE = '500';

interface ApiRequest {
  readonly method: string;
  /** With its query. */
  readonly path: string;
  readonly headers: Readonly<Record<string, string>>;
  readonly body?: unknown;
}

/** Sends one request. It rejects only if no answer came. */
export type Transport = (request: ApiRequest) => Promise<{ readonly code: number; readonly text: string }>;

/** An object as the API server returns it. */
export type Stored<T> = T & { metadata: V1ObjectMeta & { name: string; uid: string } };

export class ApiError extends OperatorError {
  constructor(
    readonly code: number,
    readonly reason: string,
  ) {
    const fix = code === 401 || code === 403 ? "use a cluster administrator's credentials" : 'try again';
    super(code ? `the API server answered ${code}: ${reason}` : `the API server is lost (${reason})`, fix);
  }
}

export const hasCode = (error: unknown, code: number): boolean =>
  error instanceof ApiError && error.code === code;

const GROUPS = {
  configmaps: 'api/v1',
  events: 'api/v1',
  nodes: 'api/v1',
  pods: 'api/v1',
  secrets: 'api/v1',
  serviceaccounts: 'api/v1',
  services: 'api/v1',
  controllerrevisions: 'apis/apps/v1',
  daemonsets: 'apis/apps/v1',
  deployments: 'apis/apps/v1',
  replicasets: 'apis/apps/v1',
  statefulsets: 'apis/apps/v1',
  jobs: 'apis/batch/v1',
  leases: 'apis/coordination.k8s.io/v1',
  endpointslices: 'apis/discovery.k8s.io/v1',
  clusterrolebindings: 'apis/rbac.authorization.k8s.io/v1',
} as const;

/** Without a namespace, the path is that of a cluster-scoped resource, or of a list over all namespaces. */
export function pathOf(resource: keyof typeof GROUPS, namespace?: string, name?: string): string {
  const parts = [...(namespace ? ['namespaces', namespace] : []), resource, ...(name ? [name] : [])];
  return `/${GROUPS[resource]}/${parts.map(encodeURIComponent).join('/')}`;
}

export const selectorOf = (labels: Readonly<Record<string, string>> = {}): string =>
  Object.entries(labels)
    .map((pair) => pair.join('='))
    .join();

type Query = Readonly<Record<string, string>>;

const withQuery = (path: string, query: Query): string => `${path}?${new URLSearchParams(query).toString()}`;

function reasonIn(text: string): string {
  try {
    return String((JSON.parse(text) as { message: unknown }).message);
  } catch {
    // A proxy on the way answers in plain text.
    return text.trim();
  }
}

export class Api {
  constructor(readonly transport: Transport) {}

  async get<T>(path: string): Promise<Stored<T>> {
    return JSON.parse(await this.text(path)) as Stored<T>;
  }

  /** Resolves to undefined if there is no such object. */
  find<T>(path: string): Promise<Stored<T> | undefined> {
    return this.get<T>(path).catch(ignoreMissing);
  }

  async list<T>(path: string, query: Query = {}): Promise<Stored<T>[]> {
    const items: Stored<T>[] = [];
    let next = '';
    do {
      const page = await this.get<{ items: Stored<T>[]; metadata: { continue?: string } }>(
        withQuery(path, { ...query, limit: PAGE_SIZE, continue: next }),
      );
      items.push(...page.items);
      next = page.metadata.continue ?? '';
    } while (next);
    return items;
  }

  text(path: string): Promise<string> {
    return this.#send('GET', path);
  }

  async create<T>(path: string, object: T): Promise<Stored<T>> {
    return JSON.parse(await this.#send('POST', path, object)) as Stored<T>;
  }

  /** A JSON merge patch. With a resourceVersion in it, it fails with 409 if the object has changed. */
  async patch<T>(path: string, change: object): Promise<Stored<T>> {
    const target = withQuery(path, { fieldManager: FIELD_MANAGER });
    return JSON.parse(await this.#send('PATCH', target, change, 'application/merge-patch+json')) as Stored<T>;
  }

  /** Deletes one object, or with a `labelSelector` all that match. What is gone already is no failure. */
  async delete(path: string, query: Query = {}, options: object = {}): Promise<void> {
    await this.#send('DELETE', withQuery(path, query), options).catch(ignoreMissing);
  }

  /** Outlasts a short outage, since giving up would leave a node half switched. */
  async #send(method: string, path: string, body?: unknown, type = 'application/json'): Promise<string> {
    // Node.js gives the body of a DELETE no length by itself.
    const length = String(Buffer.byteLength(JSON.stringify(body) ?? ''));
    const headers = { accept: 'application/json', 'content-type': type, 'content-length': length };
    for (const deadline = performance.now() + RETRY_FOR_MS; ; await sleep(RETRY_MS)) {
      const { code, text } = await this.transport({ method, path, headers, body }).catch(
        (error: unknown) => ({ code: 0, text: messageOf(error) }),
      );
      if (code >= 200 && code < 300) return text;
      const mayPass = code === 0 || code === 429 || code >= 500;
      if (!mayPass || performance.now() > deadline) throw new ApiError(code, reasonIn(text));
    }
  }
}

export const FIELD_MANAGER = 'kubectl-veer';

function ignoreMissing(error: unknown): undefined {
  if (!hasCode(error, 404)) throw error;
}
