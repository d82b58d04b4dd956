// Has the guest's kernel verify each program of each object, and prints its instruction count or the verifier's log.
// usage: scripts/on-kernel.js SERIES node test/kernels/verify.js [OBJECT_FILE] [PROGRAM]
import { execFileSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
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

/** One at a time, so that a rejection does not hide the next. */
async function verify(path, name) {
  const object = addon().openObject(path);
  try {
    for (const other of object.programs()) object.setAutoload(other.name, other.name === name);
    await object.load();
    const program = object.program(name);
    const { verifiedInstructions } = program.info();
    program.close();
    return `${verifiedInstructions} instructions verified`;
  } catch (error) {
    process.exitCode = 1;
    return `REJECTED: ${error.message}\n${(error.log ?? '').split('\n').slice(-LOG_LINES).join('\n')}`;
  } finally {
    object.close();
  }
}

// One of the objects calls into this module.
execFileSync('/run/modprobe', ['nf_conntrack']);

const wanted = process.argv.slice(2);
console.log(`Linux ${release()}`);
for (const file of readdirSync(OBJECTS).filter((name) => name.endsWith('.bpf.o'))) {
  const path = join(OBJECTS, file);
  for (const name of programsOf(path)) {
    if (wanted.every((word) => [file, name].includes(word)))
      console.log(`${file} ${name}: ${await verify(path, name)}`);
  }
}
