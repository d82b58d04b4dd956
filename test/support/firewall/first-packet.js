// Probes whose outcome is that of their first packet.
//
// kube-proxy forgets a flow whose first packet was stopped, so a repeated SYN may get another backend and another
// outcome. These probes give up before TCP repeats anything.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { familyOf } from '../../lab/index.js';
import { limiter } from '../concurrency.js';

/** TCP repeats a SYN after a second. */
const SILENCE = 600;
/** Once the handshake is done, only a rule about later packets can stop the answer. */
const SILENCE_WHEN_OPEN = 3000;
/** If the process stood still for this long, silence proves nothing. */
const STALL = 200;
const MOST_TRIES = 10;
/** IP_RECVERR and IPV6_RECVERR: a TCP socket then reports an ICMP error at once, not when it repeats its SYN. */
const REPORT_ERRORS = { 4: [0, 11, 1], 6: [41, 25, 1] };

/** A backend accepts one connection for each turn of the event loop, so more would only queue. */
const AT_ONCE = 24;
const withinLimit = limiter(AT_ONCE);

let [lastTick, lastStall] = [performance.now(), 0];
function tick() {
  const now = performance.now();
  if (now - lastTick > STALL) lastStall = now;
  lastTick = now;
}
setInterval(tick, STALL / 10).unref();

/** A probe that is still silent after these turns of the event loop is in no backend's queue, and holds up no other. */
async function untilOutOfQueues(isOver) {
  for (let turn = 0; turn < 2 * AT_ONCE && !isOver(); turn++) await nextTurn();
}

async function probeTcp(host, address, port, options) {
  const socketOptions = [REPORT_ERRORS[familyOf(address)]];
  const connection = await host.connect(address, port, { ...options, socketOptions, timeout: SILENCE });
  const isOpen = connection.first === 'dropped' && !connection.socket.connecting && !connection.failure;
  const result = isOpen ? await connection.check({ timeout: SILENCE_WHEN_OPEN }) : connection.first;
  await connection.close({ reset: true });
  return result;
}

/** Like `host.probe`, through a parity `cluster`. */
export async function probeFirstPacket(cluster, host, address, port, options) {
  const probe = () =>
    options.protocol === 'tcp'
      ? probeTcp(host, address, port, options)
      : cluster.probe(host, address, port, { ...options, slow: true, timeout: SILENCE });
  for (let tries = 0; tries < MOST_TRIES; tries++) {
    let started, pending;
    await withinLimit(() => {
      started = performance.now();
      let isOver = false;
      pending = probe().finally(() => (isOver = true));
      return Promise.race([pending, untilOutOfQueues(() => isOver)]);
    });
    const result = await pending;
    tick();
    if (result !== 'dropped' || lastStall < started) return result;
  }
  throw new Error(`the machine is too busy to tell whether ${host.name}'s packets to ${address} are dropped`);
}
