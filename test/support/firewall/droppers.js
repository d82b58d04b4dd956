// Droppers (see test/lab/drops.js) that read the counters of one netfilter chain.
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

/** The rules that say `counter` in a chain such as "inet host input", for a table that is too long to list. */
export const byNftChain = (node, chain) =>
  countedBy(`${chain} on ${node.name}`, async () => {
    const { stdout } = await node.exec(['nft', `list chain ${chain}`]);
    return sumOf(stdout, /counter packets (\d+)/g);
  });
