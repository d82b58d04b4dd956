// A client for the lab's API server.
import { Agent, request } from 'node:https';
import { text } from 'node:stream/consumers';

function collectionPath({ apiVersion, kind, metadata }) {
  const root = apiVersion.includes('/') ? 'apis' : 'api';
  const namespace = metadata?.namespace ? `/namespaces/${metadata.namespace}` : '';
  const plural = kind.toLowerCase().replace(/ss$/, 'sse').replace(/y$/, 'ie').replace(/s?$/, 's');
  return `/${root}/${apiVersion}${namespace}/${plural}`;
}

const objectPath = (object, subresource) =>
  `${collectionPath(object)}/${object.metadata.name}${subresource ? `/${subresource}` : ''}`;

/** A small JSON client of the API server. Objects are addressed by their apiVersion, kind and metadata. */
export class Api {
  #agent;

  constructor({ server, ca, token }) {
    this.server = server;
    this.token = token;
    this.#agent = new Agent({ ca, keepAlive: true, maxSockets: 16 });
  }

  /** Rejects with an error that carries `status` when the answer is not a success. */
  async request(method, path, body, type = 'application/json') {
    const headers = { authorization: `Bearer ${this.token}`, 'content-type': type };
    const response = await new Promise((resolve, reject) => {
      request(this.server + path, { method, headers, agent: this.#agent }, resolve)
        .on('error', reject)
        .end(body && JSON.stringify(body));
    });
    const raw = await text(response);
    const answer = response.headers['content-type']?.includes('json') ? JSON.parse(raw) : raw;
    const status = response.statusCode;
    if (status < 300) return answer;
    throw Object.assign(new Error(`${method} ${path}: ${status} ${answer.message ?? raw}`), { status });
  }

  create(object) {
    return this.request('POST', collectionPath(object), object);
  }

  get(object) {
    return this.request('GET', objectPath(object));
  }

  /** `list('v1', 'Event')` gives the objects of all namespaces, or of one. */
  async list(apiVersion, kind, namespace) {
    const { items } = await this.request(
      'GET',
      collectionPath({ apiVersion, kind, metadata: { namespace } }),
    );
    return items.map((item) => ({ apiVersion, kind, ...item }));
  }

  replace(object) {
    return this.request('PUT', objectPath(object), object);
  }

  /** Replaces the object, or creates it if there is none. */
  put(object) {
    return this.replace(object).catch((error) => {
      if (error.status !== 404) throw error;
      return this.create(object);
    });
  }

  /** A JSON merge patch: null removes a field, and a list is replaced whole. */
  patch(object, change, subresource) {
    return this.request('PATCH', objectPath(object, subresource), change, 'application/merge-patch+json');
  }

  delete(object) {
    return this.request('DELETE', objectPath(object));
  }

  /** Sets a Service's load-balancer status. Each entry is an address or `{ ip, ipMode, hostname }`. */
  setIngress(service, entries) {
    const ingress = entries.map((entry) => (typeof entry === 'string' ? { ip: entry } : entry));
    return this.patch(service, { status: { loadBalancer: { ingress } } }, 'status');
  }

  /** Closes the kept connections. Later requests open new ones. */
  disconnect() {
    this.#agent.destroy();
  }
}
