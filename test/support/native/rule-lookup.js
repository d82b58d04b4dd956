// Looks up chains and rules in a ruleset that veer has read, and watches it for changes.
import assert from 'node:assert/strict';
import { RuleWatcher } from '../../../dist/node/firewall/read/watcher.js';
import { until } from '../../lab/wait.js';
import { EVERY_TRAIT, ruleText } from './rule-text.js';

/** The base chains by location, which is 'BACKEND FAMILY TABLE CHAIN'. */
export const chainsOf = ({ baseChains }) =>
  new Map(
    baseChains.map((chain) => [`${chain.backend} ${chain.family} ${chain.table} ${chain.name}`, chain]),
  );
export const baseChain = (ruleset, location) => chainsOf(ruleset).get(location);
export const rulesIn = (ruleset, location = 'nftables inet t c') =>
  [...(baseChain(ruleset, location)?.rules(EVERY_TRAIT) ?? [])].map(ruleText);

/** `events` lists what the watcher reports. `shows(what, check)` waits until its current ruleset passes `check`. */
export async function startWatcher(t) {
  const events = [];
  const watcher = await RuleWatcher.start({
    log: { debug: () => events.push('lost'), warn: assert.fail },
    onStale: () => events.push(watcher.isCurrent ? 'stale but current' : 'stale'),
    onChange: () => events.push(watcher.isCurrent ? 'change' : 'change but stale'),
  });
  t.after(() => watcher.close());
  const shows = (what, check, options) =>
    until(what, () => watcher.isCurrent && check(watcher.current), { interval: 2, ...options });
  return { watcher, events, shows };
}
