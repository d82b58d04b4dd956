// Loads the programs over pinned maps and resizes those maps, with nothing attached. The tests build on each other.
import { BPFFS } from '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { raiseEpoch } from '../../dist/dataplane/config-map.js';
import { openPinned, tableLimit } from '../../dist/dataplane/dataplane.js';
import { collectOldAffinities, install } from '../../dist/dataplane/install.js';
import { affinity, affinityKey, member, memberKey, service } from '../../dist/layout/layout.generated.js';
import { loadDataplane } from '../../dist/dataplane/load.js';
import { loadConntrackModules } from '../../dist/node/conntrack/modules.js';
import { PinDirectory } from '../../dist/dataplane/pins.js';
import { definitionOf, isInSlot, RESIZABLE } from '../../dist/dataplane/resizable-maps.js';
import { limitsOf } from '../../dist/dataplane/sizes.js';
import { addon } from '../../dist/native/addon.js';
import { createLogger } from '../../dist/support/log.js';

const pinDir = join(BPFFS, 'veer');
const pins = new PinDirectory(pinDir);
const log = createLogger('error');

const load = (sizes = {}) =>
  loadDataplane({
    pinDir,
    limits: limitsOf(sizes, 0),
    xdp: false,
    socketHooks: false,
    loadConntrackModules,
    log,
  });
const pinnedMaps = () => readdirSync(join(pinDir, 'maps')).map((name) => [name, pins.openMap(name)]);
const pinnedIds = () => Object.fromEntries(pinnedMaps().map(([name, map]) => [name, map.info().id]));

const MEMBER = { serviceId: 7n, address: '10.0.0.1', port: 80 };
const CLIENT = { serviceId: 7n, client: '10.0.0.2' };

test('an empty node with the default sizes holds under 8.5 MiB of maps beside the flows', async () => {
  assert.throws(() => openPinned(pinDir), /holds no state of veer/);
  await install(await load());
  const bytes = pinnedMaps()
    .filter(([name]) => !name.startsWith('flow_table_'))
    .reduce((sum, [, map]) => sum + map.memlock(), 0);
  assert.ok(bytes > 0 && bytes < 8.5 * 2 ** 20, `${bytes} bytes`);
  const pinned = openPinned(pinDir);
  assert.equal(pinned.program('explain').info().name, 'explain');
  assert.deepEqual(
    ['frontends', 'members', 'affinities'].map((name) => tableLimit(pinned, name)),
    [262_144, 524_288, 65_536],
  );
});

test('sizes below what is in use are refused, and the pins stay', async () => {
  for (const port of [80, 81, 82]) {
    const key = { ...MEMBER, port };
    pins.openMap('members').update(memberKey.encode(key), member.encode({ key, flags: 1 }));
  }
  const before = pinnedIds();
  await assert.rejects(install(await load({ maxBackends: 2 })), /--max-backends is too small/);
  assert.deepEqual(pinnedIds(), before);
});

async function start() {
  const loaded = await load();
  await install(loaded);
  return loaded;
}

const isServed = (name) => isInSlot(pins.openMap(RESIZABLE[name].outer), pins.openMap(name));
const SERVICE_KEY = Buffer.alloc(8, 7);

/** Counts a connection as the programs do. */
function countIn(map, name) {
  const [key, at] =
    name === 'services'
      ? [SERVICE_KEY, service.offsets.connections]
      : [memberKey.encode(MEMBER), member.offsets.stats + 4];
  const value = map.lookup(key);
  value.writeUInt32LE(value.readUInt32LE(at) + 1, at);
  map.update(key, value);
  return value.readUInt32LE(at);
}

/** Runs `action` with the old and the new map after the copy is complete, and before the swap. */
function afterCopy(t, action) {
  const { pinNextMap } = PinDirectory.prototype;
  return t.mock.method(PinDirectory.prototype, 'pinNextMap', function (name, next) {
    pinNextMap.call(this, name, next);
    action(pins.openMap(name), next, name);
  }).mock;
}

test('a table that grows keeps what the programs count before, during and after the copy', async (t) => {
  const { resizable, dataplane } = await start();
  raiseEpoch(dataplane.map('config'));
  dataplane.map('services').update(SERVICE_KEY, service.encode({}));
  const reader = openPinned(pinDir);
  afterCopy(t, (old, next, name) => [old, old, next].forEach((map) => countIn(map, name)));
  for (const name of ['services', 'members']) {
    countIn(reader.map(name), name);
    await resizable.grow(name, 5000);
    assert.ok(isServed(name) && reader.map(name).info().maxEntries >= 5000);
    assert.equal(countIn(reader.map(name), name), 5, name);
  }
});

test('a resize that is cut short is undone before the swap, and finished after it', async () => {
  for (const isSwapped of [false, true]) {
    const [old, next] = [pins.openMap('services'), addon().createMap(definitionOf('services', 50_000))];
    next.update(SERVICE_KEY, old.lookup(SERVICE_KEY));
    pins.pinNextMap('services', next);
    const counted = countIn(old, 'services');
    if (isSwapped) await pins.openMap('service_table').setInnerMap(0, next);
    const { dataplane } = await start();
    assert.equal(dataplane.map('services').info().id, (isSwapped ? next : old).info().id);
    assert.ok(isServed('services') && !pins.openNextMap('services'));
    assert.equal(countIn(dataplane.map('services'), 'services'), counted + 1);
  }
});

test('the maps of layout 1 are adopted as they are, also from the middle of a resize, and then shrink', async (t) => {
  const remember = (map, client) => {
    const key = { ...CLIENT, client };
    map.update(affinityKey.encode(key), affinity.encode({ key, lastUsed: 1 }));
  };
  const clients = ['10.0.0.2', '10.0.0.3', '10.0.0.4'];
  const [staged, previous] = [1, 2].map(() => addon().createMap(definitionOf('affinities', 65_536)));
  remember(staged, clients[0]);
  pins.pinMap('affinities_v1', staged);
  pins.pinMap('affinities_previous', previous);
  for (const { outer } of Object.values(RESIZABLE)) pins.unpinMap(outer);
  const before = pinnedIds();

  const loaded = await start();
  assert.deepEqual([pinnedIds().affinities, pinnedIds().members], [before.affinities_v1, before.members]);
  assert.ok(Object.keys(RESIZABLE).every(isServed));
  remember(previous, clients[1]);
  await collectOldAffinities(loaded);
  afterCopy(t, (old) => remember(old, clients[2]));
  await loaded.resizable.shrink('affinities', 0);

  const map = pins.openMap('affinities');
  assert.equal(map.info().maxEntries, 1024);
  assert.deepEqual(
    clients.filter((client) => map.lookup(affinityKey.encode({ ...CLIENT, client }))),
    clients,
  );
  assert.deepEqual(
    Object.keys(pinnedIds()).filter((name) => /_(v1|next|previous)$/.test(name)),
    [],
  );
});
