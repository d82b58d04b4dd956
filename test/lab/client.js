// The client side of a probe: TCP, SCTP and UDP exchanges with the lab's backends.
import { randomBytes } from 'node:crypto';
import { EventEmitter } from 'node:events';
import { familyOf } from './addresses.js';
import { parseGreeting, unmapped } from './backend.js';
import { tcpSocket, udpSocket } from './sockets.js';

/** Long enough that a busy machine is not taken for a drop. Pass a shorter one where a drop is expected. */
const TIMEOUT = 3000;
/** Leaves room for random bytes after the longest greeting. */
const DATAGRAM_SIZE = 96;
const FAILURES = {
  ECONNREFUSED: 'refused',
  ECONNRESET: 'reset',
  EPIPE: 'reset',
  EHOSTUNREACH: 'unreachable',
  ENETUNREACH: 'unreachable',
  ETIMEDOUT: 'dropped',
  // A local sender is told when its own node's firewall or socket hook drops the packet.
  EPERM: 'dropped',
};

/** Exchanges with a backend over one socket, one exchange at a time. */
class Connection {
  /** The result of the first exchange. */
  first;
  /** What ended or disturbed the socket. */
  failure;
  #events = new EventEmitter();

  constructor(host, socket, options) {
    this.host = host;
    this.socket = socket;
    this.options = options;
    socket.on('error', (error) => this.fail(error));
  }

  fail(error) {
    this.failure ??= FAILURES[error.code] ?? error.code;
    this.progress();
  }

  progress() {
    this.#events.emit('progress');
  }

  /** Resolves to what `outcome` returns once it returns anything, or else to a failure. */
  wait(outcome, timeout = TIMEOUT) {
    return new Promise((resolve) => {
      const finish = (result) => {
        clearTimeout(timer);
        this.#events.off('progress', poll);
        resolve(result);
      };
      const poll = () => {
        const result = outcome() ?? this.failure;
        if (result) finish(result);
      };
      // Timers run before I/O, so after a stall an answer may be waiting to be read.
      const timer = setTimeout(() => setImmediate(finish, 'dropped'), timeout);
      this.#events.on('progress', poll);
      poll();
    });
  }

  close() {
    this.host.release(this.socket);
  }
}

class TcpConnection extends Connection {
  #answer;
  #received = [];
  #missing = 0;

  constructor(host, address, port, options) {
    super(host, tcpSocket(host, address, port, options), options);
    this.socket.on('data', (chunk) => this.#receive(chunk)).on('end', () => this.fail({ code: 'closed' }));
  }

  #receive(chunk) {
    this.#received.push(chunk);
    if (this.#answer) this.#missing -= chunk.length;
    else if (chunk.includes('\n')) {
      const { remoteAddress, remotePort, localPort } = this.socket;
      const line = String(Buffer.concat(this.#received.splice(0))).trimEnd();
      this.#answer = {
        ...parseGreeting(line),
        peer: unmapped(remoteAddress),
        peerPort: remotePort,
        localPort,
      };
    }
    this.progress();
  }

  /** Sends `size` bytes and compares the echo. */
  async check(options) {
    const { size = 16, timeout } = { ...this.options, ...options };
    const answer = await this.wait(() => this.#answer, timeout);
    if (typeof answer === 'string' || this.failure) return this.failure ?? answer;
    const payload = randomBytes(size);
    // The echo of an earlier check that timed out comes first.
    this.#missing += size;
    this.socket.write(payload);
    return this.wait(() => {
      if (this.#missing > 0) return undefined;
      const echo = Buffer.concat(this.#received.splice(0));
      return echo.subarray(echo.length - size).equals(payload) ? answer : 'corrupted';
    }, timeout);
  }

  /** Ends with a FIN and waits for the backend's. With `reset`, or after a failure, it ends at once. */
  async close({ reset = false } = {}) {
    if (this.#answer && !this.failure && !this.socket.destroyed) {
      if (reset) this.socket.resetAndDestroy();
      else {
        this.socket.end();
        await this.wait(() => undefined, this.options.timeout);
      }
    }
    super.close();
  }
}

class UdpConnection extends Connection {
  #replies = [];
  #unanswered = 0;
  #destination;
  #connecting;

  constructor(host, address, port, options) {
    super(host, udpSocket(host, familyOf(address), options), options);
    this.socket.on('message', (message, from) => {
      this.#replies.push({ message, from });
      this.progress();
    });
    const { connected = true } = options;
    this.#destination = connected ? [] : [port, address];
    if (connected) this.#connecting = new Promise((resolve) => this.socket.connect(port, address, resolve));
  }

  /** Sends one datagram of `size` bytes, without retries. A socket error is reported once. */
  async check(options) {
    const { size = DATAGRAM_SIZE, timeout } = { ...this.options, ...options };
    const error = await this.#connecting;
    if (error) return FAILURES[error.code] ?? error.code;
    const payload = randomBytes(size);
    this.#replies = [];
    // The node's own firewall gives EPERM whether it drops or rejects. Only a rejection is followed by an error.
    const sent = (failed) => failed && failed.code !== 'EPERM' && this.fail(failed);
    this.socket.send(payload, ...this.#destination, sent);
    const result = await this.wait(() => this.#answerTo(payload), timeout);
    if (result === 'dropped') this.#unanswered++;
    this.failure = undefined;
    return result;
  }

  #answerTo(payload) {
    for (const { message, from } of this.#replies.splice(0)) {
      const end = message.indexOf('\n');
      if (end > 0 && message.subarray(end + 1).equals(payload.subarray(end + 1))) {
        const seen = {
          peer: unmapped(from.address),
          peerPort: from.port,
          localPort: this.socket.address().port,
        };
        return { ...parseGreeting(message.toString('utf8', 0, end)), ...seen };
      }
      if (this.#unanswered === 0) return 'corrupted';
      this.#unanswered--;
    }
  }
}

/** Opens a connection, or a UDP flow, and makes the first exchange. */
export async function connect(host, address, port, options = {}) {
  const Kind = { tcp: TcpConnection, sctp: TcpConnection, udp: UdpConnection }[
    (options.protocol ?? 'tcp').toLowerCase()
  ];
  const connection = new Kind(host, address, port, options);
  connection.first = await connection.check();
  return connection;
}

export async function probe(host, address, port, options = {}) {
  const connection = await connect(host, address, port, options);
  await connection.close({ reset: options.reset || typeof connection.first === 'string' });
  return connection.first;
}

/** The backend's name, or the failure. */
export const outcomeOf = (result) => result.backend ?? result;
