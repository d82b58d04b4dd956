// The other thread of races.test.js. It repeats one job until the test's thread tells it to stop.
import { parentPort, workerData } from 'node:worker_threads';
import { addon } from '../../../dist/native/addon.js';
import { runTc } from './hooks.js';
import { converse } from './stream.js';

const { pin, job, signals, ...input } = workerData;
const program = addon().openPinnedProgram(pin);
const [STOP, ROUNDS] = [0, 1];

const JOBS = {
  /** Looks up one frontend `repeat` times in each round. */
  ask(round) {
    const { query, backendPort } = input.queries[round % input.queries.length];
    runTc(program, 'explain', input.device, Buffer.from(query), { tag: backendPort, repeat: input.repeat });
  },
  converse: (round) => converse(program, input.steps, input.ports[round % input.ports.length]),
};

const failedRounds = [];
for (let round = 0; !Atomics.load(signals, STOP); round = Atomics.add(signals, ROUNDS, 1) + 1) {
  const result = JOBS[job](round);
  if (result === 0) failedRounds.push(round);
}
program.close();
parentPort.postMessage(failedRounds);
