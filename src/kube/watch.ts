import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../support/errors.js';
import { readBody, SilenceError, StatusError, type ApiClient, type Reply } from './client.js';
import { encodingOf, type ApiObject, type Encoding } from './encoding.js';
import type { Metadata } from './metadata.js';
import { pauseIfDue } from '../support/pacing.js';
import type { Resource } from './resources.js';
import { Store, type RecordHandler } from './store.js';

const PAGE_SIZE = 500;
/** A page is held in memory whole, so its object count is sized to these bytes. The first page measures the objects. */
const PAGE_BYTES = 2 * 1024 * 1024;
const FIRST_PAGE_SIZE = 100;
const MAX_PAGE_BYTES = 1024 * 1024 * 1024;
const MAX_RETRY_AFTER_SECONDS = 60;
const REPEAT_WARNING_MS = 60_000;
/** Transient errors, which do not show that the server lacks streaming lists. */
const TRANSIENT_CODES = new Set([401, 429, 502, 503, 504]);

export interface WatchHandler<T> extends RecordHandler<T> {
  /** Called once, when the first complete list has been delivered. */
  synced(): void;
}

const codeOfStatus = (error: unknown) => (error instanceof StatusError ? error.status.code : undefined);

/** Whether our resource version is too old or too new for the server to resume from. */
function needsNewList(error: unknown): boolean {
  const code = codeOfStatus(error);
  return code === 410 || (code === 504 && messageOf(error).includes('Too large resource version'));
}

/** Lists a resource and follows its changes until stopped, through any failure of the API server. */
export class Watch<T> {
  synced = false;
  /** How many objects could not be decoded or handled. */
  skipped = 0;

  private readonly store: Store<T>;
  private readonly stopping = new AbortController();
  /** Aborts the open request. */
  private request = new AbortController();
  /** Resolve relist()'s promise: the first while its list has not started, the second while it runs. */
  private listWanted: (() => void) | undefined;
  private listAwaited: (() => void) | undefined;
  /** The resource version to resume from. Empty while a list is needed. */
  private version = '';
  private listByPages = false;
  /** False once a list has held an object without a readable name. That could be any known object, so none is pruned. */
  private listIsComplete = true;
  /** After a silence the next watch is a short probe, and only its data or its clean end shows that the server works. */
  private needsProbe = false;
  private live = false;
  private currentAt = performance.now();
  private failures = 0;
  private warnedAt: number | undefined;

  constructor(
    private readonly client: ApiClient,
    readonly resource: Resource<T>,
    private readonly handler: WatchHandler<T>,
  ) {
    this.store = new Store(resource, handler);
    void this.run();
  }

  records(): Iterable<T> {
    return this.store.records();
  }

  /** 0 while a working watch is open; otherwise the time since the records were last known to be current. */
  stalenessSeconds(): number {
    return this.live ? 0 : (performance.now() - this.currentAt) / 1000;
  }

  /** Removes a record as if its object had been deleted. The object's next change, or a list, brings it back. */
  forget({ namespace, name }: Pick<Metadata, 'namespace' | 'name'>): void {
    this.store.delete(namespace, name);
  }

  /** Resolves at the end of a list that starts after this call. Calls must not overlap. */
  relist(): Promise<void> {
    return new Promise((resolve) => {
      this.listWanted = resolve;
      this.request.abort();
    });
  }

  stop(): void {
    this.request.abort();
    this.stopping.abort();
  }

  private get stopped(): boolean {
    return this.stopping.signal.aborted || this.client.closed;
  }

  private async run(): Promise<void> {
    while (!this.stopped) {
      const started = performance.now();
      let delayMs;
      if (this.listWanted) {
        [this.listAwaited, this.listWanted] = [this.listWanted, undefined];
        this.request = new AbortController();
        this.version = '';
      }
      try {
        if (this.version === '' && this.listByPages) await this.listPages();
        await this.stream();
        this.failures = 0;
        // A server that ends every watch at once must not be asked in a tight loop.
        delayMs = this.client.timing.minBackoffMs - (performance.now() - started);
      } catch (error) {
        if (this.stopped) return;
        if (this.listWanted) continue;
        if (performance.now() - started > this.client.timing.maxBackoffMs && this.live) this.failures = 0;
        this.live = false;
        delayMs = await this.recover(error);
      }
      if (delayMs > 0) await sleep(delayMs, undefined, { signal: this.stopping.signal }).catch(() => {});
    }
  }

  /** Decides how to go on after a failure, and returns how long to wait first. */
  private async recover(error: unknown): Promise<number> {
    const { timing, servers, log } = this.client;
    const code = codeOfStatus(error);
    // A server that has just started answers 403 until it has loaded its roles, so a 403 never deletes records.
    const isAbsent = code === 404 || (code === 403 && this.store.isEmpty);
    if (this.resource.optional && isAbsent) {
      log.debug({ resource: this.resource.name, error: messageOf(error) }, 'treating an API as empty');
      this.beginList();
      await this.endList('');
      return timing.absentRetryMs;
    }
    if (needsNewList(error)) this.version = '';
    if (error instanceof SilenceError) this.needsProbe = true;
    this.report(error);

    // Each server gets one try without delay.
    const round = Math.floor(this.failures++ / servers.all.length);
    const ceiling = round === 0 ? 0 : Math.min(timing.maxBackoffMs, timing.minBackoffMs * 2 ** (round - 1));
    const asked = error instanceof StatusError ? error.status.retryAfterSeconds : 0;
    return Math.max(Math.min(asked, MAX_RETRY_AFTER_SECONDS) * 1000, ceiling * (0.5 + Math.random() / 2));
  }

  /** One failure is routine, so the warning comes with the second, and then once a minute. */
  private report(error: unknown): void {
    const now = performance.now();
    const warn = this.failures > 0 && now - (this.warnedAt ?? -Infinity) >= REPEAT_WARNING_MS;
    if (warn) this.warnedAt = now;
    const fields = { resource: this.resource.name, error: messageOf(error) };
    this.client.log[warn ? 'warn' : 'debug'](fields, 'the watch failed; retrying');
  }

  private markCurrent(): void {
    this.live = true;
    this.needsProbe = false;
    this.currentAt = performance.now();
    if (this.warnedAt === undefined) return;
    this.warnedAt = undefined;
    this.client.log.info({ resource: this.resource.name }, 'the watch is current again');
  }

  private async get(query: Record<string, string>, read: (reply: Reply) => Promise<void>): Promise<void> {
    const { path, selectors } = this.resource;
    const { signal } = this.request;
    const reply = await this.client.request({ path, query: { ...selectors, ...query }, signal });
    try {
      await read(reply);
    } catch (error) {
      reply.body.destroy();
      // An expired version or a refused streaming list is no reason to fail over to another server.
      const isServerFine = needsNewList(error) || (error instanceof StatusError && this.version === '');
      if (!this.stopped && !signal.aborted && !isServerFine) this.client.servers.failOver(reply.server);
      throw error;
    }
  }

  /** Asks for the latest state, not a cached version, so that a lagging server can never roll the node back. */
  private async listPages(): Promise<void> {
    this.beginList();
    let page = { version: '', continuation: '' };
    let size = FIRST_PAGE_SIZE;
    do {
      const query = { limit: String(size), ...(page.continuation && { continue: page.continuation }) };
      await this.get(query, async ({ body }) => {
        const encoding = encodingOf(body.headers['content-type']);
        const bytes = await readBody(body, MAX_PAGE_BYTES);
        const { items, ...position } = encoding.page(bytes);
        size = Math.min(PAGE_SIZE, Math.ceil((size * PAGE_BYTES) / bytes.length));
        if (position.version === '') throw new Error('the reply is not a list');
        page = position;
        for (const item of items) {
          this.apply('ADDED', item);
          await pauseIfDue();
        }
      });
    } while (page.continuation !== '');
    this.listByPages = false;
    await this.endList(page.version);
  }

  /** One watch request. Without a version to resume from, it starts with a streaming list. */
  private async stream(): Promise<void> {
    const { timing } = this.client;
    const listing = this.version === '';
    const probing = this.needsProbe && !listing;
    const seconds = probing ? timing.probeSeconds : Math.round(timing.watchSeconds * (1 + Math.random()));
    const query = {
      watch: 'true',
      allowWatchBookmarks: 'true',
      timeoutSeconds: String(seconds),
      ...(listing
        ? { sendInitialEvents: 'true', resourceVersionMatch: 'NotOlderThan' }
        : { resourceVersion: this.version }),
    };
    if (listing) this.beginList();
    try {
      await this.get(query, (reply) => {
        // If the streaming list breaks after this point, try a paged list next.
        this.listByPages = listing;
        return this.readEvents(reply);
      });
    } catch (error) {
      const code = codeOfStatus(error);
      if (listing && this.version === '' && code && !TRANSIENT_CODES.has(code)) this.listByPages = true;
      throw error;
    }
  }

  private async readEvents({ body }: Reply): Promise<void> {
    const encoding = encodingOf(body.headers['content-type']);
    const framer = encoding.framer();
    let allowsSilence = false;
    const noteProgress = () => {
      if (this.version === '') return;
      this.markCurrent();
      if (!allowsSilence && !body.complete) body.setTimeout(this.client.timing.silenceMs);
      allowsSilence = true;
    };

    if (!this.needsProbe) noteProgress();
    try {
      for await (const chunk of body as AsyncIterable<Buffer>) {
        for (const frame of framer.push(chunk)) {
          const pause = this.handleFrame(encoding, frame) ?? pauseIfDue();
          if (pause) await pause;
        }
        noteProgress();
      }
    } catch (error) {
      if (!allowsSilence || !(error instanceof SilenceError)) throw error;
      // A server with no changes sends no bookmarks, so silence is a failure only if the probe fails too.
      this.needsProbe = true;
      return;
    }
    if (!framer.between) throw new Error('the watch ended in the middle of a frame');
    if (this.version === '') throw new Error('the streaming list ended early');
    this.markCurrent();
  }

  private handleFrame(encoding: Encoding, frame: Buffer): Promise<void> | undefined {
    let event;
    try {
      event = encoding.event(frame);
    } catch (error) {
      return void this.skip(error, undefined);
    }
    if (event.type === 'ERROR') throw new StatusError(event.object.status());
    const metadata = this.apply(event.type, event.object);
    if (!metadata?.version) return undefined;
    if (this.version !== '') this.version = metadata.version;
    else if (event.type === 'BOOKMARK' && metadata.endsInitialEvents) {
      this.listByPages = false;
      return this.endList(metadata.version);
    }
    return undefined;
  }

  private apply(type: string, object: ApiObject): Metadata | undefined {
    this.stopping.signal.throwIfAborted();
    let metadata;
    try {
      metadata = object.metadata();
      const isDeleted = type === 'DELETED';
      if (!isDeleted && type !== 'ADDED' && type !== 'MODIFIED') return metadata;
      if (this.handler.ignores?.(metadata, isDeleted) || isDeleted) this.forget(metadata);
      else this.store.put(object, metadata);
    } catch (error) {
      this.skip(error, metadata);
    }
    return metadata;
  }

  private skip(error: unknown, metadata: Metadata | undefined): void {
    this.skipped++;
    if (!metadata?.name) this.listIsComplete = false;
    const { namespace, name } = metadata ?? {};
    const fields = { resource: this.resource.name, namespace, name, error: messageOf(error) };
    this.client.log.error(fields, 'skipped an object');
  }

  private beginList(): void {
    this.store.beginList();
    this.listIsComplete = true;
  }

  private async endList(version: string): Promise<void> {
    for (const [namespace, name] of this.listIsComplete ? this.store.unlisted() : []) {
      this.guard(() => this.store.delete(namespace, name));
      await pauseIfDue();
    }
    this.version = version;
    this.markCurrent();
    this.listAwaited?.();
    this.listAwaited = undefined;
    if (this.synced) return;
    this.synced = true;
    this.guard(() => this.handler.synced());
  }

  /** Logs a handler's exception, so that it does not end the watch. */
  private guard(call: () => void): void {
    try {
      if (!this.stopped) call();
    } catch (error) {
      this.client.log.error({ resource: this.resource.name, err: error }, 'a watch handler failed');
    }
  }
}
