// Changes the firewall of the test's own network namespace, with nft, iptables and ipset.
import { SCRATCH } from '../../lab/sandbox.js';
import { writeFileSync } from 'node:fs';
import { exec } from '../../lab/process.js';

export const sh = (script) => exec(['sh', '-ec', script]);
export const lines = (count, make) => Array.from({ length: count }, (_, index) => make(index)).join('\n');
export const address = (index) => `10.${index >> 16}.${(index >> 8) & 255}.${index & 255}`;

export function writeScratch(name, text) {
  writeFileSync(`${SCRATCH}/${name}`, `${text}\n`);
  return `${SCRATCH}/${name}`;
}

export const nft = (text, options) => exec(['nft', '-f', writeScratch('commands', text)], options);
export const restore = (tool, table, rules) =>
  exec([`${tool}-restore`, '--noflush'], { input: `*${table}\n${rules}\nCOMMIT\n` });
export const FORWARD = 'add table inet t; add chain inet t c { type filter hook forward priority 0; }';

/** The handles of a chain's rules, in order. `location` is 'FAMILY TABLE CHAIN'. */
export async function handlesIn(location) {
  const { stdout } = await sh(`nft --handle --terse list chain ${location}`);
  return [...stdout.matchAll(/^\t\t.*# handle (\d+)$/gm)].map(([, handle]) => Number(handle));
}

/** Removes every rule. A legacy table cannot be removed, so it is emptied. */
export const flushRules = () =>
  sh(`nft flush ruleset
      for family in ip ip6; do
        for table in $(cat /proc/net/\${family}_tables_names); do printf '*%s\\nCOMMIT\\n' $table; done | \${family}tables-legacy-restore
      done`);

export async function resetFirewall() {
  await flushRules();
  await exec(['ipset', 'destroy']);
}
