import { SCRATCH } from '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { beforeEach, describe, test } from 'node:test';
import { readRuleset, RuleWatcher } from '../../dist/node/firewall/read/watcher.js';
import { Trait } from '../../dist/node/firewall/rules.js';
import { exec, Process } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';
import { until } from '../lab/wait.js';
import { edit, openEditor } from '../support/native/rule-editor.js';
import { IPTABLES, NFT, NFT_OBJECTS } from '../support/native/rule-samples.js';
import { EVERY_TRAIT, rangesText, rulesetText, ruleText } from '../support/native/rule-text.js';

const sh = (script) => exec(['sh', '-ec', script]);
const lines = (count, make) => Array.from({ length: count }, (_, index) => make(index)).join('\n');
const address = (index) => `10.${index >> 16}.${(index >> 8) & 255}.${index & 255}`;

function saved(name, text) {
  writeFileSync(`${SCRATCH}/${name}`, `${text}\n`);
  return `${SCRATCH}/${name}`;
}

const nft = (text, options) => exec(['nft', '-f', saved('commands', text)], options);
const restore = (tool, table, rules) =>
  exec([`${tool}-restore`, '--noflush'], { input: `*${table}\n${rules}\nCOMMIT\n` });
const FORWARD = 'add table inet t; add chain inet t c { type filter hook forward priority 0; }';

const chainsOf = ({ baseChains }) =>
  new Map(
    baseChains.map((chain) => [`${chain.backend} ${chain.family} ${chain.table} ${chain.name}`, chain]),
  );
const baseChain = (ruleset, place) => chainsOf(ruleset).get(place);
const rulesIn = (ruleset, place = 'nftables inet t c') =>
  [...(baseChain(ruleset, place)?.rules(EVERY_TRAIT) ?? [])].map(ruleText);

/** What each of a chain's rules became, given their ids in order. */
function assertDecoded(chain, ids, samples) {
  const rules = [...chain.rules(EVERY_TRAIT)];
  const decoded = Object.keys(samples).map((text, index) => [
    text,
    rules
      .filter(({ id }) => id === ids[index])
      .map(ruleText)
      .join('; '),
  ]);
  assert.deepEqual(Object.fromEntries(decoded), samples);
}

async function handlesIn(place) {
  const { stdout } = await sh(`nft --handle --terse list chain ${place}`);
  return [...stdout.matchAll(/^\t\t.*# handle (\d+)$/gm)].map(([, handle]) => Number(handle));
}

async function watch(t) {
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

// A legacy table cannot be removed, only emptied.
const reset = () =>
  sh(`nft flush ruleset
      for family in ip ip6; do
        for table in $(cat /proc/net/\${family}_tables_names); do printf '*%s\\nCOMMIT\\n' $table; done | \${family}tables-legacy-restore
      done
      ipset destroy`);

describe('decoding', () => {
  beforeEach(reset);

  for (const [declaration, samples] of Object.entries(NFT)) {
    test(`nft: ${declaration}`, async () => {
      const [, family, hook] = declaration.match(/(\w+) (.*)/);
      await nft(
        `table ${family} t { ${NFT_OBJECTS} chain c { ${hook};\n${Object.keys(samples).join('\n')}\n}\n}`,
      );
      const chain = baseChain(await readRuleset(), `nftables ${family} t c`);
      assertDecoded(chain, await handlesIn(`${family} t c`), samples);
    });
  }

  for (const family of ['ip', 'ip6']) {
    for (const variant of ['nft', 'legacy']) {
      test(`${family}tables-${variant}`, async () => {
        await sh(
          `ipset create addresses hash:ip counters; ipset create pairs hash:ip,port; ${family}tables-${variant} -N other`,
        );
        for (const place of Object.keys({ ...IPTABLES.both, ...IPTABLES[family] })) {
          const samples = { ...IPTABLES.both[place], ...IPTABLES[family][place] };
          const [table, name] = place.split(' ');
          await restore(
            `${family}tables-${variant}`,
            table,
            Object.keys(samples)
              .map((rule) => `-A ${name} ${rule}`)
              .join('\n'),
          );
          const backend = variant === 'nft' ? 'nftables' : 'iptables-legacy';
          const ids =
            variant === 'nft'
              ? await handlesIn(`${family} ${place}`)
              : Object.keys(samples).map((_, index) => index + 1);
          assertDecoded(baseChain(await readRuleset(), `${backend} ${family} ${place}`), ids, samples);
        }
      });
    }
  }

  test('legacy chains have the hooks that iptables-nft gives them', async () => {
    const hooks = {
      raw: 'PREROUTING OUTPUT',
      mangle: 'PREROUTING INPUT FORWARD OUTPUT POSTROUTING',
      nat: 'PREROUTING INPUT OUTPUT POSTROUTING',
      filter: 'INPUT FORWARD OUTPUT',
    };
    for (const [table, names] of Object.entries(hooks)) {
      const rules = names
        .split(' ')
        .map((name) => `:${name} ${name === 'FORWARD' ? 'DROP' : 'ACCEPT'} [0:0]\n-A ${name} -j ACCEPT`);
      for (const tool of ['iptables-nft', 'iptables-legacy']) await restore(tool, table, rules.join('\n'));
    }
    const { baseChains } = await readRuleset();
    const of = (wanted) =>
      Object.fromEntries(
        baseChains
          .filter(({ backend, family }) => backend === wanted && family === 'ip')
          .map((chain) => [`${chain.table} ${chain.name}`, chain.hook]),
      );
    assert.deepEqual(of('iptables-legacy'), of('nftables'));
    assert.deepEqual(of('nftables')['filter FORWARD'], {
      name: 'forward',
      priority: 0,
      isNat: false,
      policy: 'drop',
    });
    assert.deepEqual(of('nftables')['nat OUTPUT'], {
      name: 'output',
      priority: -100,
      isNat: true,
      policy: 'accept',
    });
  });

  test('a chain sums up its rules, and picks them by trait', async () => {
    await nft(`${FORWARD}; add chain inet t d; add chain inet t KUBE-SERVICES; add chain inet t KUBE-FIREWALL
      add rule inet t c meta mark set 0x80000001 tcp dport 80 jump d
      add rule inet t c jump KUBE-SERVICES`);
    const ruleset = await readRuleset();
    const chain = baseChain(ruleset, 'nftables inet t c');
    assert.equal(chain.traits, Trait.ALTERS | Trait.READS_DESTINATION | Trait.JUMPS);
    assert.equal(chain.markBits, 0x80000001);
    assert.deepEqual([...chain.targets], ['d', 'KUBE-SERVICES']);
    assert.deepEqual([...chain.rules(Trait.READS_DESTINATION)].map(ruleText), [
      'protocol=6 destinationPort=80 -> jump d',
    ]);
    assert.deepEqual(
      ['d', 'KUBE-SERVICES', 'KUBE-FIREWALL'].map((name) => ruleset.find(chain, name)?.name),
      ['d', undefined, 'KUBE-FIREWALL'],
    );
  });

  test('the members of the ipsets that NAT uses', async () => {
    const sets = [
      [
        'hash:net',
        ['10.0.0.0/8', '10.1.0.0/16 nomatch', '10.1.1.1'],
        '10.0.0.0-10.0.255.255,10.1.1.1,10.2.0.0-10.255.255.255',
      ],
      ['hash:ip netmask 24', ['192.0.2.7'], '192.0.2.0-192.0.2.255'],
      ['bitmap:ip range 10.0.0.0/24', ['10.0.0.1-10.0.0.3'], '10.0.0.1-10.0.0.3'],
      ['hash:ip', [], ''],
      ['hash:ip', ['10.0.0.0/20'], '10.0.0.0-10.0.15.255'],
      ['hash:ip', ['10.0.0.0/20', '10.1.0.0'], undefined],
      ['hash:ip timeout 60', ['10.0.0.1'], undefined],
      ['bitmap:port range 1-9', ['1'], undefined],
      ['hash:net family inet6', ['fd00::/120'], 'fd00::-fd00::ff'],
    ];
    await sh(
      sets
        .flatMap(([type, members], index) => [
          `ipset create s${index} ${type}`,
          ...members.map((member) => `ipset add s${index} ${member}`),
          `ip${type.includes('inet6') ? 6 : ''}tables-${index % 2 ? 'nft' : 'legacy'} -t nat -A POSTROUTING -m set --match-set s${index} dst -j RETURN`,
        ])
        .join('\n'),
    );
    const ruleset = await readRuleset();
    assert.deepEqual(
      sets.map((_, index) => rangesText(ruleset.ipset(index))),
      sets.map(([, , members]) => members),
    );
  });
});

describe('the facts about a node', { concurrency: 2 }, () => {
  const PRINT = `import('./dist/node/firewall/read/watcher.js').then(async ({ readRuleset }) => {
    const ruleset = await readRuleset();
    console.log(JSON.stringify({ ...ruleset, baseChains: ruleset.baseChains.length }));
  })`;

  /** In a new namespace, and with no tool on the reader's PATH. */
  async function factsAfter(script, wrapper = '') {
    const env = { ...process.env, NODE: process.execPath, PRINT };
    const read = `${script}\n${wrapper} env PATH= "$NODE" -e "$PRINT"\ncat /proc/net/ip*_tables_names`;
    const [json, ...tables] = (
      await exec(['unshare', '--net', 'sh', '-ec', read], { cwd: REPOSITORY, env })
    ).stdout
      .trim()
      .split('\n');
    return { ...JSON.parse(json), legacyTables: tables };
  }

  const table = (name, hook, rule = '', flags = '') =>
    `nft 'table ${name} { ${flags}\nchain c { ${hook} priority 0;\n${rule}\n}\n}'\n`;
  const [NAT, FILTER] = ['type nat hook postrouting', 'type filter hook forward'];
  const BARE = {
    translates: [],
    hasOwnTable: false,
    kubeProxyTables: [],
    failures: [],
    baseChains: 0,
    legacyTables: [],
  };
  const cases = {
    'a bare node, where reading creates no table': ['', {}],
    'a NAT chain with no use of conntrack': [table('inet a', NAT, 'notrack'), { baseChains: 1 }],
    'conntrack with no NAT chain': [table('inet a', FILTER, 'ct state new'), { baseChains: 1 }],
    'each in a table of its own': [
      table('ip6 a', NAT) + table('inet b', FILTER, 'ct state new'),
      { baseChains: 2, translates: ['IPv6'] },
    ],
    'NAT of one family in an inet table': [
      table('inet a', NAT, 'snat ip to 192.0.2.1'),
      { baseChains: 1, translates: ['IPv4'] },
    ],
    'a dormant NAT chain': [table('ip a', NAT, 'masquerade', 'flags dormant;'), {}],
    "veer's own table": [table('inet veer', NAT, 'ct state new'), { hasOwnTable: true }],
    "kube-proxy's table": [
      table('ip kube-proxy', NAT, 'masquerade'),
      { translates: ['IPv4'], kubeProxyTables: ['nftables ip kube-proxy'] },
    ],
    "kube-proxy's legacy chains": [
      'alias nat="ip6tables-legacy -t nat"\nnat -N KUBE-SERVICES; nat -N KUBE-POSTROUTING; nat -A KUBE-POSTROUTING -j MASQUERADE',
      {
        baseChains: 4,
        translates: ['IPv6'],
        kubeProxyTables: ['iptables-legacy ip6 nat'],
        legacyTables: ['nat'],
      },
    ],
  };
  for (const [name, [script, facts]] of Object.entries(cases)) {
    test(name, async () => assert.deepEqual(await factsAfter(script), { ...BARE, ...facts }));
  }

  test('rules that may not be read', async () => {
    const { failures } = await factsAfter(
      'iptables-legacy -P FORWARD DROP',
      'setpriv --bounding-set=-net_admin',
    );
    assert.match(
      failures.join('\n'),
      /^the nftables rules could not be read .*\nthe iptables-legacy rules could not be read .*$/,
    );
  });
});

describe('following changes', () => {
  beforeEach(reset);

  test('a commit makes one new snapshot, and leaves the old one as it was', async (t) => {
    await nft(`${FORWARD}; add chain inet t d { type filter hook input priority 0; }
      add set inet t s { type inet_service; elements = { 1 }; }; add rule inet t c th dport @s drop`);
    const { watcher, events, shows } = await watch(t);
    const before = watcher.current;
    await nft('add element inet t s { 2 }; add rule inet t c accept');
    await shows('the change', (ruleset) => ruleset !== before);
    assert.deepEqual(events, ['stale', 'change']);
    assert.deepEqual(rulesIn(watcher.current), ['destinationPort=1-2 -> drop', '-> accept']);
    assert.deepEqual(rulesIn(before), ['destinationPort=1 -> drop']);
    assert.equal(baseChain(watcher.current, 'nftables inet t d'), baseChain(before, 'nftables inet t d'));
  });

  test('what has no bearing is not reported', async (t) => {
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
    const { watcher, events, shows } = await watch(t);
    const before = watcher.current;
    for (const tool of ['iptables-nft', 'iptables-legacy']) {
      await restore(tool, 'filter', kubeProxy(5));
      await exec([tool, '-Z']);
    }
    await nft(`${FORWARD}; add rule ip kube-proxy services drop; add counter inet t m
      add element inet t unused { 1.1.1.1 }; add element inet t timed { 1.1.1.1 }
      add element inet t large { 1.1.1.1 }; delete element inet t large { 10.0.0.1 }`);
    await sh('iptables-legacy -A OUTPUT -j DROP');
    // The one change that counts comes last, so all the others have been seen by the time that it is.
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

  test('what the kernel does not announce is found', async (t) => {
    await sh(`ipset create s hash:ip; iptables-nft -t nat -A POSTROUTING -m set --match-set s dst -j RETURN
      iptables-legacy -A FORWARD -s 10.0.0.1 -j DROP`);
    await nft(`${FORWARD}; add set inet t s { type inet_service; elements = { ${lines(5000, (index) => `${index},`)} }; }
      add rule inet t c th dport @s drop`);
    const owner = new Process(['nft', '--interactive'], { stdio: 'pipe' });
    t.after(() => owner.kill());
    owner.child.stdin.write(
      'add table ip owned { flags owner; }; add chain ip owned c { type filter hook input priority 0; }\n',
    );
    const { shows } = await watch(t);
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
    const { watcher, shows } = await watch(t);
    await sh('iptables-nft -E a b');
    await shows('the name', (ruleset) => rulesIn(ruleset, 'nftables ip filter FORWARD')[0] === '-> jump b');
    assert.equal(rulesetText(watcher.current), rulesetText(await readRuleset()));
  });

  test('after random transactions, the copy is what a fresh reading gives', async (t) => {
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
    const { watcher, events, shows } = await watch(t);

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
      const placed = [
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
        pick(below(12) === 0 ? rare : handles.length > 0 && below(3) ? placed : anywhere)();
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

describe('a long chain', () => {
  beforeEach(reset);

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
    // The edits end in time for a slow machine to catch up.
    const timer = setInterval(() => step < 300 && commit(transactions[step++ % transactions.length]()), 10);
    t.after(() => clearInterval(timer));
    const { watcher, shows } = await watch(t);
    clearInterval(timer);
    assert.deepEqual(watcher.current.failures, []);
    assert.ok(step >= 10, `only ${step} commits came during the reading`);
    await nft('add chain inet t last; add rule inet t c goto last');
    await shows('the last rule', (ruleset) => baseChain(ruleset, 'nftables inet t c').targets.has('last'));
    assert.ok(rulesetText(watcher.current) === rulesetText(await readRuleset()), 'the rules differ');
  });
});

describe('50,000 rules', () => {
  beforeEach(reset);

  const COUNT = 50_000;
  /** Well above the usual 10 ms, for the garbage collector, and well below the time that the whole job takes. */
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
      const [first, second] = [1, 2].map((version) => saved(`version-${version}`, text(version)));
      const place = `${backend} ip filter FORWARD`;
      await exec([...load, first]);
      const churn = new Process([
        'sh',
        '-ec',
        `while [ ! -e ${SCRATCH}/${backend}-done ]; do ${change}; sleep 1; done`,
      ]);
      t.after(() => churn.kill());
      const longestStall = measureStalls(t);
      const { watcher, events, shows } = await watch(t);
      assert.deepEqual(watcher.current.failures, []);
      await until('a change', () => events.includes('change'));
      saved(`${backend}-done`, '');
      assert.equal((await churn.exited).code, 0, churn.logs);

      await exec([...load, second]);
      await shows('the new rules', (ruleset) => {
        const [rule] = baseChain(ruleset, place).rules(EVERY_TRAIT);
        return ruleText(rule).includes('destinationPort=2');
      });
      assert.ok(longestStall() < LONGEST_STALL_MS, `the event loop stood still for ${longestStall()} ms`);
      assert.ok(!events.includes('lost'), 'notifications were lost');
      const expected = lines(COUNT, (index) => `${address(index)} r${index}`);
      const found = [...baseChain(watcher.current, place).rules(EVERY_TRAIT)].map(
        ({ matches, comment }) =>
          `${rangesText(matches.find(({ field }) => field === 'source').ranges)} ${comment}`,
      );
      assert.ok(found.join('\n') === expected, 'the rules differ');
    });
  }
});
