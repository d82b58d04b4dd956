// What `kubectl veer check` makes of its probes, on clusters larger than the lab's.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { describeCheck } from '../../dist/plugin/check/describe.js';
import { findingsOf } from '../../dist/plugin/check/findings.js';
import { FULL_MESH, peersOf } from '../../dist/plugin/check/pairs.js';
import { sharedAddressFindings } from '../../dist/plugin/check/unchecked.js';

const VXLAN = { kind: 'vxlan', port: 8472 };
const ANSWERED = { result: 'answered', cause: 'none', message: '', fix: '', milliseconds: 0.25 };
const failure = (cause, more) => ({
  result: 'unanswered',
  cause,
  message: cause,
  fix: `mend ${cause}`,
  ...more,
});
const SILENT = failure('left_unanswered', { tunnel: VXLAN });
const TOO_LARGE = failure('large_packets', { size: { expected: 1450, largest: 1350 } });

const nodesOf = (count) => Array.from({ length: count }, (_, index) => `n${index + 1}`);
const numberOf = (node) => Number(node.slice(1));

/** `fault(from, to, family)` gives a failure, or nothing for an answer. DNS has a server on n1 and on n2. */
async function checked(count, fault, { dns = fault, families = ['IPv4'], again = () => undefined } = {}) {
  const nodes = nodesOf(count);
  const trial = (outcome, from, to, family) => ({
    ...{ from, to, family, address: `10.244.${numberOf(to)}.2` },
    ...(outcome(from, to, family) || ANSWERED),
  });
  const pairs = families.flatMap((family) =>
    [...peersOf(nodes)].flatMap(([from, peers]) => peers.map((to) => trial(fault, from, to, family))),
  );
  const queries = nodes.flatMap((from) => nodes.slice(0, 2).map((to) => trial(dns, from, to, 'IPv4')));
  const results = { pairs, dns: queries, families };
  const findings = await findingsOf(results, async (each) => again(each));
  return { ...results, ok: findings.length === 0, nodes, sampled: count > FULL_MESH, findings, notes: [] };
}

const problemsOf = async (...args) => (await checked(...args)).findings.map(({ problem }) => problem);
const between =
  (isBroken, outcome = SILENT) =>
  (from, to, family) =>
    from !== to && isBroken(from, to, family) && outcome;
const healthy = () => undefined;

test('every node probes itself and up to ten others, which probe it too', () => {
  for (const count of [...Array(40).keys()].map((index) => index + 1).concat(257, 1000)) {
    const peers = peersOf(nodesOf(count));
    assert.equal(peers.size, count);
    for (const [node, own] of peers) {
      assert.equal(new Set(own).size, own.length);
      assert.equal(own.length, Math.min(count, FULL_MESH), `${count} nodes`);
      assert.ok(own.includes(node) && own.every((peer) => peers.get(peer).includes(node)));
    }
  }
});

for (const count of [4, 11, 300]) {
  describe(`the common cause on ${count} nodes`, () => {
    const cases = [
      ['nothing fails', healthy, []],
      ['every link', between(() => true), ['Connections fail between all nodes.']],
      ['one node', between((...ends) => ends.includes('n3')), ['Connections fail to and from n3.']],
      [
        'a node that has a DNS server',
        between((...ends) => ends.includes('n1')),
        ['Connections fail to and from n1.'],
      ],
      ['all of one node', (...ends) => ends.includes('n3') && SILENT, ['Connections fail to and from n3.']],
      [
        'two nodes',
        between((...ends) => ends.includes('n3') || ends.includes('n4')),
        ['Connections fail to and from n3 and n4.'],
      ],
      ['out of one node', between((from) => from === 'n3'), ['Connections fail from n3 to other nodes.']],
      ['into one node', between((_, to) => to === 'n3'), ['Connections fail from other nodes to n3.']],
      [
        'into two nodes',
        between((_, to) => ['n3', 'n4'].includes(to)),
        ['Connections fail from other nodes to n3 and n4.'],
      ],
      [
        'one link',
        between((...ends) => ends.includes('n3') && ends.includes('n4')),
        ['Connections fail between n3 and n4.'],
      ],
      [
        'one way of a link',
        between((from, to) => from === 'n4' && to === 'n3'),
        ['Connections fail from n4 to n3.'],
      ],
      [
        'within one node',
        (from, to) => from === 'n3' && to === 'n3' && SILENT,
        ['Connections fail from a pod to itself on n3.'],
      ],
      [
        'large packets, and one node altogether',
        (from, to) => from !== to && ([from, to].includes('n3') ? SILENT : TOO_LARGE),
        [
          'Connections fail to and from n3.',
          'Large packets are lost between all nodes. The largest that always passes has 1350 bytes.',
        ],
      ],
    ];
    for (const [name, fault, expected] of cases)
      test(name, async () => assert.deepEqual(await problemsOf(count, fault), expected));

    test('two groups', async () => {
      const isFar = (node) => numberOf(node) > Math.ceil(count * 0.5);
      const { findings } = await checked(
        count,
        between((from, to) => isFar(from) !== isFar(to)),
      );
      assert.deepEqual(
        findings.map(({ scope }) => scope),
        ['partition'],
      );
      const sides = [true, false].map((side) =>
        nodesOf(count)
          .filter((node) => isFar(node) === side)
          .sort()
          .join(),
      );
      assert.ok(sides.includes(findings[0].nodes.join()));
    });
  });
}

describe('a second probe, with a listener', () => {
  const everywhere = between(() => true);

  test('shows that the overlay is blocked, for both families at once', async () => {
    const again = () => failure('never_arrived', { tunnel: VXLAN });
    const { findings } = await checked(50, everywhere, { families: ['IPv4', 'IPv6'], again });
    assert.deepEqual(
      findings.map(({ problem, families, cause, fix }) => [problem, families, cause, fix]),
      [
        [
          'Connections fail between all nodes. Something blocks the VXLAN overlay (UDP port 8472).',
          ['IPv4', 'IPv6'],
          'never_arrived',
          'mend never_arrived',
        ],
      ],
    );
  });

  test("shows that the nodes' own firewalls block the overlay", async () => {
    const again = () => failure('dropped', { tunnel: VXLAN, drop: { hook: 'input' } });
    assert.match((await problemsOf(5, everywhere, { again })).join(), /Something blocks the VXLAN overlay/);
  });

  test('does not blame the overlay for a drop behind it', async () => {
    const again = () => failure('dropped', { tunnel: undefined, drop: { hook: 'forward' } });
    assert.deepEqual(await problemsOf(5, everywhere, { again }), ['Connections fail between all nodes.']);
  });

  for (const [sender, receiver] of [
    ['n1', 'n2'],
    ['n2', 'n1'],
  ]) {
    test(`shows that only packets from ${sender} are lost`, async () => {
      const again = ({ from }) => failure(from === sender ? 'never_arrived' : 'reply_lost');
      const [{ problem, cause }] = (await checked(2, everywhere, { again })).findings;
      assert.ok(
        problem.endsWith(
          `Packets pass from ${receiver} to ${sender}, but not from ${sender} to ${receiver}.`,
        ),
      );
      assert.equal(cause, 'never_arrived');
    });
  }

  test('that is answered leaves the finding, and says so', async () => {
    const [{ evidence }] = (await checked(3, everywhere, { again: () => ANSWERED })).findings;
    assert.match(evidence[0], /the loss comes and goes/);
  });

  test('is made a few times at most', async () => {
    let count = 0;
    const several = between((from, to, family) => {
      const [dead, deaf] = family === 'IPv4' ? ['n10', 'n100'] : ['n20', 'n200'];
      return [from, to].includes(dead) || to === deaf || [from, to].every((node) => /^n5[01]$/.test(node));
    });
    await checked(300, several, { families: ['IPv4', 'IPv6'], again: () => void count++ });
    assert.equal(count, 6);
  });
});

test('a fault of one family is named as such', async () => {
  const fault = between((from, to, family) => family === 'IPv6');
  assert.deepEqual(await problemsOf(3, fault, { families: ['IPv4', 'IPv6'] }), [
    'Connections over IPv6 fail between all nodes.',
  ]);
});

test('the NAT adapter is named even if only one node announces it', async () => {
  const own = failure('overlay_address', { tunnel: { ...VXLAN, destination: '10.0.2.15' } });
  const fault = (from, to) => from !== to && (to === 'n1' ? own : from === 'n1' && SILENT);
  const [finding, ...others] = (await checked(3, fault)).findings;
  assert.deepEqual([finding.nodes, finding.cause, others], [['n1'], 'overlay_address', []]);
  assert.match(
    finding.problem,
    /to 10\.0\.2\.15, which is the sender's own address on n2 and n3\. .*NAT adapter/,
  );
});

test('Nodes that share an address are named', () => {
  const node = (name, address) => ({
    metadata: { name },
    status: { addresses: [{ type: 'InternalIP', address }] },
  });
  const findings = sharedAddressFindings([
    node('a', '10.0.2.15'),
    node('b', '192.168.50.12'),
    node('c', '10.0.2.15'),
  ]);
  assert.deepEqual(
    findings.map(({ nodes }) => nodes),
    [['a', 'c']],
  );
});

describe('DNS', () => {
  const refused = failure('not_listening', { result: 'refused' });
  const cases = [
    ['no server', healthy, () => refused, ['Cluster DNS is down: no server answers any node.']],
    ['one server', healthy, (_, to) => to === 'n2' && SILENT, ['Cluster DNS fails at 10.244.2.2 on n2.']],
    ['one client', healthy, (from) => from === 'n4' && SILENT, ['Queries to cluster DNS fail from n4.']],
    [
      'no server, behind a broken network',
      between(() => true),
      (from, to) => (from === to ? refused : SILENT),
      ['Connections fail between all nodes.', 'Cluster DNS is down: no server answers any node.'],
    ],
    [
      'a silent server, where only large packets are lost',
      between(() => true, TOO_LARGE),
      between((_, to) => to === 'n2'),
      [
        'Large packets are lost between all nodes. The largest that always passes has 1350 bytes.',
        'Queries to cluster DNS fail from n1, n3 and n4.',
      ],
    ],
  ];
  for (const [name, fault, dns, expected] of cases)
    test(name, async () => assert.deepEqual(await problemsOf(4, fault, { dns }), expected));
});

describe('the text', () => {
  test('has a matrix for a small cluster', async () => {
    assert.deepEqual(
      describeCheck(
        await checked(
          3,
          between((_, to) => to === 'n2'),
        ),
      ),
      [
        'IPv4 FROM \\ TO   n1      n2           n3      DNS',
        'n1               0.3ms   unanswered   0.3ms   1 of 2 fail',
        'n2               0.3ms   0.3ms        0.3ms   0.3ms',
        'n3               0.3ms   unanswered   0.3ms   1 of 2 fail',
        '',
        'Connections fail from other nodes to n2.',
        '  From n1 to n2: left_unanswered',
        '  Fix: mend left_unanswered.',
        '',
        '3 nodes, 15 probes: 4 failed, 1 finding.',
      ],
    );
  });

  test('stays short for a large one', async () => {
    assert.deepEqual(describeCheck(await checked(1000, healthy)), [
      '1000 nodes, 13000 probes, a sample of the pairs: all answered.',
    ]);
    const lines = describeCheck(
      await checked(
        1000,
        between(() => true),
      ),
    );
    assert.ok(lines.length < 30 && lines.includes('and 11978 more, which -o json lists'), lines.join('\n'));
  });
});
