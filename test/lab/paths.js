// Checks a table of paths with real sockets.
import assert from 'node:assert/strict';
import { outcomeOf } from './client.js';
import { assertDropped } from './drops.js';

/** An answer would come within milliseconds, so this is enough to call a probe silent. */
const DROP_TIMEOUT = 400;

async function mismatch(
  { from, to, port, reaches, seenAs, droppedBy, service, ...options },
  family,
  protocol,
) {
  const expected = reaches.name ?? reaches;
  const timeout = expected === 'dropped' ? DROP_TIMEOUT : undefined;
  const probe = () => from.probe(to[family], port, { protocol, timeout, ...options });
  const label = `${from.name} to ${to[family]} ${protocol}/${port}`;
  if (droppedBy) {
    const flow = { family: Number(family), protocol, service: service?.fullName };
    return assertDropped(label, droppedBy, flow, probe).catch(({ message }) => message);
  }
  const result = await probe();
  const problem = (text) => `${label}: ${text}`;
  if (outcomeOf(result) !== expected) return problem(`${outcomeOf(result)}, not ${expected}`);
  if (!result.backend) return undefined;
  if (result.peer !== to[family] || result.peerPort !== port) {
    return problem(`answered from ${result.peer} port ${result.peerPort}`);
  }
  if (seenAs && result.source !== seenAs[family])
    return problem(`seen as ${result.source}, not ${seenAs[family]}`);
}

/**
 * Probes every path at once, over TCP and UDP in each family of `to`, and fails with all that went wrong.
 * A path is `{ from, to, port, reaches, seenAs }` and any probe options; `reaches` is a host or a failure.
 * A path that is 'dropped' names its dropper as `droppedBy` (see drops.js), and may name its `service`.
 */
export async function assertPaths(paths, { protocols = ['tcp', 'udp'] } = {}) {
  const probes = paths.flatMap((path) =>
    Object.keys(path.to).flatMap((family) => protocols.map((protocol) => mismatch(path, family, protocol))),
  );
  assert.ok(probes.length > 0, 'no path to probe');
  const problems = (await Promise.all(probes)).filter(Boolean);
  assert.ok(
    problems.length === 0,
    `${problems.length} of ${probes.length} probes failed:\n${problems.join('\n')}`,
  );
  return probes.length;
}
