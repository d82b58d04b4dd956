// The sockets on which agents exchange hellos, and the hellos' format.
//
// Hellos and answers both go from an ephemeral port to the tunnel's port, as the programs' packets do. So a
// stateful firewall never takes an answer for a reply, and each direction has to be open by itself.

import { createSocket, type Socket } from 'node:dgram';
import { tunnelHeader, TunnelKind, TunnelLimit } from '../../layout/layout.generated.js';
import { addon } from '../../native/addon.js';
import { canonicalAddress, familyOf } from '../../support/address.js';
import { codeOf } from '../../support/errors.js';

/** The IP and UDP headers. */
const HEADER_BYTES = { IPv4: 28, IPv6: 48 };
/** The sender's path MTU follows the header, and then the padding. */
const MTU_AT = tunnelHeader.size;
const MIN_BYTES = MTU_AT + 2;
const MAX_LENGTH = 0xffff;
const MAX_QUEUED = 256;
const KINDS: readonly number[] = [TunnelKind.HELLO, TunnelKind.ANSWER, TunnelKind.ECHO];

export interface Hello {
  readonly kind: number;
  readonly id: number;
  /** In hexadecimal. */
  readonly token: string;
  /** Of the whole IP packet. A hello is never shorter than its fields. */
  readonly length: number;
  readonly mtu: number;
}

export function encodeHello({ kind, id, token, length, mtu }: Hello, headerBytes: number): Buffer {
  const datagram = Buffer.alloc(Math.max(length - headerBytes, MIN_BYTES));
  tunnelHeader.store(datagram, 0, { magic: TunnelLimit.MAGIC, kind, id, token: Buffer.from(token, 'hex') });
  datagram.writeUInt16BE(mtu, MTU_AT);
  return datagram;
}

export function decodeHello(datagram: Buffer, headerBytes: number): Hello | undefined {
  if (datagram.length < MIN_BYTES) return undefined;
  const { magic, kind, id, token } = tunnelHeader.read(datagram, 0);
  if (magic !== TunnelLimit.MAGIC || !KINDS.includes(kind)) return undefined;
  const length = datagram.length + headerBytes;
  return { kind, id, token: token.toString('hex'), length, mtu: datagram.readUInt16BE(MTU_AT) };
}

/** The two sockets at one of this Node's addresses. */
export class HelloSockets {
  readonly #headerBytes: number;

  private constructor(
    readonly address: string,
    private readonly port: number,
    private readonly listener: Socket,
    private readonly sender: Socket,
  ) {
    this.#headerBytes = HEADER_BYTES[familyOf(address)];
  }

  static open(address: string, port: number, onHello: (from: string, hello: Hello) => void): HelloSockets {
    const type = familyOf(address) === 'IPv4' ? 'udp4' : 'udp6';
    const sockets = new HelloSockets(address, port, createSocket(type), createSocket(type));
    const { listener, sender } = sockets;
    // A failure to bind throws below. A later error concerns one datagram, and shows as a missing answer.
    for (const socket of [listener, sender]) socket.on('error', () => {});
    listener.on('message', (datagram, from) => {
      const hello = decodeHello(datagram, sockets.#headerBytes);
      if (hello) onHello(canonicalAddress(from.address) ?? '', hello);
    });
    try {
      sender.bind({ fd: addon().openUnfragmented(address) });
      // The programs verify whatever has the magic number, so nobody else can crowd the hellos out.
      listener.bind({ fd: addon().openFiltered(address, port, TunnelLimit.MAGIC) });
    } catch (error) {
      sockets.close();
      throw error;
    }
    return sockets;
  }

  /** `onSent` gets the errno name if this node refused the datagram. */
  send(to: string, hello: Hello, onSent?: (failure: string | undefined) => void): void {
    if (this.sender.getSendQueueCount() >= MAX_QUEUED) return;
    this.sender.send(encodeHello(hello, this.#headerBytes), this.port, to, (error) =>
      onSent?.(codeOf(error)),
    );
  }

  /** 0 without a route. */
  routeMtu(to: string): number {
    try {
      return Math.min(addon().routeMtu(this.address, to), MAX_LENGTH);
    } catch {
      return 0;
    }
  }

  close(): void {
    this.listener.close();
    this.sender.close();
  }
}
