// Runs `veer probe` on one node, while the nodes of its backends listen for its packets.
import { randomInt } from 'node:crypto';
import { commonFix, withListeners } from '../../cli/probe/diagnose.js';
import { isTunnelled } from '../../cli/probe/forwarding.js';
import type { Heard, Probe } from '../../cli/probe/report.js';
import { messageOf } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import type { Agents } from '../agents.js';
import type { ResolvedQuery } from '../names.js';
import { NodeError, type RemoteCommand } from '../remote-command.js';

/** `veer probe` ends within 10 s. */
const PROBE_TIMEOUT_MS = 15_000;

export type ProbeQuery = Pick<ResolvedQuery, 'node' | 'from' | 'destination'>;

export interface Backend {
  readonly address: string;
  readonly node: string | undefined;
}

/** Without `backends`, the node takes a sample itself. */
export function probeOn(
  agents: Agents,
  { node, from, destination }: ProbeQuery,
  backends: readonly Backend[] = [],
  flags: readonly string[] = [],
): Promise<Probe> {
  const addresses = [...new Set(backends.map(({ address }) => address))];
  const chosen = addresses.length > 0 ? [`--backend=${addresses.join()}`, `--sample=${backends.length}`] : [];
  return agents.json<Probe>(
    node,
    ['probe', `--from=${from}`, ...chosen, ...flags, destination],
    PROBE_TIMEOUT_MS,
  );
}

/** One `veer probe-listen`. It only adds detail, so its failure is kept for a note, and never thrown. */
class Listener {
  problem: string | undefined;
  /** The agent is said to run, and yet it could not be reached. */
  isUnreachable = false;
  #command: RemoteCommand | undefined;

  constructor(readonly node: string) {}

  async start(agents: Agents, ticket: string, timeoutMs: number): Promise<void> {
    await this.#try(async () => {
      this.#command = await agents.start(this.node, ['probe-listen', ticket]);
      await this.#nextLine(this.#command, timeoutMs);
    });
    this.isUnreachable = this.problem !== undefined && this.#command !== undefined;
  }

  async heard(timeoutMs: number): Promise<Heard | undefined> {
    if (this.problem) return undefined;
    this.#command!.closeInput();
    return this.#try(async () => JSON.parse(await this.#nextLine(this.#command!, timeoutMs)) as Heard);
  }

  stop(): void {
    this.#command?.stop();
  }

  async #nextLine(command: RemoteCommand, timeoutMs: number): Promise<string> {
    command.expectWithin(timeoutMs);
    const line = await command.lines.next();
    command.expectWithin(undefined);
    if (!line.done) return line.value;
    throw (await command.failure) ?? new Error('its listener ended early');
  }

  #try<T>(step: () => Promise<T>): Promise<T | undefined> {
    return step().catch((error: unknown) => {
      this.problem = error instanceof NodeError ? error.reason : messageOf(error);
      return undefined;
    });
  }
}

function notesOn(listeners: readonly Listener[]): string[] {
  return [...new Set(listeners.flatMap(({ problem }) => problem ?? []))].map((problem) => {
    const nodes = listeners.filter((each) => each.problem === problem).map(({ node }) => node);
    return `Could not listen on ${listOf(nodes)}: ${problem}.`;
  });
}

/** Silence from a node that the API server cannot reach either is more likely the node's than the network's. */
function withNodesDown(probe: Probe, listeners: readonly Listener[]): Probe {
  const backends = probe.backends.map((backend) => {
    const { node, cause, fix } = backend;
    const isDown =
      cause === 'left_unanswered' && listeners.some((each) => each.node === node && each.isUnreachable);
    return isDown
      ? {
          ...backend,
          fix: `check that ${node} is up, since its agent does not answer either; otherwise ${fix}`,
        }
      : backend;
  });
  return { ...probe, backends, fix: commonFix(backends) };
}

/** A listener gets `patienceMs` to start, and as long to report. */
export async function probeWithListeners(
  agents: Agents,
  query: ProbeQuery,
  backends: readonly Backend[],
  patienceMs: number,
): Promise<Probe> {
  const ticket = `--ticket=${randomInt(2 ** 32)}`;
  const nodes = new Set(backends.flatMap(({ node }) => (node && node !== query.node ? node : [])));
  const listeners = [...nodes].map((node) => new Listener(node));
  try {
    // A listener that started late would miss the request, and report that it never arrived.
    await Promise.all(listeners.map((listener) => listener.start(agents, ticket, patienceMs)));
    const probe = await probeOn(agents, query, backends, [ticket]);
    // Only the backend's node sees the source that a tunnelled request ends up with.
    const needed = listeners.filter(({ node }) =>
      probe.backends.some(
        (backend) => backend.node === node && (backend.cause !== 'none' || isTunnelled(backend)),
      ),
    );
    const heard = new Map<string, Heard>();
    await Promise.all(
      needed.map(async (listener) => {
        const result = await listener.heard(patienceMs);
        if (result) heard.set(listener.node, result);
      }),
    );
    const merged = withNodesDown(withListeners(probe, heard), needed);
    return { ...merged, notes: [...merged.notes, ...notesOn(needed)] };
  } finally {
    for (const listener of listeners) listener.stop();
  }
}
