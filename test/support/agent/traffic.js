// Background traffic that must not notice what a test does to the agent.
import assert from 'node:assert/strict';

/**
 * The timeout is long so that a busy machine is not mistaken for a drop. The duration outlasts a long series of
 * kills.
 */
export const PATIENT = { timeout: 10_000, duration: 1_800_000 };

/** Open and new connections to a Service with a node port, from a pod of n1, n1 itself and outside. */
export async function startTraffic({ c1, n1, ext }, service) {
  const paths = {
    'pod, TCP': [c1, service.clusterIP[4], 80],
    'pod, UDP': [c1, service.clusterIP[6], 80, 'udp'],
    'node, TCP': [n1, service.clusterIP[6], 80],
    'node, UDP': [n1, service.clusterIP[4], 80, 'udp'],
    'outside, TCP': [ext, n1.ip[4], service.nodePort],
    'outside, UDP': [ext, n1.ip[6], service.nodePort, 'udp'],
  };
  const loads = await Promise.all(
    Object.values(paths).map(([host, address, port, protocol]) =>
      host.load(address, port, { protocol, held: 2, interval: 40, ...PATIENT }),
    ),
  );
  const stop = () => Promise.all(loads.map((load) => load.stop()));
  return {
    stop,
    advance: (connections = 3) => Promise.all(loads.map((load) => load.advance(connections))),
    async assertUnharmed() {
      await this.advance();
      const reports = await stop();
      const failures = Object.keys(paths).map((path, index) => [path, reports[index].failures]);
      assert.deepEqual(
        failures.filter(([, counts]) => Object.keys(counts).length > 0),
        [],
      );
    },
  };
}
