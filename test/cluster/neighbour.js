import { join } from 'node:path';
import { addon } from '../../dist/native/addon.js';
import { REPOSITORY } from '../lab/tools.js';

/** A fresh load of neighbour.bpf.c: `program(name)`, `id(name)`, the packets it has `seen()`, and `close()`. */
export async function loadNeighbour() {
  const object = addon().openObject(join(REPOSITORY, 'out/test-bpf/neighbour.bpf.o'));
  await object.load();
  const programs = new Map(object.programs().map(({ name }) => [name, object.program(name)]));
  const counter = object.map('seen');
  object.close();
  return {
    program: (name) => programs.get(name),
    id: (name) => programs.get(name).info().id,
    seen: () => Number(counter.lookup(Buffer.alloc(4)).readBigUInt64LE()),
    close: () => [counter, ...programs.values()].forEach((handle) => handle.close()),
  };
}
