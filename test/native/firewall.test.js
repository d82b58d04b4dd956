// The findings about forward chains that drop pod traffic, and about kube-proxy's stale rules.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { exec } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';

const PRINT_FINDINGS = `
  import { loadSettings } from './dist/config/load.js';
  import { forwardDrops, kubeProxyRules } from './dist/node/firewall/kube-proxy.js';
  import { readRuleset } from './dist/node/firewall/read/watcher.js';
  import { NetworkView } from './dist/node/devices/view.js';
  const { settings } = await loadSettings(new Map([['cluster-cidr', '10.244.0.0/16,fd00:244::/56']]));
  const view = new NetworkView(settings, console, new Proxy({}, { get: () => () => {} }));
  await view.start();
  const ruleset = await readRuleset();
  const named = (kind, advice) => advice.map((each) => ({ kind, ...each }));
  console.log(JSON.stringify([
    ...named('forward-drop', await forwardDrops(ruleset, view)),
    ...named('kube-proxy-rules', kubeProxyRules(ruleset)),
    ...ruleset.failures.map((problem) => ({ kind: 'unreadable', problem })),
  ]));
  view.close();`;

/** Runs a script in a new network namespace. In it, `inspect` prints the findings, with no tool on its PATH. */
async function inNamespace(script) {
  const inspect = 'inspect() { "$@" env PATH= "$NODE" --input-type=module -e "$PRINT_FINDINGS"; }';
  const env = { ...process.env, NODE: process.execPath, PRINT_FINDINGS };
  return (await exec(['unshare', '--net', 'sh', '-ec', `${inspect}\n${script}`], { cwd: REPOSITORY, env }))
    .stdout;
}

const nft = (...commands) => `nft '${commands.join('; ')}'`;
const forwardChain = (table, policy) =>
  `add table ${table}; add chain ${table} gate { type filter hook forward priority 0; policy ${policy}; }`;
const manyChains = 'seq -f ":KUBE-SEP-%g - [0:0]" 3000';
const REJECTING = [
  '-N LOGDROP',
  '-A LOGDROP -j REJECT',
  '-A FORWARD -s 10.244.0.0/16 -j ACCEPT',
  '-A FORWARD -p tcp -j LOGDROP',
  '-A FORWARD -j LOGDROP',
  '-A FORWARD -d 10.244.0.0/16 -j ACCEPT',
]
  .map((rule) => `iptables-nft ${rule}`)
  .join('; ');

const cases = {
  'harmless rules in every backend': [
    [
      'iptables-legacy -P INPUT DROP; iptables-legacy -A FORWARD -s 192.0.2.1 -j DROP',
      'iptables-nft -P OUTPUT DROP; iptables-nft -N KUBE-FIREWALL',
      nft(forwardChain('inet open', 'accept'), forwardChain('bridge frames', 'drop')),
      nft(forwardChain('ip asleep', 'drop')),
      nft('add table ip asleep { flags dormant; }'),
    ].join('\n'),
  ],
  'a policy of DROP in iptables-nft': [
    'iptables-nft -P FORWARD DROP',
    /^forward-drop: chain FORWARD in nftables ip filter /,
  ],
  "a policy of DROP behind the CNI's own accept rules": [
    'iptables-nft -P FORWARD DROP; for end in s d; do iptables-nft -A FORWARD -$end 10.244.0.0/16 -j ACCEPT; done',
  ],
  'a policy of DROP behind rules for the requests alone': [
    'iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -d 10.244.0.0/16 -j ACCEPT',
    /^forward-drop: chain FORWARD in nftables ip filter /,
  ],
  'a policy of drop in nft': [
    nft(forwardChain('inet wall', 'drop')),
    /^forward-drop: chain gate in nftables inet wall .* IPv4 .* as it does under kube-proxy$/,
    /^forward-drop: chain gate in nftables inet wall .* IPv6 .* as it does under kube-proxy$/,
  ],
  'a last rule that leads to a rejection': [
    REJECTING,
    /^forward-drop: chain FORWARD in nftables ip filter ends in .* of chain LOGDROP .* unlike kube-proxy/,
  ],
  'a policy of DROP in iptables-legacy, behind other rules': [
    ['iptables-legacy', 'ip6tables-legacy']
      .map((tool) => `${tool} -A FORWARD -p tcp --dport 1 -j ACCEPT; ${tool} -P FORWARD DROP`)
      .join('\n'),
    /^forward-drop: chain FORWARD in iptables-legacy ip filter /,
    /^forward-drop: chain FORWARD in iptables-legacy ip6 filter /,
  ],
  "kube-proxy's nftables table": [
    nft('add table ip6 kube-proxy', 'add chain ip6 kube-proxy services'),
    /^kube-proxy-rules: .* in nftables ip6 kube-proxy$/,
  ],
  "kube-proxy's chain after thousands of others": [
    `{ echo '*nat'; ${manyChains}; echo ':KUBE-SERVICES - [0:0]'; echo COMMIT; } | iptables-nft-restore`,
    /^kube-proxy-rules: .* in nftables ip nat$/,
  ],
  "kube-proxy's chains in iptables-legacy": [
    'iptables-legacy -t nat -N KUBE-SERVICES; ip6tables-legacy -N A; ip6tables-legacy -N KUBE-SERVICES',
    /^kube-proxy-rules: .* in iptables-legacy ip nat, iptables-legacy ip6 filter$/,
  ],
};

function assertFindings(json, patterns) {
  const lines = JSON.parse(json).map(({ kind, problem }) => `${kind}: ${problem}`);
  assert.equal(lines.length, patterns.length, lines.join('\n'));
  patterns.forEach((pattern, index) => assert.match(lines[index], pattern));
}

describe('inspecting the firewall', { concurrency: 2 }, () => {
  for (const [name, [setUp, ...patterns]] of Object.entries(cases)) {
    test(name, async () => assertFindings(await inNamespace(`${setUp}\ninspect`), patterns));
  }

  test('the fix for a chain that drops ends the finding', async () => {
    const setUp = [REJECTING, 'iptables-legacy -P FORWARD DROP', 'ip6tables-legacy -P FORWARD DROP'];
    const fixes = JSON.parse(await inNamespace([...setUp, 'inspect'].join('\n'))).map(({ fix }) => fix);
    const commands = [...fixes.join().matchAll(/"([^"]+)"/g)].map(([, command]) => command);
    assert.equal(commands.length, 3);
    assert.equal(await inNamespace([...setUp, ...commands, 'inspect'].join('\n')), '[]\n');
  });

  test('finds nothing on a bare node, and creates no table', async () => {
    assert.equal(await inNamespace('inspect; nft list ruleset; cat /proc/net/ip*_tables_names'), '[]\n');
  });

  test('reports rules that it is not permitted to read', async () => {
    const output = await inNamespace(
      'iptables-legacy -P FORWARD DROP; inspect setpriv --bounding-set=-net_admin',
    );
    assertFindings(output, [/^unreadable: the nftables /, /^unreadable: the iptables-legacy /]);
  });
});
