// Which firewall rules stop a flow from using a cached verdict.
import '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { describe, test } from 'node:test';
import { Requirement, RegionDevice, RegionProtocol } from '../../dist/layout/layout.generated.js';
import { numberOf, rangesOfAddresses } from '../../dist/node/firewall/ranges.js';
import { readRuleset } from '../../dist/node/firewall/read/watcher.js';
import { analyse } from '../../dist/node/firewall/analyse.js';
import { buildRegions } from '../../dist/node/firewall/regions.js';
import * as fixtures from '../support/firewall/fixtures/index.js';
import { flushRules, nft } from '../support/native/rule-commands.js';
import { exec } from '../lab/process.js';
import { CNI_PLUGINS } from '../lab/tools.js';

const hostOf = (number) => ({ 4: `10.244.1.${number}`, 6: `fd00:244:0:1::${number}` });

/** A stub of a lab node, with only what the fixtures need. They install their rules in this test's namespace. */
function nodeWith(podCount) {
  const node = { exec, uplink: 'eth0', pods: { cidr: { 4: '10.244.1.0/24', 6: 'fd00:244:0:1::/64' } } };
  const pods = Array.from({ length: podCount }, (_, index) => ({
    ...{ node, name: `p${index}`, veth: `veth${index}`, ip: hostOf(index + 2) },
  }));
  node.lab = { ...pods, families: [4, 6], nodes: [node] };
  const addresses = rangesOfAddresses(['192.0.2.1', 'fd00:1::1']);
  const devices = ['lo', 'eth0', ...pods.map(({ veth }) => veth)].map((name, index) => ({
    ...{ name, ifindex: index + 1, isPod: index > 1 },
  }));
  return { node, pods, facts: { devices, sources: addresses, addresses } };
}

const { node, pods, facts } = nodeWith(3);
const uncached = ({ requirement }) => requirement === Requirement.EVERY_CONNECTION;
const regionsOf = async (ruleset, known = facts) =>
  buildRegions((await analyse(ruleset, known)).requirements).regions.filter(uncached);

const toBigInt = (bound) => (Array.isArray(bound) ? (bound[0] << 64n) | bound[1] : BigInt(bound));

/** Lists which of four flows from a pod to `backend` lie in one of the regions, as in 'tcp/53 udp/53'. */
function flowsIn(regions, family, backend = hostOf(99)) {
  const values = {
    device: RegionDevice.POD,
    client: numberOf(pods[0].ip[family]),
    backend: numberOf(backend[family]),
  };
  const isIn = (protocol, backendPort) => (region) =>
    region.protocols & RegionProtocol[protocol.toUpperCase()] &&
    Object.entries({ ...values, backendPort }).every(
      ([name, value]) => toBigInt(region[name].first) <= value && value <= toBigInt(region[name].last),
    );
  return ['tcp', 'udp']
    .flatMap((protocol) =>
      [53, 8080].flatMap((port) => (regions.some(isIn(protocol, port)) ? `${protocol}/${port}` : [])),
    )
    .join(' ');
}

const [NONE, TCP, UDP] = ['', 'tcp/53 tcp/8080', 'udp/53 udp/8080'];
const ALL = `${TCP} ${UDP}`;

const NFT_OBJECTS = `
  set ports { type inet_service; flags timeout; }
  set hosts { type ipv4_addr; flags timeout; }`;

/** By the table's family and the chain's declaration: the chain's rules, and the IPv4 flows without a cached verdict. */
const NFT = {
  'inet type filter hook forward priority 0': {
    'ct state established accept; tcp dport 8080 accept; drop': NONE,
    'ct state new limit rate 5/second accept': ALL,
    'ct state new accept; ct state established accept; log': NONE,
    'ct direction reply udp sport 53 log': 'udp/53',
    'ip daddr 10.0.0.1 log': NONE,
    'iifname "eth0" ct direction original log': NONE,
    'ct state new add @hosts { ip saddr }': ALL,
    'ip saddr @hosts drop': NONE,
    'udp dport 53 accept; udp sport 1-1023 drop': NONE,
    'tcp sport 1024-65535 accept; tcp dport 1024-65535 accept; meta l4proto tcp log': NONE,
    'tcp sport 32767 drop': NONE,
    'tcp sport 32768 drop': TCP,
    'tcp sport 32768-60999 accept': TCP,
    'tcp sport & 1 == 1 drop': TCP,
    'udp dport 40000 drop': UDP,
    'ct state established accept; udp dport 40000 drop': NONE,
    'ct state new tcp sport @ports drop': TCP,
    'ct state new tcp dport @ports drop': NONE,
    'ip daddr . udp sport { 10.244.1.99 . 40000 } drop': UDP,
    'meta l4proto tcp ct original proto-src 40000 drop': TCP,
    'meta l4proto tcp ct reply proto-dst 40000 drop': TCP,
    'meta l4proto tcp ct original proto-src 22 log': NONE,
    'meta l4proto tcp ct reply proto-src 40000 drop': NONE,
    'ct state new meta mark set jhash ip saddr mod 2': NONE,
    'ct state new meta mark set jhash ip saddr . tcp sport mod 2': TCP,
    'meta mark set symhash mod 2': ALL,
    'tcp flags rst drop': TCP,
    'meta l4proto tcp tcp option maxseg size 1-500 drop': TCP,
    'ether saddr 2:0:0:0:0:1 drop': ALL,
    'meta ipsec exists accept': ALL,
    'rt ipsec exists accept': ALL,
    'ct status assured accept': ALL,
    'ct helper "ftp" accept': ALL,
    'meta mark 1 ct mark 2 ct label 3 iifgroup 4 oifname "eth0" fib daddr type unicast drop': NONE,
    'meta mark set ct mark': NONE,
    'tcp dport 8080 ct mark set 1': 'tcp/8080',
    'ct label 1 ct state established accept; ct label set 1': NONE,
  },
  'inet type filter hook input priority 0': { log: NONE },
  'inet type filter hook prerouting priority -300': {
    'udp dport 4789 notrack': NONE,
    'udp dport 53 notrack': 'udp/53',
    'ct zone set 1': ALL,
    'socket transparent 1 accept': ALL,
    'iifname "eth0" drop': NONE,
    'iifname "veth*" accept; ip saddr 10.244.0.0/16 drop': NONE,
    'fib saddr . iif oif missing drop': NONE,
    'iifgroup != 5 drop': NONE,
  },
  'inet type filter hook prerouting priority 0': {
    'ct state invalid drop': NONE,
  },
  'ip type nat hook prerouting priority -100': {
    'tcp dport 8080 dnat to 10.0.0.1': NONE,
    'tcp dport 8080 numgen random mod 2 0 dnat to 10.0.0.1': 'tcp/8080',
    'udp dport 53 ip saddr @hosts drop': 'udp/53',
    'ct label set 1': NONE,
  },
  'ip type nat hook postrouting priority 100': {
    'masquerade fully-random': NONE,
    'udp sport 61000-65535 masquerade': UDP,
    'meta mark 1 log': ALL,
  },
  'netdev type filter hook ingress device lo priority 0': { 'ip saddr @hosts drop': NONE },
  'bridge type filter hook prerouting priority 0': { 'ip saddr @hosts drop': NONE },
};

const IPSETS = {
  nets: 'hash:net',
  timed: 'hash:ip timeout 60',
  ports: 'bitmap:port range 1-65535',
  lists: 'list:set',
  pairs: 'hash:ip,port',
};

/** Like NFT, but by table and chain. */
const IPTABLES = {
  'filter FORWARD': {
    '-m set --match-set nets src -m set --match-set timed dst -j DROP': NONE,
    '-p udp -m set --match-set ports src -j DROP; -p tcp -m set --match-set nets src -j DROP': UDP,
    '-m set --match-set lists src -j ACCEPT': ALL,
    '-m set --match-set pairs src,src -j ACCEPT': ALL,
    '-m state --state NEW -m set --match-set pairs dst,dst -j ACCEPT': NONE,
    '-p tcp -m multiport --ports 22,443 -j DROP': NONE,
    '-p tcp -m multiport --ports 22,50000 -j DROP': TCP,
    '-p tcp --syn -j TCPMSS --clamp-mss-to-pmtu': TCP,
    '-m mac --mac-source 2:0:0:0:0:1 -j DROP': ALL,
    '-m policy --dir in --pol none -j ACCEPT': ALL,
    '-m conntrack --ctstatus ASSURED -j ACCEPT': ALL,
    '-m physdev --physdev-is-in -m devgroup --src-group 1 -m addrtype --dst-type UNICAST -m connmark --mark 1 -j DROP':
      NONE,
    '-m conntrack --ctstate NEW -m recent --set': ALL,
    '-p udp -m conntrack --ctstate NEW -j NFQUEUE --queue-num 101 --queue-bypass': UDP,
  },
  'raw PREROUTING': {
    '-m rpfilter --invert -j DROP': NONE,
    '-m set --match-set nets src -j DROP': NONE,
    '-i veth+ -j ACCEPT; -m set --match-set nets src -j DROP': NONE,
    '-p udp -j CT --zone 5': UDP,
  },
  'mangle PREROUTING': {
    '-j HMARK --hmark-tuple src,sport --hmark-mod 2 --hmark-rnd 1': ALL,
    '-j CONNMARK --restore-mark': NONE,
    '-j CONNMARK --save-mark': ALL,
  },
};

/** Each sample is a base chain of its own, so that all are loaded in one transaction and read once. */
async function assertSamples(samples, chainOf) {
  const ruleset = await readRuleset();
  const found = {};
  for (const [index, text] of Object.keys(samples).entries())
    found[text] = flowsIn(await regionsOf({ ...ruleset, baseChains: [chainOf(ruleset, index)] }), 4);
  assert.deepEqual(found, samples);
}

describe('single rules', () => {
  for (const [declaration, samples] of Object.entries(NFT)) {
    test(`nft: ${declaration}`, async () => {
      const [, family, hook] = declaration.match(/(\w+) (.*)/);
      const chains = Object.keys(samples).map((rules, index) => `chain c${index} { ${hook}; ${rules}; }`);
      await nft(`flush ruleset\ntable ${family} t { ${NFT_OBJECTS}\n${chains.join('\n')}\n}`);
      await assertSamples(samples, ({ baseChains }, index) =>
        baseChains.find(({ name }) => name === `c${index}`),
      );
    });
  }

  for (const backend of ['nft', 'legacy']) {
    test(`iptables-${backend}`, async () => {
      const sets = Object.entries(IPSETS).map(([name, type]) => `create ${name} ${type}\n`);
      await exec(['ipset', '-exist', 'restore'], { input: sets.join('') });
      for (const [location, samples] of Object.entries(IPTABLES)) {
        const [table, base] = location.split(' ');
        const rules = Object.keys(samples).flatMap((text, index) => [
          `:c${index} -`,
          `-A ${base} -j c${index}`,
          ...text.split('; ').map((rule) => `-A c${index} ${rule}`),
        ]);
        await exec([`iptables-${backend}-restore`], { input: `*${table}\n${rules.join('\n')}\nCOMMIT\n` });
        await assertSamples(samples, (ruleset, index) => {
          const hooked = ruleset.baseChains.find(
            (chain) =>
              `${chain.table} ${chain.name}` === location &&
              chain.backend.endsWith(backend === 'nft' ? 'nftables' : backend),
          );
          return Object.assign(ruleset.find(hooked, `c${index}`), { hook: hooked.hook });
        });
      }
    });
  }
});

describe('with the kubelet and portmap', () => {
  const policies = [
    { pod: pods[0], egress: [pods[1]] },
    { pod: pods[1], ingress: [pods[0]] },
  ];

  const portmap = () =>
    exec([join(CNI_PLUGINS, 'portmap')], {
      input: JSON.stringify({
        ...{ cniVersion: '1.0.0', name: 'lab', type: 'portmap' },
        runtimeConfig: {
          portMappings: ['tcp', 'udp'].map((protocol) => ({ hostPort: 8090, containerPort: 8080, protocol })),
        },
        prevResult: {
          cniVersion: '1.0.0',
          ips: [{ address: `${pods[2].ip[4]}/24` }, { address: `${pods[2].ip[6]}/64` }],
        },
      }),
      env: {
        PATH: process.env.PATH,
        CNI_COMMAND: 'ADD',
        CNI_CONTAINERID: 'p',
        CNI_NETNS: '/none',
        CNI_IFNAME: 'eth0',
        CNI_PATH: CNI_PLUGINS,
      },
    });

  const CNIS = [
    ['kindnet', {}],
    ...['nft', 'legacy', 'nftables'].map((backend) => ['flannel', { backend }]),
    ...['nft', 'legacy'].flatMap((backend) => [
      ['calico', { backend }],
      ['calico', { backend, policies, vxlan: true }],
    ]),
  ];

  test('the usual CNIs leave every verdict to be cached', async (t) => {
    await flushRules();
    await portmap();
    for (const backend of ['nft', 'legacy']) await fixtures.kubelet(node, { backend });
    for (const [name, options] of CNIS) {
      await t.test(
        `${name} with ${options.backend ?? 'nft'}${options.policies ? ', policies and VXLAN' : ''}`,
        async () => {
          const installed = await fixtures[name](node, options);
          const regions = await regionsOf(await readRuleset());
          await installed.remove();
          for (const family of [4, 6])
            for (const backend of [pods[1].ip, pods[2].ip, hostOf(99)])
              assert.equal(flowsIn(regions, family, backend), NONE);
          // The tunnel's own port is not tracked.
          assert.deepEqual(
            regions.filter(({ backendPort }) => backendPort.first !== 4789),
            [],
          );
        },
      );
    }
  });

  test("kindnet's queue sees each connection of a pod with a policy", async () => {
    await fixtures.kindnet(node, { policies: [policies[1]] });
    const table = 'inet kindnet-network-policies';
    // Not every kernel has nft_queue. The analysis treats a log group much like a queue.
    const replace = (action) => nft(`flush chain ${table} engine; add rule ${table} engine ${action}`);
    await replace('queue flags bypass to 101').catch(() => replace('log group 101 accept'));
    const regions = await regionsOf(await readRuleset());
    for (const family of [4, 6]) {
      assert.equal(flowsIn(regions, family, pods[1].ip), ALL);
      assert.equal(flowsIn(regions, family, pods[2].ip), NONE);
    }
  });
});
