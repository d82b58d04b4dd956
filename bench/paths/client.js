// Helpers that run a measurement's client and read its result.
import assert from 'node:assert/strict';

/** Client and server run on core 1. The lab, the API server and the proxies keep to core 0. */
export const pinned = (argv, core = 1) => ['taskset', '-c', core, ...argv];

/**
 * Leaves a client few ports, so that each new connection replaces an old one, and the cost of removing state is
 * measured too. A client that reuses the tuple of its closed flow and draws the same backend skips the checks
 * that the tuple is free. That favours veer by about 1 % on a Service with one backend.
 */
export const reusePorts = (host) => host.sysctl('net.ipv4.ip_local_port_range', '40000 41023');

/** Runs a program that prints JSON. */
export const run = async (host, argv, options) => JSON.parse((await host.exec(pinned(argv), options)).stdout);

export function rateOf({ perSecond, failed }, contender) {
  assert.equal(failed, 0, `${failed} attempts failed under ${contender.label}`);
  return perSecond;
}
