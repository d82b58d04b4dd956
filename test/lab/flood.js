// Floods of new flows, from threads of their own so that the lab's other clients keep their pace.
import { closeSync } from 'node:fs';
import { Worker } from 'node:worker_threads';
import { familyOf } from './addresses.js';
import { rawSocket } from './raw.js';
import { openSocket } from './sockets.js';
import { until } from './wait.js';

function startThread(script, workerData) {
  const worker = new Worker(new URL(script, import.meta.url), { workerData });
  let failure;
  worker.on('error', (error) => (failure = error));
  return async () => {
    await worker.terminate();
    if (failure) throw failure;
  };
}

/**
 * Opens up to `perSecond` flows a second from a host, until `stop()` or for `seconds`. It sends the `packets` in turn,
 * which test/lab/packets.js describes, and takes the next source port for each round.
 */
export function startFlood(host, packets, { perSecond, seconds }) {
  const families = new Set(packets.map(({ source }) => familyOf(source)));
  const fds = Object.fromEntries(
    [...families].map((family) => [family, host.within(() => rawSocket(family))]),
  );
  const sent = new Uint32Array(new SharedArrayBuffer(4));
  const stopThread = startThread('flood-sender.js', { fds, packets, perSecond, seconds, sent });
  let stopping;
  return {
    /** Waits for this many more flows, and gives their rate a second. */
    async advance(flows) {
      const [start, before] = [performance.now(), Atomics.load(sent, 0)];
      const added = () => Atomics.load(sent, 0) - before;
      await until(`${flows} more flows from ${host.name}`, () => added() >= flows, {
        timeout: seconds * 1000,
      });
      return Math.round((1000 * added()) / (performance.now() - start));
    },
    stop: () => (stopping ??= stopThread().finally(() => Object.values(fds).forEach((fd) => closeSync(fd)))),
  };
}

/** Echoes datagrams on these ports of a host, until the function that it returns is called. */
export function startEcho(host, ports) {
  const sockets = Object.values(host.ip).flatMap((source) => {
    const family = familyOf(source);
    return ports.map((sourcePort) => ({
      family,
      fd: openSocket(host, 'udp', family, { source, sourcePort }),
    }));
  });
  return startThread('flood-echo.js', sockets);
}
