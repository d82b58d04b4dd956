// The rule watcher keeps its copy of the ruleset current, and reports only the changes that matter.
import '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import { readRuleset } from '../../dist/node/firewall/read/watcher.js';
import { exec, Process } from '../lab/process.js';
import {
  address,
  FORWARD,
  handlesIn,
  lines,
  nft,
  resetFirewall,
  restore,
  sh,
} from '../support/native/rule-commands.js';
import { baseChain, chainsOf, rulesIn, startWatcher } from '../support/native/rule-lookup.js';
import { rangesText, rulesetText } from '../support/native/rule-text.js';

describe('following changes', () => {
  beforeEach(resetFirewall);

  test('a commit makes one new snapshot, and leaves the old one as it was', async (t) => {
    await nft(`${FORWARD}; add chain inet t d { type filter hook input priority 0; }
      add set inet t s { type inet_service; elements = { 1 }; }; add rule inet t c th dport @s drop`);
    const { watcher, events, shows } = await startWatcher(t);
    const before = watcher.current;
    await nft('add element inet t s { 2 }; add rule inet t c accept');
    await shows('the change', (ruleset) => ruleset !== before);
    assert.deepEqual(events, ['stale', 'change']);
    assert.deepEqual(rulesIn(watcher.current), ['destinationPort=1-2 -> drop', '-> accept']);
    assert.deepEqual(rulesIn(before), ['destinationPort=1 -> drop']);
    assert.equal(baseChain(watcher.current, 'nftables inet t d'), baseChain(before, 'nftables inet t d'));
  });

  test('a change that cannot affect the analysis is not reported', async (t) => {
    const kubeProxy = (count) =>
      `:KUBE-SERVICES - [0:0]\n${lines(count, (index) => `:KUBE-SVC-${index} - [0:0]\n-A KUBE-SERVICES -j KUBE-SVC-${index}`)}`;
    for (const tool of ['iptables-nft', 'iptables-legacy']) {
      await restore(
        tool,
        'filter',
        `${kubeProxy(1)}\n:last - [0:0]\n-A OUTPUT -j KUBE-SERVICES\n-A OUTPUT -j last\n-A OUTPUT -c 5 5 -j ACCEPT`,
      );
    }
    await nft(`${FORWARD}; add table ip kube-proxy; add chain ip kube-proxy services; add counter inet t n
      add set inet t unused { type ipv4_addr; }; add set inet t timed { type ipv4_addr; flags timeout; }
      add set inet t large { type ipv4_addr; elements = { ${lines(5000, (index) => `${address(index)},`)} }; }
      add rule inet t c ip saddr @timed ip daddr @large drop`);
    const { watcher, events, shows } = await startWatcher(t);
    const before = watcher.current;
    for (const tool of ['iptables-nft', 'iptables-legacy']) {
      await restore(tool, 'filter', kubeProxy(5));
      await exec([tool, '-Z']);
    }
    await nft(`${FORWARD}; add rule ip kube-proxy services drop; add counter inet t m
      add element inet t unused { 1.1.1.1 }; add element inet t timed { 1.1.1.1 }
      add element inet t large { 1.1.1.1 }; delete element inet t large { 10.0.0.1 }`);
    await sh('iptables-legacy -A OUTPUT -j DROP');
    // The only relevant change comes last, so once it is seen, all the others have been seen too.
    await shows('the last rule', (ruleset) =>
      rulesIn(ruleset, 'iptables-legacy ip filter OUTPUT').includes('-> drop'),
    );
    assert.deepEqual(events, ['stale', 'change']);
    for (const [name, chain] of chainsOf(before)) {
      assert.equal(
        chainsOf(watcher.current).get(name) === chain,
        name !== 'iptables-legacy ip filter OUTPUT',
        name,
      );
    }
  });

  test('changes that the kernel does not announce are found', async (t) => {
    await sh(`ipset create s hash:ip; iptables-nft -t nat -A POSTROUTING -m set --match-set s dst -j RETURN
      iptables-legacy -A FORWARD -s 10.0.0.1 -j DROP`);
    await nft(`${FORWARD}; add set inet t s { type inet_service; elements = { ${lines(5000, (index) => `${index},`)} }; }
      add rule inet t c th dport @s drop`);
    const owner = new Process(['nft', '--interactive'], { stdio: 'pipe' });
    t.after(() => owner.kill());
    owner.child.stdin.write(
      'add table ip owned { flags owner; }; add chain ip owned c { type filter hook input priority 0; }\n',
    );
    const { shows } = await startWatcher(t);
    await shows('the owned table', (ruleset) => baseChain(ruleset, 'nftables ip owned c'));

    await sh('ipset add s 10.0.0.1');
    await shows('the member', (ruleset) => rangesText(ruleset.ipset(0)) === '10.0.0.1');
    await sh('iptables-legacy -R FORWARD 1 -s 10.0.0.2 -j DROP');
    await shows(
      'a table of the same size',
      (ruleset) => rulesIn(ruleset, 'iptables-legacy ip filter FORWARD')[0] === 'source=10.0.0.2 -> drop',
    );
    await nft('flush set inet t s; add element inet t s { 7 }');
    await shows('the set that shrank', (ruleset) => rulesIn(ruleset)[0] === 'destinationPort=7 -> drop');
    await owner.kill();
    await shows('the owned table to go', (ruleset) => !baseChain(ruleset, 'nftables ip owned c'));
  });

  test('a renamed chain is found under its new name', async (t) => {
    await sh('iptables-nft -N a; iptables-nft -A a -j DROP; iptables-nft -A FORWARD -j a');
    const { watcher, shows } = await startWatcher(t);
    await sh('iptables-nft -E a b');
    await shows('the name', (ruleset) => rulesIn(ruleset, 'nftables ip filter FORWARD')[0] === '-> jump b');
    assert.equal(rulesetText(watcher.current), rulesetText(await readRuleset()));
  });

  test('after random transactions, the copy is what a fresh read gives', async (t) => {
    let seed = Number(process.env.VEER_SEED ?? 1);
    const below = (limit) => Math.floor(((seed = (seed * 48271) % 0x7fffffff) / 0x7fffffff) * limit);
    const pick = (list) => list[below(list.length)];
    const TABLE = `${FORWARD}; add chain inet t d; add set inet t s { type ipv4_addr; flags interval; }
      add map inet t m { type inet_service : verdict; }; add rule inet t c jump d`;
    const rule = () =>
      pick([
        ...Array(4).fill(`tcp dport ${below(60000)} counter drop`),
        `udp dport { ${below(99)}, ${100 + below(99)} } accept`,
        'ip saddr @s drop',
        'th dport vmap @m',
        'jump d',
        `jump { ct mark ${below(99)} drop; }`,
        'update @w { ip saddr }',
        'ip daddr @w drop',
      ]);
    const start = `${TABLE}; add set inet t w { type ipv4_addr; }`;
    await nft(start);
    const { watcher, events, shows } = await startWatcher(t);

    let commits = 0;
    for (let round = 0; round < Number(process.env.VEER_ROUNDS ?? 60); round++) {
      let handles = await handlesIn('inet t c');
      const take = () => handles.splice(below(handles.length), 1);
      const [net, port] = [() => `10.0.${below(6)}.0/24`, () => below(6)];
      const anywhere = [
        () => `add rule inet t c ${rule()}`,
        () => `insert rule inet t c ${rule()}`,
        () => `${pick(['add', 'insert'])} rule inet t d tcp sport ${below(60000)} drop`,
        () => `add element inet t s { ${net()} }`,
        (key = port()) => `add element inet t m { ${key} : ${['drop', 'accept', 'goto d'][key % 3]} }`,
      ];
      const byHandle = [
        () => `add rule inet t c position ${pick(handles)} ${rule()}`,
        () => `insert rule inet t c position ${pick(handles)} ${rule()}`,
        () => `replace rule inet t c handle ${take()} ${rule()}`,
        () => `delete rule inet t c handle ${take()}`,
        () => `delete rule inet t c handle ${take()}`,
      ];
      const rare = [
        () =>
          `add chain inet t c { type filter hook forward priority 0; policy ${pick(['drop', 'accept'])}; }`,
        () => pick(['flush set inet t s', 'flush map inet t m', 'flush chain inet t d']),
        () => ((handles = []), pick(['flush chain inet t c', `delete table inet t; ${start}`])),
      ];
      const command = () =>
        pick(below(12) === 0 ? rare : handles.length > 0 && below(3) ? byHandle : anywhere)();
      const transaction = lines(1 + below(8), command);
      if ((await nft(transaction, { check: false })).code === 0) commits++;
      if (round % 20 === 10) await nft('add table inet t { flags dormant; }');
      if (round % 20 === 12) await nft('add table inet t');
      const fresh = rulesetText(await readRuleset());
      await shows('the same rules', (ruleset) => rulesetText(ruleset) === fresh, { timeout: 5000 }).catch(
        () => assert.equal(rulesetText(watcher.current), fresh, transaction),
      );
    }
    assert.ok(commits >= 40, `only ${commits} transactions were accepted`);
    assert.ok(!events.includes('lost'), 'the rules were read again, and not followed');
  });
});
