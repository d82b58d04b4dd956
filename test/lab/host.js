// The network namespace that every node, pod and router of the lab is built on.
import { closeSync, openSync, readFileSync, writeFileSync } from 'node:fs';
import http from 'node:http';
import { text } from 'node:stream/consumers';
import { serve } from './backend.js';
import { connect, outcomeOf, probe } from './client.js';
import { startLoad } from './load.js';
import { exec, Process } from './process.js';
import './sandbox.js';
import { tcpSocket } from './sockets.js';
import { syscall } from './syscalls.js';
import { until } from './wait.js';

const HOME = openSync('/proc/self/ns/net', 'r');

/** A new namespace inherits some of these from the machine; the rest make it quick and predictable. */
const SYSCTLS = {
  'net/ipv4/ip_forward': 0,
  'net/ipv4/conf/all/rp_filter': 0,
  'net/ipv4/conf/default/rp_filter': 0,
  'net/ipv4/icmp_ratemask': 0,
  'net/ipv6/icmp/ratelimit': 0,
  'net/ipv6/conf/all/accept_dad': 0,
  'net/ipv6/conf/default/accept_dad': 0,
  'net/ipv6/conf/default/accept_ra': 0,
};

/** A line of /proc/net/if_inet6 whose flags, the fifth field, have IFA_F_TENTATIVE (0x40). */
const TENTATIVE_ADDRESS = /^(\S+ ){4}[4-7c-f]. /m;

const sysctlPath = (key) => `/proc/sys/${key.includes('/') ? key : key.replaceAll('.', '/')}`;

/** A network namespace, with the sockets and processes that the lab keeps in it. */
export class Host {
  /** Its main address in each family, as `{ 4, 6 }`. */
  ip = {};
  closed = false;
  #fd;
  #sockets = new Set();
  #processes = new Set();

  constructor(name) {
    this.name = name;
    this.netns = `/run/netns/${name}`;
  }

  /** Makes the namespace. With `existing`, the name is given to the sandbox's own. */
  async create({ existing = false } = {}) {
    await exec(['ip', 'netns', ...(existing ? ['attach', this.name, process.pid] : ['add', this.name])]);
    this.#fd = openSync(this.netns, 'r');
    for (const [key, value] of Object.entries(SYSCTLS)) this.sysctl(key, value);
    await this.configure('link set lo up');
    return this;
  }

  /** Calls a synchronous function with this thread in the namespace. Sockets and children made there stay. */
  within(action) {
    if (this.closed) throw new Error(`${this.name} has been removed`);
    syscall('setns', this.#fd);
    try {
      return action();
    } finally {
      syscall('setns', HOME);
    }
  }

  exec(argv, options) {
    return this.within(() => exec(argv, options));
  }

  spawn(argv, options) {
    const child = this.within(() => new Process(argv, options));
    this.#processes.add(child);
    child.exited.then(() => this.#processes.delete(child));
    return child;
  }

  /** Runs `ip` commands in one batch. */
  async configure(...commands) {
    await this.exec(['ip', '-batch', '-'], { input: `${commands.flat(Infinity).join('\n')}\n` });
    await this.addressesReady();
  }

  /** Even with DAD off, a new IPv6 address is tentative and has no local route until a kernel thread gets to it. */
  addressesReady() {
    const list = () => this.within(() => readFileSync('/proc/thread-self/net/if_inet6', 'utf8'));
    return until(`the addresses of ${this.name}`, () => this.closed || !TENTATIVE_ADDRESS.test(list()), {
      interval: 1,
    });
  }

  /** Reads or writes a sysctl of this namespace. Write the key with slashes if a device name has a dot. */
  sysctl(key, value) {
    const path = sysctlPath(key);
    if (!path.startsWith('/proc/sys/net/'))
      throw new Error(`${key} is machine-wide; the lab leaves it alone`);
    if (value === undefined) return this.within(() => readFileSync(path, 'utf8').trim());
    this.within(() => writeFileSync(path, String(value)));
  }

  /** The devices, as `ip -json -details link` describes them. */
  async links() {
    return JSON.parse((await this.exec(['ip', '-json', '-details', 'link'])).stdout);
  }

  /** Switches checksum offload, and with it segmentation offload, on every device. */
  async setOffload(on) {
    const state = on ? 'on' : 'off';
    for (const { ifname, linkinfo } of await this.links()) {
      if (!linkinfo) continue;
      const receive = linkinfo.info_kind === 'veth' ? ['rx', state] : [];
      await this.exec(['ethtool', '-K', ifname, 'tx', state, ...receive]);
    }
  }

  serve(port, options) {
    return serve(this, port, options);
  }

  probe(address, port, options) {
    return probe(this, address, port, options);
  }

  /** The distinct outcomes of `count` probes, sorted: backend names and failures. */
  async reach(address, port, { count = 1, ...options } = {}) {
    const results = await Promise.all(
      Array.from({ length: count }, () => this.probe(address, port, options)),
    );
    return [...new Set(results.map(outcomeOf))].sort();
  }

  connect(address, port, options) {
    return connect(this, address, port, options);
  }

  load(address, port, options) {
    return startLoad(this, address, port, options);
  }

  /** An HTTP GET, resolving to `{ status, headers, body }`. */
  async get(address, port, path = '/', { timeout = 10_000, headers } = {}) {
    const createConnection = () => tcpSocket(this, address, port);
    const request = {
      host: address,
      port,
      path,
      headers,
      createConnection,
      signal: AbortSignal.timeout(timeout),
    };
    const response = await new Promise((resolve, reject) => http.get(request, resolve).on('error', reject));
    return { status: response.statusCode, headers: response.headers, body: await text(response) };
  }

  /** Has a socket or server closed when the host goes, since it would keep the namespace alive. */
  own(socket) {
    this.#sockets.add(socket);
    return socket.once('close', () => this.#sockets.delete(socket));
  }

  release(socket) {
    if (!this.#sockets.delete(socket)) return;
    if (socket.destroy) socket.destroy();
    else socket.close();
  }

  async destroy() {
    if (this.closed || this.#fd === undefined) return;
    this.closed = true;
    for (const socket of this.#sockets) this.release(socket);
    await Promise.all([...this.#processes].map((child) => child.kill()));
    closeSync(this.#fd);
    await exec(['ip', 'netns', 'delete', this.name]);
  }
}
