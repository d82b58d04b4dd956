// A dropper (see test/lab/drops.js) that reads the counters of one iptables chain.
import { countedBy } from '../../lab/drops.js';
import { iptablesOf } from './fixtures/install.js';

const sumOf = (text, pattern) =>
  [...text.matchAll(pattern)].reduce((sum, [, packets]) => sum + Number(packets), 0);

/** The DROP rules of an iptables chain, and its policy if that is DROP. */
export const byIptables = (node, chain, { backend = 'nft', table = 'filter' } = {}) =>
  countedBy(`${table} ${chain} of iptables-${backend} on ${node.name}`, async ({ family }) => {
    const { stdout } = await node.exec([iptablesOf(family, backend), '--wait', '-t', table, '-nvxL', chain]);
    return sumOf(stdout, /policy DROP (\d+) packets/g) + sumOf(stdout, /^ *(\d+) +\d+ DROP/gm);
  });
