// What a ruleset tells about its node: whether NAT is on, whose tables are there, and what could not be read.
import '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { exec } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';

describe('the facts about a node', { concurrency: 2 }, () => {
  const PRINT = `import('./dist/node/firewall/read/watcher.js').then(async ({ readRuleset }) => {
    const ruleset = await readRuleset();
    console.log(JSON.stringify({ ...ruleset, baseChains: ruleset.baseChains.length }));
  })`;

  /** Runs a script in a new network namespace, and then reads the rules there with no tool on the PATH. */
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
