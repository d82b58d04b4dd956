import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../support/errors.js';
import { StatusError, type ApiClient } from './client.js';

const MAX_QUEUED = 100;
/** One object must not fill the queue and crowd out the Events of other objects. */
const MAX_QUEUED_PER_SUBJECT = 10;
const MAX_REMEMBERED = 1000;
const MAX_MESSAGE_LENGTH = 1000;
const MAX_ATTEMPTS = 5;

export interface Subject {
  readonly kind: 'Service' | 'Node';
  readonly namespace?: string;
  readonly name: string;
  readonly uid?: string;
}

interface EventLimits {
  /** The shortest time before the same Event is sent again. */
  readonly repeatMs: number;
  /** After a burst of this many Events, one is sent each `intervalMs`. */
  readonly burst: number;
  readonly intervalMs: number;
}

const DEFAULT_LIMITS: EventLimits = { repeatMs: 30 * 60_000, burst: 10, intervalMs: 2000 };

interface Warning {
  readonly key: string;
  readonly subject: Subject;
  readonly reason: string;
  readonly message: string;
  readonly time: string;
}

/** Sends Warning Events in the background. Every node may report one problem at once, hence the limits. */
export class EventRecorder {
  private readonly queue: Warning[] = [];
  private readonly recordedAt = new Map<string, number>();
  private readonly stopping = new AbortController();
  /** The rate limiter's state: each request advances this time by one interval. */
  private nextSendAt = -Infinity;

  constructor(
    private readonly client: ApiClient,
    private readonly nodeName: string,
    private readonly limits = DEFAULT_LIMITS,
  ) {}

  /** Never throws and never waits. An Event that cannot be sent is dropped, so log the problem too. */
  warn(subject: Subject, reason: string, message: string): void {
    const { kind, namespace, name, uid } = subject;
    const text = message.slice(0, MAX_MESSAGE_LENGTH);
    const key = JSON.stringify([kind, namespace, name, uid, reason, text]);
    const now = performance.now();
    if (now - (this.recordedAt.get(key) ?? -Infinity) < this.limits.repeatMs) return;
    if (this.queue.length >= MAX_QUEUED || this.stopping.signal.aborted) return;
    const waiting = this.queue.filter(
      ({ subject: other }) => other.name === name && other.namespace === namespace && other.kind === kind,
    );
    if (waiting.length >= MAX_QUEUED_PER_SUBJECT) return;

    this.recordedAt.delete(key);
    this.recordedAt.set(key, now);
    if (this.recordedAt.size > MAX_REMEMBERED) this.recordedAt.delete(this.recordedAt.keys().next().value!);
    const time = new Date().toISOString();
    this.queue.push({ key, subject: { kind, namespace, name, uid }, reason, message: text, time });
    if (this.queue.length === 1) void this.drain();
  }

  stop(): void {
    this.stopping.abort();
  }

  private async drain(): Promise<void> {
    for (let warning; (warning = this.queue[0]); this.queue.shift()) {
      try {
        await this.deliver(warning);
      } catch (error) {
        if (this.stopping.signal.aborted) return;
        this.recordedAt.delete(warning.key);
        this.client.log.warn({ reason: warning.reason, error: messageOf(error) }, 'dropped an Event');
      }
    }
  }

  private async deliver({ subject, reason, message, time }: Warning): Promise<void> {
    const { signal } = this.stopping;
    const { burst, intervalMs } = this.limits;
    const namespace = subject.namespace || 'default';
    const body = {
      metadata: { name: `veer.${randomBytes(8).toString('hex')}`, namespace },
      involvedObject: { apiVersion: 'v1', ...subject },
      type: 'Warning',
      reason,
      message,
      source: { component: 'veer', host: this.nodeName },
      firstTimestamp: time,
      lastTimestamp: time,
      count: 1,
    };
    const path = `/api/v1/namespaces/${encodeURIComponent(namespace)}/events`;
    for (let attempt = 1; ; attempt++) {
      const now = performance.now();
      this.nextSendAt = Math.max(this.nextSendAt, now - burst * intervalMs) + intervalMs;
      const waitMs = Math.max(this.nextSendAt - now, (attempt - 1) * intervalMs);
      if (waitMs > 0) await sleep(waitMs, undefined, { signal, ref: false });
      try {
        const reply = await this.client.request({ path, body, signal });
        reply.body.on('error', () => {}).resume();
        return;
      } catch (error) {
        const code = error instanceof StatusError ? error.status.code : 500;
        // A conflict means that an earlier attempt did arrive.
        if (code === 409) return;
        const mayPass = code === 401 || code === 429 || code >= 500;
        if (!mayPass || attempt === MAX_ATTEMPTS) throw error;
      }
    }
  }
}
