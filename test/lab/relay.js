// A relay in front of the real API server that fails in the ways a server or a load balancer does.
import { once } from 'node:events';
import { createServer, request as httpsRequest } from 'node:https';
import { pipeline } from 'node:stream/promises';
import { setImmediate as nextTurn } from 'node:timers/promises';

const JSON_HEADERS = { 'content-type': 'application/json' };
const statusOf = (code, message) => ({ kind: 'Status', apiVersion: 'v1', status: 'Failure', code, message });

/** A fault answers an exchange itself, or calls `forward` with another `url`, `headers` or a `transform` of the body. */
export const faults = {
  status:
    (code, headers) =>
    ({ response }) =>
      response
        .writeHead(code, { ...JSON_HEADERS, ...headers })
        .end(JSON.stringify(statusOf(code, 'injected'))),

  /** A watch that opens and then reports an error. */
  errorEvent:
    (code, message = 'injected') =>
    ({ response }) =>
      response
        .writeHead(200, JSON_HEADERS)
        .end(`${JSON.stringify({ type: 'ERROR', object: statusOf(code, message) })}\n`),

  /** Takes the request and never answers. */
  silence: () => {},

  headersOnly: ({ response }) => response.writeHead(200, JSON_HEADERS).flushHeaders(),

  errorPage: ({ response }) => response.writeHead(200, { 'content-type': 'text/html' }).end('<h1>Sorry</h1>'),

  json: ({ forward }) => forward({ headers: { accept: 'application/json' } }),

  /** Sends the body a few bytes at a time. */
  trickle:
    (size) =>
    ({ forward }) =>
      forward({
        async *transform(body) {
          for await (const chunk of body) {
            for (let start = 0; start < chunk.length; start += size)
              yield chunk.subarray(start, start + size);
          }
        },
      }),

  /** Stops after `bytes` of the body: with a proper end of the reply, or else by dropping the connection. */
  cutAfter:
    (bytes, { cleanly = false } = {}) =>
    ({ forward }) =>
      forward({
        async *transform(body) {
          let left = bytes;
          for await (const chunk of body) {
            yield chunk.subarray(0, left);
            left -= chunk.length;
            if (left <= 0) break;
          }
          await nextTurn();
          if (!cleanly) throw new Error('cut');
        },
      }),

  /** Lets `edit` change each chunk of the body in place. */
  edit:
    (edit) =>
    ({ forward }) =>
      forward({
        async *transform(body) {
          for await (const chunk of body) {
            edit(chunk);
            yield chunk;
          }
        },
      }),
};

/** Tests of a logged request. */
export const isStreamingList = ({ query }) => query.sendInitialEvents === 'true';
export const isPagedList = ({ query }) => 'limit' in query;
export const isResumedWatch = ({ query }) => 'watch' in query && 'resourceVersion' in query;

class Relay {
  /** Every request so far: `{ method, path, query, token, commonName, at }`. */
  requests = [];
  port = 0;
  #rules = [];
  #upstreams = new Set();
  #controlPlane;
  #server;

  constructor(controlPlane, { address = '127.0.0.1', tls }) {
    this.address = address;
    this.#controlPlane = controlPlane;
    this.#server = createServer({ ...controlPlane.tls, ...tls }, (...exchange) => this.#handle(...exchange));
  }

  get url() {
    return `https://${this.address}:${this.port}`;
  }

  /** Applies `fault` to the next `times` requests that pass `when`. The earliest matching rule wins. */
  inject(fault, { when = () => true, times = Infinity } = {}) {
    this.#rules.push({ fault, when, times });
  }

  heal() {
    this.#rules = [];
  }

  /** The open replies go silent, and their connections stay up. */
  stall() {
    for (const upstream of this.#upstreams) upstream.stalled = true;
  }

  /** Drops every connection. */
  disconnect() {
    this.#server.closeAllConnections();
  }

  /** Listens, on the same port after a `stop`. */
  async start() {
    await once(this.#server.listen(this.port, this.address), 'listening');
    this.port = this.#server.address().port;
  }

  stop() {
    this.#server.close();
    this.disconnect();
  }

  #handle(request, response) {
    const { pathname, searchParams } = new URL(request.url, this.url);
    const logged = {
      method: request.method,
      path: pathname,
      query: Object.fromEntries(searchParams),
      token: request.headers.authorization?.replace('Bearer ', ''),
      commonName: request.socket.getPeerCertificate()?.subject?.CN,
      at: performance.now(),
    };
    this.requests.push(logged);
    const forward = (changes) => this.#forward(request, response, changes).catch(() => response.destroy());
    const rule = this.#rules.find(({ when, times }) => times > 0 && when(logged));
    if (!rule) return forward();
    rule.times--;
    return rule.fault({ response, forward });
  }

  async #forward(request, response, { url = request.url, headers, transform = (body) => body } = {}) {
    const outgoing = httpsRequest(this.#controlPlane.server + url, {
      method: request.method,
      headers: { ...request.headers, ...headers },
      ca: this.#controlPlane.tls.cert,
      agent: false,
    });
    const upstream = { stalled: false };
    this.#upstreams.add(upstream);
    response.on('close', () => {
      this.#upstreams.delete(upstream);
      outgoing.destroy();
    });
    request.pipe(outgoing.on('error', () => {}));
    const [reply] = await once(outgoing, 'response');
    response.writeHead(reply.statusCode, { 'content-type': reply.headers['content-type'] }).flushHeaders();
    async function* unlessStalled() {
      for await (const chunk of reply) if (!upstream.stalled) yield chunk;
      if (upstream.stalled) await once(response, 'close');
    }
    await pipeline(transform(unlessStalled()), response);
  }
}

/** Options: the `address` to listen on, and `tls` options beyond the API server's own key and certificate. */
export async function startRelay(controlPlane, options = {}) {
  const relay = new Relay(controlPlane, options);
  await relay.start();
  return relay;
}
