import { BPFFS } from '../../lab/sandbox.js';
import { fileURLToPath } from 'node:url';
import { addon } from '../../../dist/native/addon.js';

export const native = addon();
export const ADDON_URL = new URL('../../../dist/native/addon.js', import.meta.url);
export const PROBE = fileURLToPath(new URL('../../../out/test-bpf/probe.bpf.o', import.meta.url));
export const COUNTER = 'runs_of_every_program';

let pins = 0;
export const freshPin = () => `${BPFFS}/pin${pins++}`;

export const words = (...numbers) => Buffer.from(Uint32Array.from(numbers).buffer);

/** Closes the handle when the test ends. */
export function owned(t, handle) {
  t.after(() => handle.close());
  return handle;
}

export function newMap(t, definition) {
  return owned(
    t,
    native.createMap({
      name: 'test',
      type: 'hash',
      keySize: 4,
      valueSize: 4,
      maxEntries: 8,
      flags: 0,
      ...definition,
    }),
  );
}

export async function loadProbe(t, adjust) {
  const object = owned(t, native.openObject(PROBE));
  adjust?.(object);
  await object.load();
  const map = (name) => owned(t, object.map(name));
  const counter = map(COUNTER);
  return {
    object,
    map,
    program: (name) => owned(t, object.program(name)),
    runs: () => Number(counter.lookup(words(0)).readBigUInt64LE()),
  };
}
