// Runs `veer probe` on one node, while the nodes of its backends listen for its packets.
import { randomInt } from 'node:crypto';
import { withListeners } from '../../cli/probe/diagnose.js';
import type { Heard, Probe } from '../../cli/probe/report.js';
import { messageOf } from '../../support/errors.js';
import { listOf } from '../../support/words.js';
import type { Agents } from '../agents.js';
import type { ResolvedQuery } from '../names.js';
import { NodeError } from '../remote-command.js';

/** A listener only adds detail, so a slow one must not hold up the answer for long. */
const LISTENER_START_MS = 3000;
const LISTENER_END_MS = 1500;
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

/** Resolves once the node listens, to a function that ends the listener and gives what it heard. */
async function listen(agents: Agents, node: string, ticket: string): Promise<() => Promise<Heard>> {
  const command = await agents.start(node, ['probe-listen', ticket]);
  const nextLine = async (timeoutMs: number): Promise<string> => {
    command.expectWithin(timeoutMs);
    const line = await command.lines.next();
    command.expectWithin(undefined);
    if (!line.done) return line.value;
    throw (await command.failure) ?? new NodeError(node, 'its listener ended early', 'run this again');
  };
  await nextLine(LISTENER_START_MS);
  return async () => {
    command.closeInput();
    return JSON.parse(await nextLine(LISTENER_END_MS)) as Heard;
  };
}

export async function probeWithListeners(
  agents: Agents,
  query: ProbeQuery,
  backends: readonly Backend[],
): Promise<Probe> {
  const ticket = `--ticket=${randomInt(1, 2 ** 32)}`;
  const nodes = [...new Set(backends.flatMap(({ node }) => (node && node !== query.node ? node : [])))];
  const heard = new Map<string, Heard>();
  const deaf = new Map<string, string[]>();
  const giveUp = (node: string, error: unknown): undefined => {
    const reason = error instanceof NodeError ? error.reason : messageOf(error);
    deaf.set(reason, [...(deaf.get(reason) ?? []), node]);
  };
  const listeners = await Promise.all(
    nodes.map(async (node) => ({
      node,
      end: await listen(agents, node, ticket).catch((error) => giveUp(node, error)),
    })),
  );
  const probe = await probeOn(agents, query, backends, [ticket]).finally(() =>
    Promise.all(
      listeners.map(async ({ node, end }) =>
        end?.().then(
          (result) => heard.set(node, result),
          (error) => giveUp(node, error),
        ),
      ),
    ),
  );
  const merged = withListeners(probe, heard);
  const notes = [...deaf].map(([reason, some]) => `Could not listen on ${listOf(some.sort())}: ${reason}.`);
  return { ...merged, notes: [...merged.notes, ...notes] };
}
