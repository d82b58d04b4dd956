// Netfilter's netlink dumps, streamed so that a large ruleset is never in memory at once.
import { codeOf } from '../../../support/errors.js';
import { Channel } from '../../netlink/channel.js';
import { NETLINK_NETFILTER, type Message } from '../../netlink/message.js';
import { pace } from './pace.js';

/** A visitor ends the dump by returning false, and pauses it by returning a promise. */
type Visitor = (message: Message) => boolean | void | Promise<boolean>;

/** The kernel dumps ahead until about this much is unread. With the current datagram, that is under 128 KiB. */
const BUFFER_BYTES = 48 * 2 ** 10;

const IGNORE: Visitor = () => {};

/** Runs netfilter's dumps one at a time, without keeping their messages or holding up the event loop. */
export class Dumper {
  #channel: Channel | undefined;
  #visit: Visitor = IGNORE;
  #isClosed = false;

  /** Visits nothing if the object does not exist. The caller must check whether the rules changed meanwhile. */
  async dump(type: number, body: readonly Buffer[], visit: Visitor): Promise<void> {
    let [wasEnded, failure] = [false, undefined as Error | undefined];
    const proceed = (isWanted: boolean | void): void => {
      if (isWanted !== false) return;
      // Only closing its socket stops a dump.
      wasEnded = true;
      this.#disconnect();
    };
    const fail = (error: Error): void => {
      failure = error;
      this.#disconnect();
    };
    this.#visit = (message) => {
      const outcome = visit(message);
      if (outcome instanceof Promise) this.#channel?.holdUntil(outcome.then(proceed, fail));
      else proceed(outcome);
    };
    try {
      await this.#connect().dump(type, ...body);
    } catch (error) {
      if (!wasEnded && codeOf(error) !== 'EINTR' && codeOf(error) !== 'ENOENT') throw failure ?? error;
    } finally {
      // The visitor may hold references to everything that was dumped.
      this.#visit = IGNORE;
    }
  }

  /** Sends a request that has a single reply. */
  async get(type: number, ...body: Buffer[]): Promise<Message> {
    let reply: Message | undefined;
    this.#visit = (message) => void (reply = message);
    await this.#connect().request(type, ...body);
    if (!reply) throw new Error('the kernel sent no reply');
    return reply;
  }

  close(): void {
    this.#isClosed = true;
    this.#disconnect();
  }

  #connect(): Channel {
    if (this.#isClosed) throw new Error('the reader is closed');
    return (this.#channel ??= new Channel(NETLINK_NETFILTER, {
      groups: [],
      largeDumps: true,
      bufferBytes: BUFFER_BYTES,
      onMessage: (message) => {
        void this.#visit(message);
        this.#channel?.holdUntil(pace());
      },
      onLoss: () => this.#disconnect(),
    }));
  }

  #disconnect(): void {
    this.#channel?.close();
    this.#channel = undefined;
  }
}
