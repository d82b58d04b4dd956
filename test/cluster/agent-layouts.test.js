// fixtures/layout-N.json holds entries that layout N's programs wrote. Every later veer must go on serving them.
// VEER_RECORD_LAYOUT=1 records the current layout's: do that for a new layout, never for a released one.
import assert from 'node:assert/strict';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { after, before, test } from 'node:test';
import { LAYOUT } from '../../dist/dataplane/layout-version.js';
import * as layout from '../../dist/dataplane/layout.generated.js';
import { FIRST_SLOT } from '../../dist/dataplane/pins.js';
import { addon } from '../../dist/native/addon.js';
import { objects } from '../lab/index.js';
import { entriesOf, startLabWithOneAgent, withMaps } from './agent-helpers.js';

const FIXTURES = new URL('fixtures/', import.meta.url);
const RECORDED_MAPS = ['flows', 'affinities'];
/** Questions and decisions are never stored. */
const STORED = Object.entries(layout).filter(
  ([name, { offsets }]) => offsets && !/^(question|decision)$/.test(name),
);
const NODE_PORT = 30053;

let lab;
let datagrams;
let sticky;

const structs = () =>
  Object.fromEntries(STORED.map(([name, { size, offsets }]) => [name, { size, offsets }]));
const fixtureOf = (version) => new URL(`layout-${version}.json`, FIXTURES);
const read = (url) => JSON.parse(readFileSync(url, 'utf8'));

async function ifindexes() {
  const links = await lab.n1.links();
  const of = (name) => links.find(({ ifname }) => ifname === name).ifindex;
  return { uplink: of(lab.n1.uplink), c1: of(lab.c1.veth) };
}

/** Who answers each client, and for a flow whom the backend sees. */
async function observe() {
  const { c1, a1, a2, ext, n1 } = lab;
  const flows = [4, 6].flatMap((family) => [
    c1.probe(datagrams.clusterIP[family], 53, { protocol: 'udp', sourcePort: 40001 }),
    ext.probe(n1.ip[family], NODE_PORT, { protocol: 'udp', sourcePort: 40002 }),
  ]);
  const clients = [c1, a1, a2, n1].flatMap((host) =>
    [4, 6].map((family) => host.reach(sticky.clusterIP[family], 80, { reset: true })),
  );
  return {
    flows: (await Promise.all(flows)).map(
      ({ backend, source, sourcePort }) => `${backend} ${source} ${sourcePort}`,
    ),
    affinities: (await Promise.all(clients)).flat(),
  };
}

async function record() {
  await datagrams.setEndpoints([lab.b1]);
  await lab.useProxy('veer', { nodes: [lab.n1] });
  const observed = await observe();
  const isKept = (name, key) => name !== 'flows' || layout.flowKey.read(key, 0).protocol === 17;
  const { entries, portMarks } = withMaps(lab.n1, (map) => ({
    entries: RECORDED_MAPS.map((name) => [name, entriesOf(map(name)).filter(([key]) => isKept(name, key))]),
    portMarks: [...map('port_marks').lookup(FIRST_SLOT).entries()].filter(([, bits]) => bits),
  }));
  const { created, lastSeen, fromIfindex, toIfindex } = layout.flowEntry.offsets;
  const inHex = (pairs) => pairs.map((pair) => pair.map((bytes) => bytes.toString('hex')));
  const fixture = {
    version: LAYOUT.version,
    structs: structs(),
    observed,
    ifindexes: await ifindexes(),
    // Where a value holds what is true of one boot only.
    offsets: {
      flows: { times: [created, lastSeen], devices: [fromIfindex, toIfindex] },
      affinities: { times: [layout.affinity.offsets.lastUsed], devices: [] },
    },
    portMarks,
    entries: Object.fromEntries(entries.map(([name, pairs]) => [name, inHex(pairs)])),
  };
  writeFileSync(fixtureOf(LAYOUT.version), `${JSON.stringify(fixture, null, 2)}\n`);
}

async function restore(fixture) {
  const now = Number(addon().monotonicNs() / 1_000_000_000n);
  const devices = new Map(
    Object.entries(await ifindexes()).map(([name, at]) => [fixture.ifindexes[name], at]),
  );
  withMaps(lab.n1, (map) => {
    for (const name of RECORDED_MAPS) {
      for (const pair of fixture.entries[name]) {
        const [key, value] = pair.map((hex) => Buffer.from(hex, 'hex'));
        for (const at of fixture.offsets[name].times) value.writeUInt32LE(now, at);
        for (const at of fixture.offsets[name].devices)
          value.writeUInt32LE(devices.get(value.readUInt32LE(at)) ?? 0, at);
        map(name).update(key, value);
      }
    }
    const marks = map('port_marks').lookup(FIRST_SLOT);
    for (const [at, bits] of fixture.portMarks) marks[at] = bits;
    map('port_marks').update(FIRST_SLOT, marks);
    const config = map('config').lookup(FIRST_SLOT);
    config.writeUInt32LE(fixture.version);
    map('config').update(FIRST_SLOT, config);
  });
}

before(async () => {
  lab = await startLabWithOneAgent();
  datagrams = await lab.service('datagrams', {
    type: 'NodePort',
    clusterIPs: ['10.96.0.53', 'fd00:96::53'],
    clusterIP: '10.96.0.53',
    ports: [{ ...objects.DEFAULT_PORTS[1], port: 53, nodePort: NODE_PORT }],
  });
  sticky = await lab.service('sticky', {
    sessionAffinity: 'ClientIP',
    endpoints: [lab.b1, lab.b2, lab.c2, lab.n2],
  });
  if (process.env.VEER_RECORD_LAYOUT) await record();
});
after(() => lab?.close());

test('within a layout version, a struct only gains fields in its spare room', () => {
  for (const [name, { size, offsets }] of Object.entries(read(fixtureOf(LAYOUT.version)).structs)) {
    const now = structs()[name];
    const advice = `${name} has changed: raise LAYOUT.version, upgrade from the old one, and record a fixture`;
    assert.deepEqual(now, { size, offsets: { ...now?.offsets, ...offsets } }, advice);
  }
});

for (const file of readdirSync(FIXTURES).filter((name) => name.startsWith('layout-'))) {
  test(`the flows and affinities of ${file} are served after an upgrade`, async () => {
    const fixture = read(new URL(file, FIXTURES));
    // Only a flow that exists can still reach b1.
    await datagrams.setEndpoints([{ host: lab.b1, terminating: true }, lab.b2]);
    await lab.n1.removeProxy();
    await lab.n1.startVeer();
    await lab.n1.proxy.stop();
    await restore(fixture);
    await lab.n1.startVeer({ flags: ['--max-flows=1000', '--max-affinity=1000'] });
    assert.deepEqual(await observe(), fixture.observed);
  });
}
