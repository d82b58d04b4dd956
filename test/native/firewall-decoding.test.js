// Rules that nft, iptables-nft and iptables-legacy have written are all decoded into one form.
import '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import { readRuleset } from '../../dist/node/firewall/read/watcher.js';
import { Trait } from '../../dist/node/firewall/rules.js';
import { FORWARD, handlesIn, nft, resetFirewall, restore, sh } from '../support/native/rule-commands.js';
import { baseChain } from '../support/native/rule-lookup.js';
import { IPTABLES, NFT, NFT_OBJECTS } from '../support/native/rule-samples.js';
import { EVERY_TRAIT, rangesText, ruleText } from '../support/native/rule-text.js';

/** Compares a chain's decoded rules with the samples. `ids` has each sample's rule id, in order. */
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

describe('decoding', () => {
  beforeEach(resetFirewall);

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
        for (const location of Object.keys({ ...IPTABLES.both, ...IPTABLES[family] })) {
          const samples = { ...IPTABLES.both[location], ...IPTABLES[family][location] };
          const [table, name] = location.split(' ');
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
              ? await handlesIn(`${family} ${location}`)
              : Object.keys(samples).map((_, index) => index + 1);
          assertDecoded(baseChain(await readRuleset(), `${backend} ${family} ${location}`), ids, samples);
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

  test('a chain summarises its rules, and selects them by trait', async () => {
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
