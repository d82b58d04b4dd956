// veer.io/source-ranges and veer.io/answer-ping, from the annotation to the maps and to `veer explain -f`.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { describe as sentences } from '../../dist/cli/explain/sentences.js';
import { parseSnapshot } from '../../dist/cli/explain/snapshot.js';
import { loadSettings } from '../../dist/config/load.js';
import { frontend, Outside } from '../../dist/layout/layout.generated.js';
import { MAX_OUTSIDE_RANGES, outsideRangesOf } from '../../dist/model/source-ranges.js';
import { formatCidr } from '../../dist/support/address.js';
import * as objects from '../lab/objects.js';
import { Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';

const KEY = 'veer.io/source-ranges';
const hosts = (count) => Array.from({ length: count }, (_, at) => `10.0.${at >> 8}.${at & 255}`);
const manyRanges = (count) =>
  hosts(count)
    .map((host) => `${host}/32`)
    .join();

function read(annotations) {
  const problems = [];
  const ranges = outsideRangesOf(annotations, (_, message) => problems.push(message));
  return { ranges: ranges && [ranges.IPv4, ranges.IPv6].map((each) => each?.map(formatCidr)), problems };
}

describe('the annotation', () => {
  test('is read as people write it, and leaves no family open that it does not name', () => {
    for (const [text, ...ranges] of [
      ['192.0.2.0/24', ['192.0.2.0/24'], []],
      [' 192.0.2.9/24 ,\n2001:DB8::/32\t192.0.2.0/24,\n', ['192.0.2.0/24'], ['2001:db8::/32']],
      ['0.0.0.0/0, 10.0.0.0/8', undefined, []],
      ['::/0', [], undefined],
    ])
      assert.deepEqual(read({ [KEY]: text }), { ranges, problems: [] });
    assert.equal(read({ [KEY]: `,${manyRanges(MAX_OUTSIDE_RANGES)},` }).ranges[0].length, MAX_OUTSIDE_RANGES);
  });

  test('fails closed on any mistake, and says so', () => {
    for (const [annotations, cause] of [
      [{ [KEY]: '' }, /is empty/],
      [{ [KEY]: ' , ' }, /is empty/],
      [{ [KEY]: '0.0.0.0/0, ::/0, 10.0.0.0/33' }, /"10.0.0.0\/33" is not a CIDR/],
      [{ [KEY]: '192.0.2.1' }, /is not a CIDR.*198.51.100.7\/32/],
      [{ [KEY]: '\x1b[2J' }, /"\\u001b\[2J"/],
      [{ [KEY]: `,${manyRanges(MAX_OUTSIDE_RANGES + 1)}` }, /over 4096 entries/],
      [{ 'veer.io/source-range': '0.0.0.0/0' }, /misspelt/],
      [{ 'veer.io/sourceRanges': '0.0.0.0/0' }, /misspelt/],
    ]) {
      const { ranges, problems } = read(annotations);
      assert.deepEqual(ranges, [[], []]);
      assert.match(problems.join(), cause);
      assert.match(problems.join(), /every outside client is dropped/);
    }
  });

  test('is not mistaken for another key', () => {
    for (const key of ['veer.io/port-ranges', 'veer.io/service-name'])
      assert.deepEqual(read({ [key]: 'x' }), { ranges: undefined, problems: [] });
  });
});

const web = (annotations, fields) =>
  serviceRecord('web', { clusterIPs: ['10.96.0.10'], externalIPs: ['192.0.2.1'], annotations, ...fields });
const frontendsIn = ({ memory }) =>
  [...memory.maps.frontends.entries.values()].map((row) => frontend.read(row, 0));
const outsideAt = (harness, address) =>
  frontendsIn(harness).find(({ key }) => key.port && key.address === address).outside;
const SIZES = { services: 64, ranges: 64, backends: 64, members: 64, frontends: 64 };

describe('a Service that keeps its last state', () => {
  const REFUSALS = {
    TooLarge: (ranges) => [web({ [KEY]: ranges }), sliceRecord('web', hosts(100))],
    TableFull: (ranges) => [web({ [KEY]: ranges }), sliceRecord('web', hosts(60))],
  };
  const table = [
    [undefined, '203.0.113.0/24', Outside.CLOSED],
    [undefined, 'nonsense', Outside.CLOSED],
    [undefined, '0.0.0.0/0', Outside.OPEN],
    ['203.0.113.0/24', '203.0.113.0/25', Outside.CLOSED],
    ['203.0.113.0/24', '203.0.113.0/24', Outside.IN_RANGES],
    ['203.0.113.0/24', '203.0.113.0/24, 198.51.100.0/24', Outside.IN_RANGES],
  ];
  for (const [reason, refused] of Object.entries(REFUSALS)) {
    test(`is closed only if it admits a client that is now barred: ${reason}`, async () => {
      for (const [before, after, wanted] of table) {
        for (const restarts of [false, true]) {
          const harness = new Harness(SIZES);
          harness.put(web(before ? { [KEY]: before } : {}), sliceRecord('web', hosts(2)));
          await harness.settled();
          harness.put(...refused(after));
          if (restarts) harness.restart();
          await harness.settled();
          assert.deepEqual(
            [
              harness.refusals.get('default/web'),
              outsideAt(harness, '192.0.2.1'),
              outsideAt(harness, '10.96.0.10'),
            ],
            [reason, wanted, Outside.OPEN],
            `${before} to ${after}`,
          );
          assert.equal(harness.closed.length > 0, wanted === Outside.CLOSED);

          harness.put(web({ [KEY]: '198.51.100.0/24' }), sliceRecord('web', hosts(2)));
          await harness.settled();
          assert.equal(outsideAt(harness, '192.0.2.1'), Outside.IN_RANGES);
          assert.equal(harness.memory.maps.ranges.entries.size, 1);
        }
      }
    });
  }
});

test('a shared address answers pings while any Service is ready, with no conflict, and a restart writes nothing', async () => {
  const annotations = { 'veer.io/answer-ping': ' True ', [KEY]: '203.0.113.0/24' };
  const ports = [{ name: 'web', protocol: 'TCP', port: 81, nodePort: 0 }];
  const harness = new Harness(SIZES);
  const pinged = async () => {
    await harness.settled();
    return frontendsIn(harness)
      .flatMap(({ key }) => (key.protocol === 1 ? key.address : []))
      .sort();
  };
  harness.put(
    web(annotations),
    web(annotations, { name: 'younger', createdAt: 2, clusterIPs: ['10.96.0.11'], ports }),
  );
  assert.deepEqual(await pinged(), []);
  harness.put(sliceRecord('web', hosts(1)), sliceRecord('younger', hosts(1)));
  assert.deepEqual(await pinged(), ['10.96.0.10', '10.96.0.11', '192.0.2.1']);
  assert.deepEqual([...harness.tables.claims.conflicts()], []);
  harness.restart();
  assert.equal(await harness.settled(), 0);
  harness.put(sliceRecord('web', [{ address: '10.0.0.1', ready: false, terminating: true }]));
  assert.deepEqual(await pinged(), ['10.96.0.11', '192.0.2.1']);
});

describe('veer explain -f', () => {
  async function says(from, to, annotations, { flags = {}, ready = true, ...spec } = {}) {
    const items = [
      objects.service('web', {
        clusterIP: '10.96.0.10',
        externalIPs: ['192.0.2.1', '192.168.50.11', '192.168.50.12'],
        annotations,
        ...spec,
      }),
      objects.endpointSlice('web', { endpoints: [{ address: '10.244.2.5', nodeName: 'n2', ready }] }),
      ...[1, 2].map((n) =>
        objects.node(`n${n}`, { addresses: [`192.168.50.1${n}`], podCIDRs: [`10.244.${n}.0/24`] }),
      ),
    ];
    const snapshot = parseSnapshot(JSON.stringify({ apiVersion: 'v1', kind: 'List', items }), 'f');
    const { settings } = await loadSettings(new Map(Object.entries(flags)));
    const query = parseQuery(from, `${to}:80/tcp`);
    const source = new OfflineSource(snapshot, { settings, guessesClusterCidr: true, nodeName: 'n1' }, query);
    return sentences(await explain(query, source)).join('\n');
  }
  const limited = { [KEY]: '203.0.113.2/32' };
  const ping = { 'veer.io/answer-ping': 'true' };
  const table = [
    [['203.0.113.2', '192.0.2.1', limited], /^Forwarded[^]*source-ranges admits this client/],
    [
      ['203.0.113.3', '192.0.2.1', limited],
      /^Dropped: 203.0.113.3 is outside the veer.io\/source-ranges of default\/web \(203.0.113.2\/32\)/,
    ],
    [['203.0.113.3', '10.96.0.10', limited], /^Forwarded/],
    [['10.244.1.9', '192.0.2.1', limited], /^Forwarded[^]*does not bind this node or its pods/],
    [['192.168.50.12', '192.0.2.1', limited], /^Dropped[^]*other nodes and their pods too/],
    [
      ['203.0.113.2', '192.0.2.1', { [KEY]: 'x' }],
      /^Dropped: .* admits no outside client[^]*"x" is not a CIDR/,
    ],
    [['node', '10.96.0.10', {}], /no ping to 10.96.0.10: that takes --answer-ping/],
    [['node', '10.96.0.10', {}, { flags: { 'answer-ping': 'true' } }], /answers a ping/],
    [
      ['node', '10.96.0.10', { 'veer.io/answer-ping': 'false' }, { flags: { 'answer-ping': 'true' } }],
      /no ping/,
    ],
    [['node', '10.96.0.10', { 'veer.io/answer-ping': 'yes' }], /no ping[^]*"yes" is ignored/],
    [['node', '10.96.0.10', ping, { ready: false }], /no ping .* no ready endpoint/],
    [['node', '192.168.50.11', ping], /no ping .* a node's address/],
    [['node', '192.168.50.12', ping], /no ping .* a node's address/],
    [['203.0.113.3', '192.0.2.1', { ...ping, ...limited }], /no ping .* outside the source ranges/],
    [['203.0.113.3', '192.0.2.1', ping, { externalTrafficPolicy: 'Local' }], /no ping .* Local/],
  ];
  for (const [query, pattern] of table)
    test(JSON.stringify(query), async () => assert.match(await says(...query), pattern));
});
