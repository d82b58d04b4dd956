// What a probe's result does not show, so that a pass is not taken for more than it is.
import { listOf } from '../../support/words.js';
import type { Explanation } from '../explain/explain.js';
import type { Devices } from './devices.js';
import type { Trial } from './report.js';

export function caveatsOn(
  { source, destination, frontend }: Explanation,
  trials: readonly Trial[],
  { owners }: Devices,
): string[] {
  const caveats = [];
  const oneWay = trials.flatMap(({ address, size }) => (size?.isOneWay ? address : []));
  if (oneWay.length > 0)
    caveats.push(
      `No echo request was answered by ${listOf(oneWay)}, so large packets were tested only on the way there.`,
    );
  if (source.arrival !== 'uplink') return caveats;
  caveats.push(
    `The probe began and ended at ${source.device}, where this node's route to ${source.address} leads.` +
      ' It does not show that the client can be reached from there.',
  );
  const owner = owners.get(destination.address);
  if (owner && owner.name !== source.device && owner.role !== 'loopback' && owner.kind !== 'dummy') {
    caveats.push(
      `${destination.address} is on ${owner.name}. If the client arrives there, its replies still leave by ${source.device},` +
        ` which fails behind NAT or under strict rp_filter. Then add a route to it by ${owner.name}.`,
    );
  }
  if (frontend?.policy === 'Local' && frontend.kind !== 'clusterIP')
    caveats.push('externalTrafficPolicy is Local, so a node without an endpoint drops this connection.');
  return caveats;
}
