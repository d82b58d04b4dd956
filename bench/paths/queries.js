// Measures the rate of UDP queries when each one is a new flow, both for conntrack and for veer.
import { setTimeout as sleep } from 'node:timers/promises';
import { rateOf, run } from './client.js';

/** With the source ports, these make 168,000 tuples: fewer than one pod may hold in veer's table, so none is evicted. */
export const QUERY_PORTS = [5300, 5301, 5302, 5303, 5304, 5305];
const QUERIES = 1000;
/** Blocks of source ports, one for each sample, that cover Linux's default range. */
const BLOCKS = 28;
const FIRST_SOURCE_PORT = 32_768;
/** veer forgets a short UDP flow after 30 s. */
const FORGOTTEN_MS = 35_000;

export async function queryRate({ tools, contender, client, to }) {
  const history = (contender.queryTimes ??= []);
  const sample = history.length;
  const lastUse = history[sample - BLOCKS * QUERY_PORTS.length];
  if (lastUse) await sleep(Math.max(0, lastUse + FORGOTTEN_MS - performance.now()));
  const port = QUERY_PORTS[Math.floor(sample / BLOCKS) % QUERY_PORTS.length];
  const firstSourcePort = FIRST_SOURCE_PORT + (sample % BLOCKS) * QUERIES;
  const result = await run(client, [tools.connections, 'queries', ...to(port), firstSourcePort, QUERIES]);
  history.push(performance.now());
  // All namespaces share one conntrack hash table, so one contender's entries would slow the others' lookups.
  for (const node of contender.nodes) await node.exec(['conntrack', '-F']);
  return rateOf(result, contender);
}
