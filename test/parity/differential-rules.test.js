// A short differential run with generated netfilter rules. `npm run test:differential` makes longer ones.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startControlPlane } from '../lab/index.js';
import { differ } from './differential/differ.js';
import { PROXY } from '../support/firewall/setting.js';

test('generated rules act on generated Services as under kube-proxy', async (t) => {
  const controlPlane = await startControlPlane();
  t.after(() => controlPlane.close());
  // This seed has every hook and backend, and rounds with paused and with killed agents.
  const run = { flavour: 'ptp', mode: 'sockets', seed: 10, probes: 500, probesPerRound: 100, rules: true };
  const { mismatches, reported, listings, rules, translated, cached } = await differ({
    controlPlane,
    proxy: PROXY,
    ...run,
  });
  assert.ok(mismatches.length === 0, [...listings, ...mismatches].join('\n'));
  t.diagnostic(JSON.stringify({ ...rules, reported: reported.length, translated, cached }));

  // Rules that matched nothing, or an error from doctor for every ruleset, would leave no mismatch either.
  assert.ok(rules.changed >= rules.probes / 10, `the rules changed only ${rules.changed} answers`);
  assert.ok(rules.withErrors <= rules.rulesets / 2, `doctor found fault with ${rules.withErrors} rulesets`);
  assert.ok(translated.withRules > 0 && translated.away > 0, 'no flow went through conntrack');
  if (PROXY !== 'veer') return;
  for (const protocol of ['tcp', 'udp'])
    assert.ok(cached.withRules[protocol] > 0, `no ${protocol} flow began under a cached verdict`);
  assert.equal(cached.away.all, 0, 'a verdict was used without an agent');
});
