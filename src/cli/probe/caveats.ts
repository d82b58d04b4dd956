// What a probe's result does not show, so that a pass is not taken for more than it is.
import { groupBy } from '../../support/group.js';
import { listOf } from '../../support/words.js';
import type { Explanation } from '../explain/explain.js';
import { FALLBACKS } from '../explain/forwarding.js';
import type { Devices } from './devices.js';
import { isTunnelled } from './forwarding.js';
import type { Trial } from './report.js';

const addressesOf = (trials: readonly Trial[]): string => listOf(trials.map(({ address }) => address));

function caveatsOnTunnel(trials: readonly Trial[], isTcp: boolean): string[] {
  const why = ({ forwarding, node = "the backend's node" }: Trial): string =>
    forwarding?.fallback ? FALLBACKS[forwarding.fallback](node) : '';
  const caveats = groupBy(trials.filter(why), why).map(
    (alike) => `The flow to ${addressesOf(alike)} was masqueraded, because ${why(alike[0])}.`,
  );
  const answered = trials.filter((trial) => isTunnelled(trial) && trial.milliseconds !== undefined);
  if (answered.some(({ forwarding }) => forwarding?.by === 'direct')) {
    caveats.push(
      "A probe's replies return through the tunnel. Real ones go straight from the backend's node to the client," +
        ' and that way was not tested: a network that checks source addresses drops them.',
    );
  }
  if (answered.some(({ size }) => size?.isOneWay))
    caveats.push('Through the tunnel, large packets were tested only on the way there.');
  if (answered.length > 0 && !isTcp) caveats.push('Through the tunnel, large datagrams were not tested.');
  return caveats;
}

export function caveatsOn(
  { source, destination, frontend }: Explanation,
  trials: readonly Trial[],
  { owners }: Devices,
): string[] {
  const caveats = caveatsOnTunnel(trials, destination.protocol === 'TCP');
  const oneWay = trials.filter((trial) => trial.size?.isOneWay && !isTunnelled(trial));
  if (oneWay.length > 0)
    caveats.push(
      `No echo request was answered by ${addressesOf(oneWay)}, so large packets were tested only on the way there.`,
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
