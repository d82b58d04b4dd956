// Finds out whether full-size packets pass between the client and a backend that answers small ones.
//
// Large SYNs test the way there, under the same rules as a connection. Echo requests then test the way back, which
// nothing else can make a backend use, and are all that there is for UDP. Only the SYNs can take veer's tunnel.
import { routeTo } from '../../node/netlink/routes.js';
import { FROM_NODE } from './entry.js';
import { answerIn, dropIn } from './journey.js';
import type { Observer } from './observer.js';
import { tcpOverhead } from './packets.js';
import type { Observation, Probe, SizeCheck } from './report.js';
import type { Attempt, Origin, ProbedBackend, Sender } from './sender.js';

const SMALLEST = 100;
/** Injected frames cannot be much longer. */
const LARGEST = 9216;
const SIZES_PER_ROUND = 11;
/** With SIZES_PER_ROUND, this keeps two searches within a backend's share of the attempts. */
const MAX_ROUNDS = 7;
const SHORTEST_WAIT_MS = 250;

interface Test {
  send(size: number): Promise<Attempt>;
  answerTo(attempt: Attempt): Observation | undefined;
  readonly waitMs: number;
}

const waitFor = (roundTripMs: number): number => Math.max(SHORTEST_WAIT_MS, 4 * roundTripMs);

const fullSize = ({ mtu, address }: Origin, { mss = Infinity }: Observation): number =>
  Math.min(LARGEST, mtu, mss + tcpOverhead(address));

/** Sizes between the two, evenly spread. */
function between(low: number, high: number): number[] {
  const step = Math.max(1, (high - low) / (SIZES_PER_ROUND + 1));
  const sizes = Array.from({ length: SIZES_PER_ROUND }, (_, index) => Math.round(low + step * (index + 1)));
  return sizes.filter((size) => size < high);
}

export class SizeChecker {
  /** What the first search found. Backends mostly share a path, so the others wait for it and try that first. */
  #firstSearch: Promise<number> | undefined;

  constructor(
    private readonly probe: Pick<Probe, 'source' | 'destination'>,
    private readonly sender: Sender,
    private readonly observer: Observer,
    /** On the clock of performance.now(). */
    private readonly deadline: number,
  ) {}

  async check(
    index: number,
    backend: ProbedBackend,
    answer: Observation,
    roundTripMs: number,
  ): Promise<SizeCheck | undefined> {
    const { source, destination } = this.probe;
    const origin = await this.#originFor(backend);
    if (!origin || backend.exit.to === 'host' || backend.address === source.address) return undefined;
    const testOf = (called: string, send: Test['send']): Test => ({
      send,
      waitMs: waitFor(roundTripMs),
      answerTo: (attempt) => this.#answerTo(attempt, called),
    });
    const full = fullSize(origin, answer);
    const called = source.arrival === 'pod' ? destination : backend;
    const bySyn = testOf(called.address, (size) => this.sender.syn(index, origin, called, size));
    const there = destination.protocol === 'TCP' ? await this.#measure(bySyn, full) : undefined;
    if (there && there.largest < there.expected) return { ...there, loses: 'requests' };
    const byEcho = testOf(backend.address, (size) => this.sender.echo(index, origin, size));
    const both = await this.#measure(byEcho, there?.expected ?? full);
    if (!both) return there && { ...there, isOneWay: true };
    return both.largest === both.expected ? both : { ...both, loses: there ? 'replies' : 'either' };
  }

  /**
   * The node's own packets would take the CNI's way, so these SYNs come from the outside client. An ICMP error about
   * them returns by their flow, which keeps it from that client like any reply.
   */
  async checkTunnel(index: number, answer: Observation, roundTripMs: number): Promise<SizeCheck | undefined> {
    const { source, destination } = this.probe;
    const { client } = this.sender;
    if (!client || destination.protocol !== 'TCP') return undefined;
    const bySyn: Test = {
      send: (size) => this.sender.syn(index, client, destination, size),
      waitMs: waitFor(roundTripMs),
      answerTo: ({ number }) => answerIn(this.observer.of(number), source, destination.address),
    };
    const there = await this.#measure(bySyn, fullSize(client, answer));
    if (!there) return undefined;
    return there.largest < there.expected ? { ...there, loses: 'requests' } : { ...there, isOneWay: true };
  }

  /** Whether the backend answers a small echo request, which shows that the way between the nodes is open. */
  async answersEcho(index: number, backend: ProbedBackend): Promise<boolean> {
    const origin = await this.#originFor(backend);
    if (!origin) return false;
    const attempt = await this.sender.echo(index, origin, SMALLEST);
    return this.observer.until(
      () => this.#answerTo(attempt, backend.address)?.packet === 'reply',
      SHORTEST_WAIT_MS,
    );
  }

  #answerTo({ number }: Attempt, called: string): Observation | undefined {
    const { source } = this.probe;
    const journey = this.observer.of(number);
    // The node's packets go past conntrack here, so its firewall may drop their answers.
    return source.arrival === 'pod'
      ? answerIn(journey, source, called)
      : journey.find(({ packet }) => packet !== 'request');
  }

  /** An outside address must get no ICMP error, so the node sends in its place. */
  async #originFor({ address }: ProbedBackend): Promise<Origin | undefined> {
    if (this.probe.source.arrival === 'pod') return this.sender.client;
    const route = await routeTo(address);
    const device = route && this.observer.devices.byIndex.get(route.ifindex);
    return device && route.source
      ? { address: route.source, entry: FROM_NODE, mtu: route.mtu ?? device.mtu }
      : undefined;
  }

  /** Undefined if not even the smallest packet of this kind is answered. */
  async #measure(test: Test, full: number): Promise<SizeCheck | undefined> {
    const tried: { size: number; attempt: Attempt }[] = [];
    const answers = () => tried.map(({ size, attempt }) => ({ size, answer: test.answerTo(attempt) }));
    // A client that is told of a smaller MTU uses it, so that is no fault.
    const expected = () => Math.min(full, ...answers().map(({ answer }) => answer?.error?.mtu || full));
    const largest = () =>
      Math.max(0, ...answers().map(({ size, answer }) => (answer && !answer.error ? size : 0)));
    const lowestLost = () => Math.min(...tried.map(({ size }) => size).filter((size) => size > largest()));
    let rounds = 0;
    const mayGoOn = () =>
      largest() < expected() && rounds < MAX_ROUNDS && performance.now() + test.waitMs < this.deadline;
    // Each round tries the full size again, so that a packet lost by chance is not taken for a black hole.
    const round = async (sizes: readonly number[]) => {
      const [before, first] = [expected(), tried.length];
      for (const size of new Set([before, ...sizes])) tried.push({ size, attempt: await test.send(size) });
      await this.observer.until(() => largest() >= before || expected() < before, test.waitMs);
      for (const { attempt } of tried.slice(first)) await attempt.end();
      rounds++;
    };

    while (mayGoOn() && !tried.some(({ size }) => size === expected())) await round([]);
    if (mayGoOn()) await round([SMALLEST]);
    if (largest() === 0) return undefined;
    if (largest() >= expected()) return { expected: expected(), largest: expected() };
    const search = async (hint: number | undefined) => {
      if (hint && hint < expected() && mayGoOn()) await round([hint, hint + 1]);
      while (mayGoOn() && lowestLost() > largest() + 1) await round(between(largest(), lowestLost()));
      return largest();
    };
    await (this.#firstSearch ? this.#firstSearch.then(search) : (this.#firstSearch = search(undefined)));
    const journey = this.observer.of(tried.findLast(({ size }) => size === expected())?.attempt.number ?? -1);
    const dropped = dropIn(journey, 'answer') ?? dropIn(journey, 'request');
    return { expected: expected(), largest: Math.min(largest(), expected()), dropped };
  }
}
