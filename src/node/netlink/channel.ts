// Requests, dumps and notifications over one netlink socket.
import { getSystemErrorName } from 'node:util';
import { addon, type NetlinkSocket } from '../../native/addon.js';
import { codeOf } from '../../support/errors.js';
import { encodeMessage, Flag, messagesOf, type Message } from './message.js';

const NLMSG_ERROR = 2;
const NLMSG_DONE = 3;
/** NLM_F_CREATE and NLM_F_EXCL. */
const CREATE_ONLY = 0x600;
const EVENT_BUFFER_BYTES = 4 * 2 ** 20;

export interface Listener {
  readonly groups: readonly number[];
  /** The size of the receive buffer. The kernel doubles it. */
  readonly bufferBytes?: number;
  /** See NetlinkOptions. */
  readonly largeDumps?: boolean;
  /** Gets notifications and replies alike, in the order in which the kernel made them. */
  onMessage(message: Message): void;
  /** Messages were lost, and the channel has closed. */
  onLoss(): void;
}

interface Pending {
  readonly replies: Message[];
  interrupted: boolean;
  resolve(replies: Message[]): void;
  reject(error: Error): void;
}

function failure(code: string): Error {
  return Object.assign(new Error(`netlink request failed: ${code}`), { code });
}

/** A netlink socket that runs one request at a time, because the kernel allows it only one dump. */
export class Channel {
  readonly #socket: NetlinkSocket;
  readonly #listener: Listener | undefined;
  #pending: Pending | undefined;
  #queue: Promise<unknown> = Promise.resolve();
  #unread: Iterator<Message, void> | undefined;
  #holds = 0;
  #isClosed = false;

  constructor(protocol: number, listener?: Listener) {
    this.#listener = listener;
    const lose = (): void => {
      this.close();
      listener?.onLoss();
    };
    this.#socket = addon().openNetlink({
      protocol,
      ...(listener && {
        groups: listener.groups,
        largeDumps: listener.largeDumps ?? false,
        receiveBufferBytes: listener.bufferBytes ?? EVENT_BUFFER_BYTES,
      }),
      onData: (datagram) => {
        this.#unread = messagesOf(datagram);
        this.#deliver();
      },
      onOverflow: lose,
      onError: lose,
    });
  }

  /** Resolves to the replies, unless a listener takes them. Rejects with the errno's name as `code`. */
  request(type: number, ...body: Buffer[]): Promise<Message[]> {
    return this.#send({ type, flags: Flag.REQUEST | Flag.ACK, body: Buffer.concat(body) });
  }

  /** A request that may only add an object, and rejects with EEXIST if it is there. */
  create(type: number, ...body: Buffer[]): Promise<Message[]> {
    return this.#send({ type, flags: Flag.REQUEST | Flag.ACK | CREATE_ONLY, body: Buffer.concat(body) });
  }

  /** Rejects with EINTR when the table changed in a way that may have hidden an entry. */
  dump(type: number, ...body: Buffer[]): Promise<Message[]> {
    return this.#send({ type, flags: Flag.REQUEST | Flag.DUMP, body: Buffer.concat(body) });
  }

  /** Whether the kernel may have sent a message that has not been delivered yet. */
  get isBehind(): boolean {
    return this.#isClosed || this.#unread !== undefined || this.#socket.isReadable();
  }

  /** Delivers no further message until `work` has settled. */
  holdUntil(work: Promise<unknown> | undefined): void {
    if (!work || this.#isClosed) return;
    if (this.#holds++ === 0) this.#socket.pause();
    void work.finally(() => {
      if (--this.#holds > 0 || this.#isClosed) return;
      this.#socket.resume();
      this.#deliver();
    });
  }

  /**
   * Sends several changes in one datagram, which the kernel works through even if this process dies. If a
   * change fails, the kernel still applies the later ones;
   * this rejects with the error, and the channel must not be reused.
   */
  async change(...messages: Message[]): Promise<void> {
    const last = messages.length - 1;
    await this.#send(
      ...messages.map((message, index) => ({
        ...message,
        flags: message.flags | Flag.REQUEST | (index === last ? Flag.ACK : 0),
      })),
    );
  }

  close(): void {
    this.#isClosed = true;
    this.#socket.close();
    this.#pending?.reject(failure('EBADF'));
    this.#pending = undefined;
  }

  #send(...messages: Message[]): Promise<Message[]> {
    const result = this.#queue.then(
      () =>
        new Promise<Message[]>((resolve, reject) => {
          this.#socket.send(Buffer.concat(messages.map(encodeMessage)));
          this.#pending = { replies: [], interrupted: false, resolve, reject };
        }),
    );
    this.#queue = result.catch(() => undefined);
    return result;
  }

  #deliver(): void {
    while (this.#holds === 0 && !this.#isClosed) {
      const message = this.#unread?.next().value;
      if (!message) {
        this.#unread = undefined;
        return;
      }
      this.#receive(message);
    }
  }

  #receive(message: Message): void {
    const pending = this.#pending;
    if (pending && message.flags & Flag.DUMP_INTERRUPTED) pending.interrupted = true;
    if (message.type !== NLMSG_DONE && message.type !== NLMSG_ERROR) {
      if (this.#listener) this.#listener.onMessage(message);
      else pending?.replies.push(message);
      return;
    }
    this.#pending = undefined;
    const result = message.body.readInt32LE(0);
    if (result < 0) pending?.reject(failure(getSystemErrorName(result)));
    else if (pending?.interrupted) pending.reject(failure('EINTR'));
    else pending?.resolve(pending.replies);
  }
}

export async function withChannel<T>(protocol: number, use: (channel: Channel) => Promise<T>): Promise<T> {
  const channel = new Channel(protocol);
  try {
    return await use(channel);
  } finally {
    channel.close();
  }
}

/** For `catch`: turns a request that failed with one of these codes into one with no replies. */
export function tolerate(...codes: string[]): (error: unknown) => Message[] {
  return (error) => {
    if (codes.includes(codeOf(error) ?? '')) return [];
    throw error;
  };
}
