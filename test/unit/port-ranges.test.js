// veer.io/port-ranges: the annotation, the plan, and the maps as Services that share addresses come and go.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { expectedEntries } from '../../dist/agent/costs.js';
import { Problems } from '../../dist/agent/problems.js';
import { compileService } from '../../dist/compile/compile.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { formatPorts } from '../../dist/model/port-ranges.js';
import { planService } from '../../dist/model/service.js';
import { forSeedsAsync } from '../support/seeded.js';
import { CONTEXT, Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';

const SHARED = '192.0.2.1';
const UDP = 17;

const ranged = (text, fields, name = 'rtp') =>
  serviceRecord(name, { clusterIPs: ['10.96.0.1'], annotations: { 'veer.io/port-ranges': text }, ...fields });
const planOf = (service, slices = [], context) => planService(service, slices, { ...CONTEXT, ...context });

const rangesIn = ({ ports }, address = '10.96.0.1') =>
  ports.flatMap(({ protocol, frontends }) =>
    frontends.flatMap((each) =>
      each.lastPort && each.address === address ? `${formatPorts(each)}/${protocol}` : [],
    ),
  );

describe('the annotation', () => {
  const many = (count) =>
    Array.from({ length: count }, (_, index) => `${index + 1}000-${index + 1}100`).join();
  const good = {
    '10000-19999/udp, 7000-7010/tcp': ['10000-19999/UDP', '7000-7010/TCP'],
    ' 7000 - 7010 / TCP,\n  1-65535/Udp\n5/sctp,\n': ['7000-7010/TCP', '1-65535/UDP', '5/SCTP'],
    '7000-7010': ['7000-7010/TCP'],
    '30-40/udp,10-35/udp,12-13/udp,41/udp': ['10-40/UDP', '41/UDP'],
    '': [],
  };
  for (const [text, ranges] of Object.entries(good)) {
    test(`reads ${JSON.stringify(text)}`, () => {
      const plan = planOf(ranged(text));
      assert.deepEqual([rangesIn(plan), plan.problems], [ranges, []]);
    });
  }

  test('takes 16 ranges', () => assert.equal(rangesIn(planOf(ranged(many(16)))).length, 16));

  test('is ignored as a whole, and reported, if a part is bad', () => {
    const bad = [
      '0-5',
      '9-8',
      '1-65536',
      '5-',
      '-5',
      '1-2/icmp',
      '1:2',
      '1-2,rtp',
      '1e3',
      many(17),
      '1,'.repeat(1e5),
    ];
    for (const text of bad) {
      const { ports, problems } = planOf(ranged(text));
      assert.deepEqual(
        [ports.length, problems.length, problems[0].reason],
        [1, 1, 'InvalidAnnotation'],
        text,
      );
      assert.match(problems[0].message, /is ignored; give up to 16 ranges/);
    }
  });
});

describe('the plan', () => {
  const slices = [
    sliceRecord('rtp', ['10.244.0.1', { address: '10.244.0.2', ready: false, serving: false }]),
  ];

  test('backs a range with the ready endpoints of every slice, whatever its ports', () => {
    const portless = sliceRecord('rtp', ['10.244.0.3'], { name: 'portless', ports: [] });
    const [, { cluster }] = planOf(ranged('1-9/udp'), [...slices, portless]).ports;
    assert.deepEqual(
      cluster.map(({ address }) => address),
      ['10.244.0.1', '10.244.0.3'],
    );
  });

  test('has as many entries for a wide range as for a narrow one, and the estimate covers them', () => {
    const [narrow, wide] = ['7-8/udp', '1-65535/udp'].map((text) => ranged(text, { externalIPs: [SHARED] }));
    const counts = (service) =>
      Object.values(compileService('default/rtp', planOf(service, slices))).map((rows) => rows.length);
    assert.deepEqual(counts(wide), counts(narrow));
    // At each of two addresses: the port, the range and its list. And the cluster IP's marker.
    assert.equal(expectedEntries(wide).frontends, 7);
  });

  test("counts ranges in a Service's limit of frontends", () => {
    const externalIPs = Array.from({ length: 11_000 }, (_, index) => `192.0.${index >> 8}.${index & 255}`);
    assert.match(
      planOf(ranged('1-2,4-5', { externalIPs })).excess,
      /its port ranges \(2\).* make 33003 frontends/,
    );
  });

  test("leaves out the API server's port, and marks Nodes' addresses", () => {
    const service = ranged('8000-9000/tcp,8000-9000/udp', { externalIPs: [SHARED, '192.0.2.2'] });
    const plan = planOf(service, [], { apiServers: [{ address: SHARED, port: 8443 }] });
    assert.deepEqual(rangesIn(plan, SHARED), ['8000-8442/TCP', '8444-9000/TCP', '8000-9000/UDP']);
    const atNodes = (nodeAddressesInUse) =>
      planOf(service, [], { nodeAddressesInUse }).ports[1].frontends.flatMap((it) =>
        it.atNode ? it.address : [],
      );
    assert.deepEqual([[], [SHARED], 'unknown'].map(atNodes), [[], [SHARED], [SHARED, '192.0.2.2']]);
  });

  test('shares affinity with a listed port only if that has the same backends, on one port', () => {
    const other = (ports) => sliceRecord('rtp', ['10.244.0.3'], { name: 'other', ports });
    const shared = (more, affinitySeconds = 60) =>
      planOf(ranged('1-9/udp', { affinitySeconds }), [...slices, ...more]).ports.map((it) => it.affinityPort);
    assert.deepEqual(shared([]), [8080, 0]);
    assert.deepEqual(shared([other([])]), [undefined, 0]);
    assert.deepEqual(shared([other([{ name: 'web', protocol: 'TCP', port: 9090 }])]), [undefined, 0]);
    assert.deepEqual(shared([], 0), [undefined, undefined]);
  });
});

describe('the maps', () => {
  /** The Service that the programs would find for a UDP port of the shared address. */
  function ownerOf({ maps }, port) {
    const key = { address: SHARED, protocol: UDP };
    const stored = maps.frontends.get(layout.frontendKey.encode({ ...key, lastPort: 65_535 }));
    if (!stored) return undefined;
    const { first, last } = layout.portList.read(stored, 0);
    const place = first.findIndex((start, index) => start <= port && port <= last[index]);
    if (place < 0) return undefined;
    const range = maps.frontends.get(
      layout.frontendKey.encode({ ...key, port: first[place], lastPort: last[place] }),
    );
    assert.ok(range, 'a listed range is missing');
    const service = maps.services.get(range.subarray(layout.frontend.offsets.serviceId).subarray(0, 8));
    return /\/(\w+)/.exec(service.toString('latin1'))[1];
  }

  const sharing = (number, text, createdAt = number) =>
    ranged(
      text,
      { clusterIPs: [`10.96.0.${number}`], externalIPs: [SHARED], createdAt, ports: [] },
      `s${number}`,
    );

  function conflictsOf({ tables }) {
    const problems = new Problems({ warn() {} }, undefined, () => undefined);
    problems.setConflicts(tables.claims.conflicts());
    return [...problems.list()].map(({ name, message }) => `${name}: ${message}`);
  }

  test('give an overlap to the older Service, and the rest to the younger', async () => {
    const harness = new Harness();
    harness.put(sharing(2, '150-300/udp'), sharing(1, '100-200/udp'));
    await harness.settled();
    assert.deepEqual(
      [100, 200, 201, 301].map((port) => ownerOf(harness.memory, port)),
      ['s1', 's1', 's2', undefined],
    );
    assert.deepEqual(conflictsOf(harness), [
      `s2: the range 150-200/udp at ${SHARED} is not served: it is taken by default/s1`,
    ]);
    harness.removeService('s1');
    await harness.settled();
    assert.deepEqual([ownerOf(harness.memory, 200), conflictsOf(harness)], ['s2', []]);
  });

  test("serve an address's 20 oldest ranges, and report the next", async () => {
    const harness = new Harness();
    for (let number = 21; number > 0; number--) harness.put(sharing(number, `${number}00-${number}10/udp`));
    await harness.settled();
    assert.deepEqual(
      [2000, 2100].map((port) => ownerOf(harness.memory, port)),
      ['s20', undefined],
    );
    assert.match(
      conflictsOf(harness).join('\n'),
      /^s21: .* an address takes 20 ranges of a protocol.*address$/,
    );
    harness.removeService('s1');
    await harness.settled();
    assert.equal(ownerOf(harness.memory, 2100), 's21');
  });

  test('keep a port served after every write, and recover from a crash after any', () =>
    forSeedsAsync(20, async ({ int, pick }) => {
      const harness = new Harness();
      // Port 50 is always in the range of s1, though others may take it.
      const own = () => sharing(1, `${41 + int(10)}-${50 + int(10)}/udp`, 2);
      harness.put(own());
      await harness.settled();
      for (let step = 0; step < 12; step++) {
        const crashes = [];
        const watch = () => {
          const { memory } = harness;
          memory.afterWrite = () => {
            assert.ok(ownerOf(memory, 50));
            crashes.push(memory.copy());
          };
        };
        watch();
        const number = 1 + int(3);
        if (number === 1) harness.put(own());
        else if (int(3) === 0) harness.removeService(`s${number}`);
        else
          harness.put(
            sharing(number, `${45 + int(3)}-${48 + int(5)}/udp,${60 + int(2)}/udp`, 2 * number - 3),
          );
        await harness.settled();
        assert.deepEqual([...harness.refusals], []);
        const expected = harness.memory.contents();

        harness.restart(pick([...crashes, harness.memory.copy()]));
        watch();
        await harness.settled();
        assert.deepEqual([harness.memory.contents(), [...harness.refusals]], [expected, []]);
      }
    }));

  test('are adopted without a write, and their lists are counted', async () => {
    const harness = new Harness();
    harness.put(sharing(1, '100-200/udp,5-6'), sharing(2, '150-300/udp'));
    await harness.settled();
    harness.restart();
    await harness.settled();
    assert.equal(harness.memory.writes, 0);
    assert.equal(harness.tables.used.frontends, harness.memory.maps.frontends.entries.size);
  });
});
