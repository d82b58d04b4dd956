// Large rulesets are read correctly while they change, without stalling the event loop.
import { SCRATCH } from '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import { readRuleset } from '../../dist/node/firewall/read/watcher.js';
import { exec, Process } from '../lab/process.js';
import { until } from '../lab/wait.js';
import {
  address,
  FORWARD,
  handlesIn,
  lines,
  nft,
  resetFirewall,
  writeScratch,
} from '../support/native/rule-commands.js';
import { edit, openEditor } from '../support/native/rule-editor.js';
import { baseChain, startWatcher } from '../support/native/rule-lookup.js';
import { EVERY_TRAIT, rangesText, rulesetText, ruleText } from '../support/native/rule-text.js';

describe('a long chain', () => {
  beforeEach(resetFirewall);

  test('is read correctly while it changes many times during each dump', async (t) => {
    const count = 10_000;
    await nft(`${FORWARD}\n${lines(count, (index) => `add rule inet t c ip saddr ${address(index)} drop`)}`);
    const handles = await handlesIn('inet t c');
    const commit = openEditor(t);
    let step = 0;
    const take = (at) => handles.splice(at, 1)[0];
    const anywhere = () => (step * 7919) % handles.length;
    const transactions = [
      () => [edit.delete(take(0)), edit.delete(take(anywhere()))],
      () => [edit.insert(), edit.insert()],
      () => [edit.append(), edit.delete(take(-1))],
      () => [edit.addAfter(handles[anywhere()]), edit.addAfter(handles[anywhere()])],
      () => [edit.replace(handles[anywhere()]), edit.replace(handles[0])],
    ];
    // The edits stop after 300 steps, so that a slow machine can finish reading.
    const timer = setInterval(() => step < 300 && commit(transactions[step++ % transactions.length]()), 10);
    t.after(() => clearInterval(timer));
    const { watcher, shows } = await startWatcher(t);
    clearInterval(timer);
    assert.deepEqual(watcher.current.failures, []);
    assert.ok(step >= 10, `only ${step} commits came while the rules were read`);
    await nft('add chain inet t last; add rule inet t c goto last');
    await shows('the last rule', (ruleset) => baseChain(ruleset, 'nftables inet t c').targets.has('last'));
    assert.ok(rulesetText(watcher.current) === rulesetText(await readRuleset()), 'the rules differ');
  });
});

describe('50,000 rules', () => {
  beforeEach(resetFirewall);

  const COUNT = 50_000;
  /** This is well above the usual 10 ms, to allow for garbage collection, and well below the time of a whole read. */
  const LONGEST_STALL_MS = 100;
  const BACKENDS = {
    nftables: {
      load: ['nft', '-f'],
      text: (
        version,
      ) => `flush ruleset\ntable ip filter { chain FORWARD { type filter hook forward priority 0;
        ${lines(COUNT, (index) => `ip saddr ${address(index)} tcp dport ${version} counter drop comment "r${index}"`)}\n}\n}`,
      change: 'nft insert rule ip filter FORWARD accept',
    },
    'iptables-legacy': {
      load: ['iptables-legacy-restore'],
      text: (version) =>
        `*filter\n${lines(COUNT, (index) => `-A FORWARD -s ${address(index)} -p tcp --dport ${version} -m comment --comment r${index} -j DROP`)}\nCOMMIT`,
      change: 'iptables-legacy -I FORWARD -j ACCEPT',
    },
  };

  /** Time in which this process did not run is not counted, so that a busy machine does not fail the test. */
  function measureStalls(t) {
    const now = () => ({
      wall: performance.now(),
      cpu: (process.cpuUsage().user + process.cpuUsage().system) / 1000,
    });
    let [last, longest] = [now(), 0];
    const timer = setInterval(() => {
      const [previous, current] = [last, (last = now())];
      longest = Math.max(longest, Math.min(current.wall - previous.wall, current.cpu - previous.cpu));
    }, 1);
    t.after(() => clearInterval(timer));
    return () => longest;
  }

  for (const [backend, { load, text, change }] of Object.entries(BACKENDS)) {
    test(`of ${backend} are read while they change, and followed when all are replaced`, async (t) => {
      const [first, second] = [1, 2].map((version) => writeScratch(`version-${version}`, text(version)));
      const location = `${backend} ip filter FORWARD`;
      await exec([...load, first]);
      const churn = new Process([
        'sh',
        '-ec',
        `while [ ! -e ${SCRATCH}/${backend}-done ]; do ${change}; sleep 1; done`,
      ]);
      t.after(() => churn.kill());
      const longestStall = measureStalls(t);
      const { watcher, events, shows } = await startWatcher(t);
      assert.deepEqual(watcher.current.failures, []);
      await until('a change', () => events.includes('change'));
      writeScratch(`${backend}-done`, '');
      assert.equal((await churn.exited).code, 0, churn.logs);

      await exec([...load, second]);
      await shows('the new rules', (ruleset) => {
        const [rule] = baseChain(ruleset, location).rules(EVERY_TRAIT);
        return ruleText(rule).includes('destinationPort=2');
      });
      assert.ok(longestStall() < LONGEST_STALL_MS, `the event loop stood still for ${longestStall()} ms`);
      assert.ok(!events.includes('lost'), 'notifications were lost');
      const expected = lines(COUNT, (index) => `${address(index)} r${index}`);
      const found = [...baseChain(watcher.current, location).rules(EVERY_TRAIT)].map(
        ({ matches, comment }) =>
          `${rangesText(matches.find(({ field }) => field === 'source').ranges)} ${comment}`,
      );
      assert.ok(found.join('\n') === expected, 'the rules differ');
    });
  }
});
