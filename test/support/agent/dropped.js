// Checks that one probe or exchange is dropped, by silence and by the counters of a dropper (see test/lab/drops.js).
import { assertDropped, droppedByRules } from '../../lab/drops.js';
import { familyOf, SERVICE_CIDR } from '../../lab/index.js';
import { combinations, each } from '../concurrency.js';

/** An answer would come within milliseconds. */
const SILENCE_MS = 400;

/**
 * Takes the options of a probe. `after` is a promise for the moment to send at: a test of a time limit starts its timer
 * first, so that reading the counters does not add to the limit.
 */
export function assertProbeDropped(
  dropper,
  client,
  address,
  port,
  { protocol = 'tcp', after, ...options } = {},
) {
  const probe = async () => {
    await after;
    return client.probe(address, port, { protocol, timeout: SILENCE_MS, ...options });
  };
  const label = `${client.name} to ${address} ${protocol}/${port}`;
  return assertDropped(label, dropper, { family: familyOf(address), protocol }, probe);
}

/** Probes over TCP and UDP in each family of `to`. */
export const assertPathDropped = (dropper, client, to, port, options) =>
  each(combinations(Object.values(to), ['tcp', 'udp']), ([address, protocol]) =>
    assertProbeDropped(dropper, client, address, port, { protocol, ...options }),
  );

/** The next exchange of an open connection or UDP flow is dropped. */
export function assertExchangeDropped(dropper, connection, { timeout = SILENCE_MS, after } = {}) {
  const { host, first, options } = connection;
  const flow = { family: familyOf(first.peer), protocol: options.protocol ?? 'tcp' };
  const label = `${host.name}'s open ${flow.protocol} flow to ${first.peer}`;
  return assertDropped(label, dropper, flow, async () => {
    await after;
    return connection.check({ timeout });
  });
}

/** The dropper of packets to cluster IPs that no proxy has translated: they end at the nodes' default gateway. */
export async function lostAtGateway(lab) {
  const gateway = lab.flavour === 'vxlan' ? lab.nat : lab.rtr;
  const input = `table inet lost
    delete table inet lost
    table inet lost {
      chain prerouting {
        type filter hook prerouting priority 0;
        ip daddr ${SERVICE_CIDR[4]} counter
        ip6 daddr ${SERVICE_CIDR[6]} counter
      }
    }\n`;
  await gateway.exec(['nft', '-f', '-'], { input });
  return droppedByRules(gateway, 'inet lost');
}
