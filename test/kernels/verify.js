// Has the guest's kernel verify each program of each object, and prints its instruction count or the verifier's log.
// usage: scripts/on-kernel.js SERIES node test/kernels/verify.js [OBJECT_FILE] [PROGRAM]
import { readdirSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { flowTableSizes } from '../../dist/layout/layout.generated.js';
import { addon } from '../../dist/native/addon.js';
import { REPOSITORY } from '../lab/tools.js';

const OBJECTS = join(REPOSITORY, 'dist/bpf');
const LOG_LINES = 40;

function programsOf(path) {
  const object = addon().openObject(path);
  const names = object.programs().map(({ name }) => name);
  object.close();
  return names;
}

async function verify(file, names) {
  const object = addon().openObject(join(OBJECTS, file));
  try {
    for (const { name } of object.programs()) object.setAutoload(name, names.includes(name));
    // With the code of a resize and of an upgrade, which is otherwise left out.
    const sizes = { pages: [1, 1], slotMasks: [15, 15], importsLayout1: 1 };
    if (object.maps().some(({ name }) => name === '.rodata.flows'))
      object.setInitialValue('.rodata.flows', flowTableSizes.encode(sizes));
    await object.load();
    for (const name of names) {
      const program = object.program(name);
      console.log(`${file} ${name}: ${program.info().verifiedInstructions} instructions verified`);
      program.close();
    }
  } catch (error) {
    process.exitCode = 1;
    if (names.length > 1) {
      // One at a time, so that a rejection does not hide the next.
      for (const name of names) await verify(file, [name]);
    } else {
      const log = (error.log ?? '').split('\n').slice(-LOG_LINES).join('\n');
      console.log(`${file} ${names[0]}: REJECTED: ${error.message}\n${log}`);
    }
  } finally {
    object.close();
  }
}

const wanted = process.argv.slice(2);
console.log(`Linux ${release()}`);
for (const file of readdirSync(OBJECTS).filter((name) => name.endsWith('.bpf.o'))) {
  const names = programsOf(join(OBJECTS, file)).filter((name) =>
    wanted.every((word) => [file, name].includes(word)),
  );
  if (names.length > 0) await verify(file, names);
}
