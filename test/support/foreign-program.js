// Loads tc and XDP programs that act in place of another tool's, or of veer's own where no traffic is translated.
import { join } from 'node:path';
import * as layout from '../../dist/layout/layout.generated.js';
import { addon } from '../../dist/native/addon.js';
import { REPOSITORY } from '../lab/tools.js';

/** Empty maps for a NodeNetwork that runs without veer's programs, by name. */
export function nodeMaps() {
  const NO_PREALLOC = 1;
  const create = (type, keySize, valueSize) =>
    addon().createMap({ name: 'test', type, keySize, valueSize, maxEntries: 16_384, flags: NO_PREALLOC });
  return {
    devices: create('hash', 4, layout.device.size),
    local_addresses: create('hash', layout.localAddressKey.size, layout.localAddress.size),
    local_routes: create('lpm_trie', layout.localRouteKey.size, 4),
  };
}

/**
 * A fresh load of foreign-program.bpf.c: `program(name)`, `map(name)`, `id(name)`, the packets it has `seen()`,
 * and `close()`.
 */
export async function loadForeignPrograms() {
  const object = addon().openObject(join(REPOSITORY, 'out/test-bpf/foreign-program.bpf.o'));
  await object.load();
  const programs = new Map(object.programs().map(({ name }) => [name, object.program(name)]));
  const maps = new Map(['seen', 'overtake_hook', 'overtake_met'].map((name) => [name, object.map(name)]));
  object.close();
  return {
    program: (name) => programs.get(name),
    map: (name) => maps.get(name),
    id: (name) => programs.get(name).info().id,
    seen: () => Number(maps.get('seen').lookup(Buffer.alloc(4)).readBigUInt64LE()),
    close: () => [...maps.values(), ...programs.values()].forEach((handle) => handle.close()),
  };
}
