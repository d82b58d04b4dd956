// The faults that the cases of probe and check make. Each lasts until the end of the test `t`.
import { lab } from './cluster.js';

/** `chains` is the body of an nftables table. */
export async function addRules(t, host, family, chains) {
  await host.exec(['nft', '--file=-'], { input: `table ${family} fault {\n${chains}\n}` });
  t.after(() => host.exec(['nft', `delete table ${family} fault`]));
}

/** The switch drops what these nodes send and `match` selects, so no node sees the drop. */
export function dropOnTheWire(t, senders, match = 'udp dport 8472') {
  const chain = ({ name }) =>
    `chain ${name} { type filter hook ingress device ${name} priority 0; ${match} drop; }`;
  return addRules(t, lab.switch, 'netdev', senders.map(chain).join('\n'));
}
