// A differential run of any length.
import { randomInt } from 'node:crypto';
import { Command, InvalidArgumentError, Option } from 'commander';
import { startControlPlane } from '../../lab/index.js';
import { MODES } from '../../support/parity/modes.js';
import { differ } from './differ.js';

/** Short rounds try more rulesets. Long ones fill the time that conversations take. */
const PROBES_PER_ROUND = { withRules: 150, withoutRules: 400 };

const wholeNumber = (least) => (text) => {
  if (!/^\d{1,9}$/.test(text) || Number(text) < least) {
    throw new InvalidArgumentError(`Give a whole number from ${least} to 999999999.`);
  }
  return Number(text);
};

const options = new Command('npm run test:differential --')
  .option('--seed <number>', 'a seed to repeat, in place of a random one', wholeNumber(0))
  .option('--probes <number>', 'how many probes to compare', wholeNumber(1), 10_000)
  .option('--no-rules', 'generate Services only, and no netfilter rules')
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
const { seed = randomInt(1e9), probes, rules, proxy, flavour, mode } = options;

function summary({ mismatches, reported, kinds, outcomes, rules: ruled, flows, translated, cached }) {
  const counts = Object.entries(kinds).map(([kind, count]) => `${count} ${kind}`);
  const conversations = Object.values(outcomes).reduce((sum, count) => sum + count, 0);
  const cachedLine = (when, { all, tcp, udp }) =>
    `${all} flows began under a cached verdict ${when}; of those in quick succession, ${tcp} TCP and ${udp} UDP`;
  const aboutRules = [
    `${ruled.rulesets} rulesets changed the answer of ${ruled.changed} of the ${ruled.probes} probes under them`,
    `flows through conntrack under ${proxy}: ${translated.withRules} with rules, ` +
      `${translated.away} with the agents away, ${translated.withoutRules} without rules`,
    cachedLine('on a node with rules', cached.withRules),
    `${cached.away.all} did so with the agents away`,
    `doctor reported errors for ${ruled.withErrors} rulesets, which cover ${reported.length} more differences, ` +
      `${ruled.reportedOfNodes} of them in the nodes' own flows`,
    `${ruled.stoppedOtherwise} probes were refused under one proxy and dropped under the other`,
    `${ruled.leaks} probes passed what kube-proxy blocks`,
  ];
  return [
    `${counts.join(', ')}; ${flows.kubeProxy} flows under kube-proxy, ${flows.veer} under ${proxy}`,
    ...Object.entries(outcomes)
      .sort()
      .map(([outcome, count]) => `${count} ${outcome}`),
    cachedLine('without rules', cached.withoutRules),
    ...(rules ? aboutRules : []),
    `${mismatches.length} of ${probes} probes and ${conversations} conversations differ`,
  ];
}

console.log(`seed ${seed}, ${probes} probes, ${flavour}, ${proxy === 'veer' ? `veer ${mode}` : proxy}`);
const onRound = (player, done, all) => console.error(`${player}: round ${done} of ${all}`);
const controlPlane = await startControlPlane();
try {
  const probesPerRound = PROBES_PER_ROUND[rules ? 'withRules' : 'withoutRules'];
  const report = await differ({
    controlPlane,
    proxy,
    flavour,
    mode,
    onRound,
    seed,
    probes,
    probesPerRound,
    rules,
  });
  const reported = report.reported.map((text) => `reported by doctor in ${text}`);
  for (const text of [...report.listings, ...reported, ...report.mismatches, ...summary(report)])
    console.log(text);
  if (report.mismatches.length > 0) process.exitCode = 1;
} finally {
  await controlPlane.close();
}
