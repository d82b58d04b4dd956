// Keeps a copy of kernel state current from netlink notifications.
import { setTimeout as delay } from 'node:timers/promises';
import { codeOf } from '../../support/errors.js';
import { Channel, tolerate } from './channel.js';
import type { Message } from './message.js';

const RELOAD_PAUSE_MS = 50;
const FAILURE_PAUSE_MS = 1000;

export interface MirrorOptions<Table> {
  readonly protocol: number;
  readonly groups: readonly number[];
  /** Each is a request's type and body. */
  readonly dumps: readonly (readonly [number, Buffer])[];
  create(): Table;
  /** `current` is a new table, in which anything may differ. */
  onReload(): void;
  onOverflow(): void;
  onFailure(error: unknown): void;
}

/**
 * A copy of kernel tables. It subscribes and then dumps on one socket, so the later message is always the
 * newer. After messages are lost it fills a new copy from a new socket,
 * and keeps the old copy until that is complete.
 */
export class Mirror<Table extends { apply(message: Message): void }> {
  current: Table;
  readonly #options: MirrorOptions<Table>;
  readonly #closed = new AbortController();
  #channel: Channel | undefined;
  #loading = false;
  #stale = true;

  constructor(options: MirrorOptions<Table>) {
    this.#options = options;
    this.current = options.create();
  }

  /** The first load. Unlike a reload, it rejects on any failure other than an overflow. */
  async start(): Promise<void> {
    await this.#load((error) => {
      throw error;
    });
  }

  /** For changes that the kernel makes without a notification. */
  reload(): void {
    this.#stale = true;
    if (this.#loading || this.#closed.signal.aborted) return;
    void this.#load(async (error) => {
      this.#options.onFailure(error);
      await this.#pause(FAILURE_PAUSE_MS);
    });
  }

  close(): void {
    this.#closed.abort();
    this.#channel?.close();
  }

  async #load(onFailure: (error: unknown) => Promise<void>): Promise<void> {
    this.#loading = true;
    for (let attempt = 0; this.#stale; attempt++) {
      if (attempt > 0) await this.#pause(RELOAD_PAUSE_MS);
      if (this.#closed.signal.aborted) break;
      this.#stale = false;
      try {
        await this.#fill();
      } catch (error) {
        // EBADF stands for an overflow in mid-dump, which closes the channel.
        this.#stale = true;
        if (!['EBADF', 'ENOBUFS'].includes(codeOf(error) ?? '')) await onFailure(error);
      }
    }
    this.#loading = false;
  }

  async #fill(): Promise<void> {
    const { protocol, groups, dumps } = this.#options;
    const table = this.#options.create();
    this.#channel?.close();
    const channel = new Channel(protocol, {
      groups,
      onMessage: (message) => table.apply(message),
      onLoss: () => {
        this.#options.onOverflow();
        this.reload();
      },
    });
    this.#channel = channel;
    for (const [type, body] of dumps) {
      await channel.dump(type, body).catch((error: unknown) => {
        if (codeOf(error) !== 'EINTR') throw error;
        // Under steady churn every dump is interrupted. A second one fills what the first skipped.
        return channel.dump(type, body).catch(tolerate('EINTR'));
      });
    }
    this.current = table;
    this.#options.onReload();
  }

  #pause(milliseconds: number): Promise<void> {
    return delay(milliseconds, undefined, { signal: this.#closed.signal }).catch(() => undefined);
  }
}
