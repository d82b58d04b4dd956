// Random histories over few names and addresses, so that Services collide all the time.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { compileService, compileServiceCidrs } from '../../dist/compile/compile.js';
import { rangesIdOf, setIdOf } from '../../dist/compile/ids.js';
import { byTable, readRow, TABLE_NAMES } from '../../dist/compile/rows.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { compareClaims } from '../../dist/model/claims.js';
import { planService } from '../../dist/model/service.js';
import { parseCidr } from '../../dist/support/address.js';
import { Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';
import { forSeedsAsync } from '../support/seeded.js';

const { FrontendKind, FrontendFlag, BackendFlag } = layout;
const NAMES = ['a', 'b', 'c', 'd'];
const SLICE_NAMES = ['s1', 's2', 's3', 's4', 's5', 's6'];
const CLUSTER_IPS = ['10.96.0.1', '10.96.0.2', '10.96.0.3', 'fd00:96::1'];
const OUTER_IPS = ['192.0.2.1', '192.0.2.2', '2001:db8::1', ...CLUSTER_IPS];
const PORTS = [
  { name: 'web', protocol: 'TCP' },
  { name: 'dns', protocol: 'UDP' },
];

function randomService({ int, pick, list }) {
  return serviceRecord(pick(NAMES), {
    createdAt: 1 + int(3),
    type: 'LoadBalancer',
    clusterIPs: int(10) ? [pick(CLUSTER_IPS), pick(CLUSTER_IPS)] : [],
    externalIPs: list(2, () => pick(OUTER_IPS)),
    ingress: list(2, () => ({ ip: pick(OUTER_IPS), mode: 'VIP' })),
    sourceRanges: list(3, () => pick(['203.0.113.0/24', '198.51.100.0/25', '192.168.0.0/16', 'fd00::/8'])),
    ports: PORTS.filter(() => int(4)).map((port) => ({
      ...port,
      port: 80 + int(2),
      nodePort: pick([0, 30000]),
    })),
    externalLocal: !int(2),
    internalLocal: !int(3),
    affinitySeconds: pick([0, 60]),
  });
}

function randomSlice({ int, pick, list }) {
  const addressType = int(4) ? 'IPv4' : 'IPv6';
  const endpoints = list(4, () => ({
    address: `${addressType === 'IPv4' ? '10.244.0.' : 'fd00:244::'}${1 + int(6)}`,
    ...{ ready: int(4) > 0, serving: int(4) > 0, terminating: !int(4) },
    ...{ nodeName: pick(['here', 'there']), forZones: list(1, () => pick(['east', 'west'])) },
  }));
  const ports = PORTS.filter(() => int(5)).map((port) => ({ ...port, port: 8080 + int(2) }));
  return sliceRecord(pick(NAMES), endpoints, { name: pick(SLICE_NAMES), addressType, ports });
}

function randomEvent(harness, random) {
  const { int, pick, list } = random;
  const kind = int(20);
  if (kind < 7) harness.put(randomService(random));
  else if (kind < 15) harness.put(randomSlice(random));
  else if (kind < 17) harness.removeService(pick(NAMES));
  else if (kind < 19) harness.removeSlice(pick(SLICE_NAMES));
  else {
    const serviceCidrs = list(2, () => parseCidr(pick(['10.96.0.0/30', 'fd00:96::/108'])));
    harness.setContext({ zone: pick(['', 'east']), nodeName: pick(['here', 'there']), serviceCidrs });
  }
}

/** Compiles every Service at once, and settles the claims by brute force. */
function freshCompile({ services, slices, context }) {
  const rows = byTable((table) => [...compileServiceCidrs(context.serviceCidrs)[table]]);
  const claims = [];
  for (const service of services.values()) {
    const own = [...slices.values()].filter((slice) => slice.serviceName === service.name);
    const entries = compileService(`default/${service.name}`, planService(service, own, context));
    for (const table of TABLE_NAMES) if (table !== 'frontends') rows[table].push(...entries[table]);
    for (const row of entries.frontends) {
      const { key, kind } = readRow(layout.frontend, row);
      claims.push({ service, row, key, kind: kind === FrontendKind.CLUSTER_IP ? 'clusterIP' : 'other' });
    }
  }
  const clusterIPs = new Set(claims.flatMap(({ kind, key }) => (kind === 'clusterIP' ? key.address : [])));
  const taken = new Set();
  for (const { row, key, kind } of claims.sort(compareClaims)) {
    if (taken.has(JSON.stringify(key)) || (kind !== 'clusterIP' && clusterIPs.has(key.address))) continue;
    taken.add(JSON.stringify(key));
    rows.frontends.push(row);
  }
  return byTable((table) => rows[table].map((row) => Buffer.from(row, 'latin1').toString('hex')).sort());
}

/** Ids are hashes of content, so what hashes to its id is whole. */
function assertSetIsWhole({ backends, members }, serviceId, { id, count }) {
  if (count === 0) return;
  const found = Array.from({ length: count }, (_, slot) => {
    const value = backends.get(layout.backendKey.encode({ setId: id, slot }));
    assert.ok(value, 'a slot is missing');
    const { address, port, flags } = layout.backend.read(value, 0);
    assert.ok(members.get(layout.memberKey.encode({ serviceId, address, port })), 'a backend is no member');
    return { address, port, local: (flags & BackendFlag.ON_NODE) !== 0 };
  });
  assert.equal(setIdOf(serviceId, found), id);
}

function rangesOf({ ranges }, id) {
  return [...ranges.entries.keys()]
    .map((key) => layout.rangeKey.read(Buffer.from(key, 'hex'), 0))
    .filter(({ rangesId }) => rangesId === id)
    .map(({ address, prefixLength }) => ({
      address,
      prefixLength: prefixLength - (address.includes(':') ? 96 : 192),
    }));
}

function assertFrontendsResolve(maps) {
  for (const value of maps.frontends.entries.values()) {
    const { key, serviceId, cluster, local, flags, rangesId } = layout.frontend.read(value, 0);
    if (key.protocol === 0) continue;
    const service = maps.services.get(value.subarray(layout.frontend.offsets.serviceId).subarray(0, 8));
    assert.ok(service, 'a frontend has no Service');
    assertSetIsWhole(maps, serviceId, cluster);
    if (flags & FrontendFlag.LOCAL_POLICY) assertSetIsWhole(maps, serviceId, local);
    const name = service.toString('utf8', 0, service.indexOf(0));
    if (rangesId !== 0n) assert.equal(rangesIdOf(name, rangesOf(maps, rangesId)), rangesId);
  }
}

/** Plays a history in which any write may be the agent's last, or may fail. */
async function play(harness, random, timers) {
  let broken;
  let atDeath;
  let failures = 0;
  const observe = (memory) => {
    memory.isOutOfMemory = () => failures > 0 && !random.int(10) && failures-- > 0;
    memory.afterWrite = () => {
      if (memory !== harness.memory) return;
      if (!random.int(60)) atDeath ??= memory.copy();
      try {
        assertFrontendsResolve(memory.maps);
      } catch (error) {
        broken ??= error;
      }
    };
    return memory;
  };
  observe(harness.memory);
  for (let events = 5 + random.int(25); events > 0; events--) {
    randomEvent(harness, random);
    if (!random.int(3)) await nextTurn();
    if (!random.int(4)) {
      await harness.settled();
      failures = random.int(2);
    }
    if (atDeath) harness.restart(observe(atDeath));
    atDeath = undefined;
  }
  failures = 0;
  await harness.settled();
  timers.runAll();
  await harness.settled();
  assert.ifError(broken);
}

test('any history ends in the maps of a fresh compile, and every write leaves each frontend whole', (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  return forSeedsAsync(30, async (random) => {
    const harness = new Harness();
    await play(harness, random, t.mock.timers);
    assert.deepEqual(harness.memory.contents(), freshCompile(harness));
    assert.deepEqual([...harness.refusals], []);
  });
});

test('tables that are too small never overflow, and lose count of nothing', (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  return forSeedsAsync(30, async (random) => {
    const size = () => 4 + random.int(24);
    const harness = new Harness({ services: size(), backends: size(), members: size(), frontends: size() });
    await play(harness, random, t.mock.timers);
    assert.ok(![...harness.refusals.values()].includes('WriteFailed'));
    if (harness.refusals.size === 0) assert.deepEqual(harness.memory.contents(), freshCompile(harness));

    NAMES.forEach((name) => harness.removeService(name));
    harness.setContext({ serviceCidrs: [] });
    await harness.settled();
    assert.deepEqual(
      harness.memory.contents(),
      byTable(() => []),
    );
    assert.deepEqual(
      harness.tables.used,
      byTable(() => 0),
    );
  });
});
