// Decides when each test file starts. Some labs wait for more than half of their time, and others fill a core, so any fixed
// number of files either leaves the cores idle or starves the labs, which may then take a slow answer for a drop.
import { watchSpareCores } from './spare-cores.js';

/** Longer than most lulls of a busy file. */
export const WINDOW_MS = 8000;
/** In cores. A lab that mostly waits uses a little more than this. */
const ROOM_FOR_A_FILE = 0.2;

/**
 * Calls the async functions in `jobs`, in order. `least` of them always run at once. One more starts, up to `most`, after
 * each window in which the cores had room for it. Such a job is not replaced when it ends.
 */
export function schedule(jobs, { least, most, watch = watchSpareCores }) {
  const waiting = [...jobs];
  let running = 0;
  let timer;

  function startNext() {
    running++;
    void waiting
      .shift()()
      .finally(() => {
        running--;
        if (running < least && waiting.length > 0) startNext();
      });
    // Idle time from before this start says nothing about the room that is left.
    watchWindow();
  }

  function watchWindow() {
    clearTimeout(timer);
    if (waiting.length === 0) return;
    const spareCores = watch();
    timer = setTimeout(() => {
      if (running < most && spareCores() >= ROOM_FOR_A_FILE) startNext();
      else watchWindow();
    }, WINDOW_MS);
  }

  while (running < least && waiting.length > 0) startNext();
}
