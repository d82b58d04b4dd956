// Tells how much CPU the machine has to spare.
import { cpus } from 'node:os';

/** The milliseconds that all cores together have been spare. The lint runs at a low priority, and so counts as spare. */
const spareMs = () => cpus().reduce((sum, { times }) => sum + times.idle + times.nice, 0);

/** The function that this returns gives the mean number of spare cores since this call. */
export function watchSpareCores() {
  const [start, before] = [performance.now(), spareMs()];
  return () => (spareMs() - before) / (performance.now() - start);
}
