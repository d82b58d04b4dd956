// A differential run of any length.
import { randomInt } from 'node:crypto';
import { Command, InvalidArgumentError, Option } from 'commander';
import { startControlPlane } from '../../lab/index.js';
import { MODES } from '../modes.js';
import { differ } from './differ.js';

const PROBES_PER_ROUND = 400;

const wholeNumber = (least) => (text) => {
  if (!/^\d{1,9}$/.test(text) || Number(text) < least) {
    throw new InvalidArgumentError(`Give a whole number from ${least} to 999999999.`);
  }
  return Number(text);
};

const options = new Command('npm run test:differential --')
  .option('--seed <number>', 'a seed to repeat, in place of a random one', wholeNumber(0))
  .option('--probes <number>', 'how many probes to compare', wholeNumber(1), 10_000)
  .addOption(
    new Option('--proxy <name>', 'what to compare with kube-proxy')
      .choices(['veer', 'nftables'])
      .default('veer'),
  )
  // kube-proxy needs hairpin mode, which the bridge flavour has off.
  .addOption(new Option('--flavour <name>', 'CNI flavour').choices(['ptp', 'vxlan']).default('ptp'))
  .addOption(new Option('--mode <name>', "veer's mode").choices(Object.keys(MODES)).default('sockets'))
  .parse()
  .opts();
const { seed = randomInt(1e9), probes, proxy, flavour, mode } = options;

console.log(`seed ${seed}, ${probes} probes, ${flavour}, ${proxy === 'veer' ? `veer ${mode}` : proxy}`);
const onRound = (player, done, all) => console.error(`${player}: round ${done} of ${all}`);
const controlPlane = await startControlPlane();
try {
  const size = { seed, probes, probesPerRound: PROBES_PER_ROUND };
  const { mismatches, kinds, outcomes, flows } = await differ({
    controlPlane,
    proxy,
    flavour,
    mode,
    onRound,
    ...size,
  });
  for (const mismatch of mismatches) console.log(mismatch);
  const counts = Object.entries(kinds).map(([kind, count]) => `${count} ${kind}`);
  console.log(
    `${counts.join(', ')}; ${flows.kubeProxy} flows under kube-proxy, ${flows.veer} under ${proxy}`,
  );
  for (const [outcome, count] of Object.entries(outcomes).sort()) console.log(`${count} ${outcome}`);
  const conversations = Object.values(outcomes).reduce((sum, count) => sum + count);
  console.log(`${mismatches.length} of ${probes} probes and ${conversations} conversations differ`);
  if (mismatches.length > 0) process.exitCode = 1;
} finally {
  await controlPlane.close();
}
