// Sends a probe's packets at a bounded rate, and ends the connections that they begin.
//
// A pod's or an outside client's packets are injected at its device. The node's come from real sockets, so that they
// pass the output chains.
import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { closeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { ProbeLimit } from '../../layout/layout.generated.js';
import { addon } from '../../native/addon.js';
import { familyOf, type AddressPort } from '../../support/address.js';
import type { EligibleBackend } from '../explain/explain.js';
import { FROM_NODE } from './entry.js';
import type { Observer } from './observer.js';
import { datagram, DNS_PORT, echo, payloadOf, reset, syn, type Ends, type Packet } from './packets.js';
import type { Entry } from './programs.js';
import type { Probe } from './report.js';
import type { Turn } from './turn.js';

const PACKETS_PER_SECOND = 200;
/** Linux gives its own connections the ports below these, so a pod is unlikely to be using one. */
const [FIRST_PORT, PORT_COUNT] = [61_000, 4536];

export type ProbedBackend = Pick<EligibleBackend, 'address' | 'port' | 'node' | 'exit' | 'way'> &
  Partial<Pick<EligibleBackend, 'tunnel' | 'fallback' | 'local'>>;

/** Who sends the packets that are injected. */
export interface Origin {
  readonly address: string;
  readonly entry: Entry;
  readonly mtu: number;
}

export interface Attempt {
  readonly number: number;
  /** Closes its socket, and resets whatever it has opened at the backend. */
  end(): Promise<void>;
}

export class Sender {
  readonly #firstPort = randomInt(PORT_COUNT);
  /** How many attempts each backend has had. */
  readonly #counts = new Map<number, number>();
  #nextSendAt = 0;

  constructor(
    private readonly observer: Observer,
    private readonly turn: Turn,
    private readonly probe: Pick<Probe, 'destination'>,
    private readonly backends: readonly ProbedBackend[],
    /** Undefined for the node. */
    readonly client: Origin | undefined,
  ) {}

  /** A SYN or a datagram to the frontend, which the hooks steer to the backend with this index. */
  async request(index: number): Promise<Attempt> {
    const { destination } = this.probe;
    const { client } = this;
    if (client && destination.protocol === 'TCP') return this.syn(index, client, destination);
    const [number, mark] = await this.#begin(index);
    const payload = payloadOf(mark, destination.port === DNS_PORT);
    if (!client) {
      return destination.protocol === 'TCP'
        ? this.#connect(number, mark, this.backends[index]!)
        : this.#sendDatagram(number, payload);
    }
    this.#inject(client, datagram(this.#ends(number, client, destination), payload));
    return { number, end: () => Promise.resolve() };
  }

  async syn(index: number, origin: Origin, destination: AddressPort, size?: number): Promise<Attempt> {
    const [number, mark] = await this.#begin(index);
    const ends = this.#ends(number, origin, destination);
    this.#inject(origin, syn(ends, mark, origin.mtu, size));
    return {
      number,
      end: async () => {
        const seen = this.observer.of(number);
        const mayBeOpen = seen.some(({ event, packet }) => event === 'sent' || packet === 'reply');
        if (mayBeOpen && !seen.some(({ packet }) => packet === 'reset'))
          await this.#reset(origin, ends, mark);
      },
    };
  }

  async echo(index: number, origin: Origin, size: number): Promise<Attempt> {
    const [number, mark] = await this.#begin(index);
    this.#inject(origin, echo(this.#ends(number, origin, this.backends[index]!), mark, size));
    return { number, end: () => Promise.resolve() };
  }

  #connect(number: number, mark: number, backend: ProbedBackend): Attempt {
    // The socket hooks skip a bound socket, so this one goes where they would have sent it.
    const { address, port } = backend.way?.by === 'socket' ? backend : this.probe.destination;
    const fd = addon().connectWithSequence(address, port, mark);
    return {
      number,
      end: async () => {
        closeSync(fd);
        // A socket that got no SYN-ACK sends no reset, although the backend may have answered.
        const last = this.observer
          .of(number)
          .findLast((each) => each.packet === 'request' && each.event === 'sent');
        if (last) await this.#reset({ address: last.source.address, entry: FROM_NODE, mtu: 0 }, last, mark);
      },
    };
  }

  #sendDatagram(number: number, payload: Buffer): Attempt {
    const { address, port } = this.probe.destination;
    // The observer sees whatever would be reported as an error here.
    const socket = createSocket(familyOf(address) === 'IPv4' ? 'udp4' : 'udp6').on('error', () => {});
    socket.connect(port, address, () => socket.send(payload));
    return { number, end: () => new Promise((resolve) => socket.close(resolve)) };
  }

  async #reset(origin: Origin, ends: Ends, mark: number): Promise<void> {
    await this.#pace();
    this.#inject(origin, reset(ends, mark));
  }

  async #begin(index: number): Promise<[number: number, mark: number]> {
    const count = this.#counts.get(index) ?? 0;
    this.#counts.set(index, count + 1);
    await this.#pace();
    this.turn.requireSteering();
    const number = count * ProbeLimit.BACKENDS + index;
    return [number, (this.turn.ticket + number) >>> 0];
  }

  #ends(number: number, { address }: Origin, destination: AddressPort): Ends {
    return { source: { address, port: FIRST_PORT + ((this.#firstPort + number) % PORT_COUNT) }, destination };
  }

  #inject({ entry, address }: Origin, packet: Packet): void {
    this.observer.inject(entry, address, packet);
  }

  async #pace(): Promise<void> {
    const at = Math.max(this.#nextSendAt, performance.now());
    this.#nextSendAt = at + 1000 / PACKETS_PER_SECOND;
    await sleep(at - performance.now());
  }
}
