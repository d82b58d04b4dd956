// Works round a crash of kube-proxy at its start.

/**
 * kube-proxy 1.34 registers its Node handlers while its informer is already calling them, and now and then
 * panics on one that is half written.
 */
const START_RACE = /^panic: .*nil pointer[^]*pkg\/proxy\/config\.\(?\*?(New)?Node\w*Config/m;

/** Calls `start` again after that panic, as a kubelet would. `started()` gives the Process that it made. */
export async function pastStartRace(start, started) {
  try {
    return await start();
  } catch (error) {
    if (!START_RACE.test(started()?.logs)) throw error;
    return pastStartRace(start, started);
  }
}
