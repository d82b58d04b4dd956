// Runs the reconciler on random sequences of changes. They use few names and addresses, so that Services
// often conflict.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { compileService, compileServiceCidrs } from '../../dist/compile/compile.js';
import { rangesIdOf, setIdOf } from '../../dist/compile/ids.js';
import { PING_PROTOCOL } from '../../dist/compile/ping.js';
import { byTable, readRow, TABLE_NAMES } from '../../dist/compile/rows.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { compareClaims } from '../../dist/model/claims.js';
import { planService } from '../../dist/model/service.js';
import { parseCidr } from '../../dist/support/address.js';
import { Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';
import { forSeedsAsync } from '../support/seeded.js';

const { FrontendKind, FrontendFlag, BackendFlag, RangeScope } = layout;
const NAMES = ['a', 'b', 'c', 'd'];
const SLICE_NAMES = ['s1', 's2', 's3', 's4', 's5', 's6'];
const CLUSTER_IPS = ['10.96.0.1', '10.96.0.2', '10.96.0.3', 'fd00:96::1'];
const EXTERNAL_IPS = ['192.0.2.1', '192.0.2.2', '2001:db8::1', ...CLUSTER_IPS];
const OUTSIDE_RANGES = ['203.0.113.0/24', '203.0.113.0/25, fd00::/8', 'nonsense'];
const PORTS = [
  { name: 'web', protocol: 'TCP' },
  { name: 'dns', protocol: 'UDP' },
];

function randomService({ int, pick, list }) {
  return serviceRecord(pick(NAMES), {
    createdAt: 1 + int(3),
    type: 'LoadBalancer',
    clusterIPs: int(10) ? [pick(CLUSTER_IPS), pick(CLUSTER_IPS)] : [],
    externalIPs: list(2, () => pick(EXTERNAL_IPS)),
    ingress: list(2, () => ({ ip: pick(EXTERNAL_IPS), mode: 'VIP' })),
    sourceRanges: list(3, () => pick(['203.0.113.0/24', '198.51.100.0/25', '192.168.0.0/16', 'fd00::/8'])),
    ports: PORTS.filter(() => int(4)).map((port) => ({
      ...port,
      port: 80 + int(2),
      nodePort: pick([0, 30000]),
    })),
    externalLocal: !int(2),
    internalLocal: !int(3),
    affinitySeconds: pick([0, 60]),
    annotations: {
      ...pick([{}, { 'veer.io/answer-ping': 'true' }]),
      ...pick([{}, {}, ...OUTSIDE_RANGES.map((ranges) => ({ 'veer.io/source-ranges': ranges }))]),
    },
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
  const entries = byTable((table) => [...compileServiceCidrs(context.serviceCidrs)[table]]);
  const claims = [];
  for (const service of services.values()) {
    const own = [...slices.values()].filter((slice) => slice.serviceName === service.name);
    const compiled = compileService(`default/${service.name}`, planService(service, own, context));
    for (const table of TABLE_NAMES) if (table !== 'frontends') entries[table].push(...compiled[table]);
    for (const entry of compiled.frontends) {
      const { key, kind } = readRow(layout.frontend, entry);
      claims.push({ service, entry, key, kind: kind === FrontendKind.CLUSTER_IP ? 'clusterIP' : 'other' });
    }
  }
  const clusterIPs = new Set(claims.flatMap(({ kind, key }) => (kind === 'clusterIP' ? key.address : [])));
  const taken = new Set();
  for (const { entry, key, kind } of claims.sort(compareClaims)) {
    if (taken.has(JSON.stringify(key)) || (kind !== 'clusterIP' && clusterIPs.has(key.address))) continue;
    taken.add(JSON.stringify(key));
    entries.frontends.push(entry);
  }
  return byTable((table) =>
    entries[table].map((entry) => Buffer.from(entry, 'latin1').toString('hex')).sort(),
  );
}

/** A set's id is a hash of its content, so a set that hashes to its id is complete. */
function assertSetIsComplete({ backends, members }, serviceId, { id, count }) {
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

function rangesOf({ ranges }, id, wanted) {
  return [...ranges.entries.keys()]
    .map((key) => layout.rangeKey.read(Buffer.from(key, 'hex'), 0))
    .filter(({ rangesId, scope }) => rangesId === id && scope === wanted)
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
    if (key.protocol !== PING_PROTOCOL) {
      assertSetIsComplete(maps, serviceId, cluster);
      if (flags & FrontendFlag.LOCAL_POLICY) assertSetIsComplete(maps, serviceId, local);
    }
    const name = service.toString('utf8', 0, service.indexOf(0));
    const ranges = [RangeScope.ALL, RangeScope.OUTSIDE].map((scope) => rangesOf(maps, rangesId, scope));
    if (rangesId !== 0n) assert.equal(rangesIdOf(name, ...ranges), rangesId);
  }
}

/** Applies random changes. Any write may fail, and the agent may be restarted after any write. */
async function play(harness, random, timers) {
  let broken;
  let mapsAtCrash;
  let failures = 0;
  const observe = (memory) => {
    memory.isOutOfMemory = () => failures > 0 && !random.int(10) && failures-- > 0;
    memory.afterWrite = () => {
      if (memory !== harness.memory) return;
      if (!random.int(60)) mapsAtCrash ??= memory.copy();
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
    if (mapsAtCrash) harness.restart(observe(mapsAtCrash));
    mapsAtCrash = undefined;
  }
  failures = 0;
  await harness.settled();
  timers.runAll();
  await harness.settled();
  assert.ifError(broken);
}

test("any history ends in the maps of a fresh compile, and every write leaves each frontend's entries complete", (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  return forSeedsAsync(30, async (random) => {
    const harness = new Harness();
    await play(harness, random, t.mock.timers);
    assert.deepEqual(harness.memory.contents(), freshCompile(harness));
    assert.deepEqual([...harness.refusals], []);
  });
});

test('tables that are too small never overflow, and their counts of entries stay right', (t) => {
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
