// The other thread of races.test.js. It runs one job until the test's thread says stop.
import { parentPort, workerData } from 'node:worker_threads';
import { addon } from '../../../dist/native/addon.js';
import { runTc } from './hooks.js';
import { converse } from './stream.js';

const { pin, job, signals, ...input } = workerData;
const program = addon().openPinnedProgram(pin);
const [STOP, ROUNDS] = [0, 1];

const JOBS = {
  /** Asks about each frontend in turn, many times a call. */
  ask(round) {
    const { query, backendPort } = input.questions[round % input.questions.length];
    runTc(program, 'explain', input.device, Buffer.from(query), { tag: backendPort, repeat: 2000 });
  },
  converse: (round) => converse(program, input.steps, input.ports[round % input.ports.length]),
};

const results = [];
for (let round = 0; !Atomics.load(signals, STOP); round = Atomics.add(signals, ROUNDS, 1) + 1) {
  const result = JOBS[job](round);
  if (result === 0) results.push(round);
}
program.close();
parentPort.postMessage(results);
