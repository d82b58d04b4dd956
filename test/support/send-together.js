// A worker thread. It makes each of its sends at the same instant as a second such thread.
import { workerData } from 'node:worker_threads';
import { socketAddress, syscall } from '../lab/syscalls.js';

const SPINS_BEFORE_SLEEP = 200_000;
const { sends, address, port, arrivals } = workerData;
const destination = socketAddress(address, port);

for (const [turn, { fd, bytes }] of sends.entries()) {
  const message = Buffer.from(bytes);
  if (Atomics.add(arrivals, turn, 1) === 1) Atomics.notify(arrivals, turn);
  // Waking takes too long for a race, but spinning on would starve the other thread on a busy machine.
  for (let spins = 0; Atomics.load(arrivals, turn) < 2; spins++) {
    if (spins > SPINS_BEFORE_SLEEP) Atomics.wait(arrivals, turn, 1);
  }
  syscall('sendto', fd, message, destination);
}
