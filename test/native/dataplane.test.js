// Loading over pinned maps, with nothing attached. The tests build on each other.
import { BPFFS } from '../lab/sandbox.js';
import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { readConfig } from '../../dist/dataplane/config-map.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import { install, retireOldMaps } from '../../dist/dataplane/install.js';
import {
  affinity,
  affinityKey,
  flowUsage,
  member,
  memberKey,
} from '../../dist/dataplane/layout.generated.js';
import { loadDataplane } from '../../dist/dataplane/load.js';
import { FIRST_SLOT, Pins } from '../../dist/dataplane/pins.js';
import { limitsOf } from '../../dist/dataplane/sizes.js';
import { createLogger } from '../../dist/support/log.js';

const pinDir = join(BPFFS, 'veer');
const pins = new Pins(pinDir);
const log = createLogger('error');

const load = (sizes = {}, layout = undefined) =>
  loadDataplane({ pinDir, limits: limitsOf(sizes, 0), xdp: false, socketHooks: false, log, layout });
const pinnedMaps = () => readdirSync(join(pinDir, 'maps')).map((name) => [name, pins.openMap(name)]);
const pinnedIds = () => Object.fromEntries(pinnedMaps().map(([name, map]) => [name, map.info().id]));

const MEMBER = { serviceId: 7n, address: '10.0.0.1', port: 80 };
const CLIENT = { serviceId: 7n, client: '10.0.0.2' };

test('an empty node with the default sizes holds under 64 MB of maps', async () => {
  assert.throws(() => openPinned(pinDir), /holds no state of veer/);
  await install(await load());
  const bytes = pinnedMaps().reduce((sum, [, map]) => sum + map.memlock(), 0);
  assert.ok(bytes > 0 && bytes < 64e6, `${bytes} bytes`);
  assert.equal(openPinned(pinDir).program('explain').info().name, 'explain');
});

test('sizes below what is in use are refused, and the pins stay', async () => {
  for (const port of [80, 81, 82]) {
    const key = { ...MEMBER, port };
    pins.openMap('members').update(memberKey.encode(key), member.encode({ key, flags: 1 }));
  }
  const before = pinnedIds();
  const loaded = await load({ maxFlows: 10, maxBackends: 2 });
  await assert.rejects(install(loaded), /--max-backends is too small/);
  pins.openMap('flow_usage').update(FIRST_SLOT, flowUsage.encode({ flows: 11n }));
  await assert.rejects(install(loaded), /--max-flows is too small for what this node holds \(11 flows\)/);
  assert.deepEqual(pinnedIds(), before);
});

test('a later layout converts the maps that changed exactly once, even if its start is cut short', async (t) => {
  pins.openMap('affinities').update(affinityKey.encode(CLIENT), affinity.encode({ key: CLIENT, port: 1 }));
  const adding =
    (codec, field, step) =>
    ({ key, value }) => {
      const fields = codec.read(value, 0);
      return { key, value: codec.encode({ ...fields, [field]: fields[field] + step }) };
    };
  const migrations = {
    1: { members: adding(member, 'flags', 10) },
    2: { members: adding(member, 'flags', 100), affinities: adding(affinity, 'port', 1) },
  };
  await assert.rejects(
    load({}, { version: 3, migrations: { 2: migrations[2] } }),
    /layout 1 from an older veer/,
  );
  const before = pinnedIds();
  const start = async () => {
    const loaded = await load({}, { version: 3, migrations });
    await install(loaded);
    await retireOldMaps(loaded, log);
  };

  // Just before the new version is written, and just after.
  const { stageMap, promote } = Pins.prototype;
  const staging = t.mock.method(Pins.prototype, 'stageMap', function (...parameters) {
    stageMap.apply(this, parameters);
    throw new Error('cut short');
  });
  await assert.rejects(start(), /cut short/);
  assert.equal(pins.storedVersion(), 1);
  staging.mock.restore();
  const promoting = t.mock.method(Pins.prototype, 'promote', function (version) {
    if (version === 3) throw new Error('cut short');
    promote.call(this, version);
  });
  await assert.rejects(start(), /cut short/);
  promoting.mock.restore();
  await start();

  assert.equal(readConfig(pins.openMap('config')).layoutVersion, 3);
  assert.equal(member.read(pins.openMap('members').lookup(memberKey.encode(MEMBER)), 0).flags, 111);
  assert.equal(affinity.read(pins.openMap('affinities').lookup(affinityKey.encode(CLIENT)), 0).port, 2);
  const replaced = Object.entries(pinnedIds()).flatMap(([name, id]) => (id === before[name] ? [] : name));
  assert.deepEqual(replaced.sort(), ['affinities', 'members']);
  assert.throws(() => openPinned(pinDir), /layout 3 from a newer veer/);
});
