// The faults that the soak test injects. Each waits until the cluster has recovered, and throws if it does not.
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { PATIENT } from '../support/agent/traffic.js';
import { outcomeOf, until } from '../lab/index.js';

const SLOW = { timeout: 120_000 };

/** `backends` stay listed throughout, so that no held UDP flow has a reason to move. */
export function faultsOf({ lab, web, cached, backends, flags, random, traffic }) {
  const { n1, n2 } = lab;
  const pause = (mostMs) => sleep(random.int(mostMs));
  const repairs = () => n1.metric('veer_repairs_total', { kind: 'hook' });
  let pods = 0;

  const sizes = () => [
    ...flags,
    ...['flows', 'frontends', 'backends', 'affinity'].map(
      (table) => `--max-${table}=${16_384 << random.int(3)}`,
    ),
  ];

  async function restart(changes) {
    await n1.restartProxy({ ...changes, ready: false });
    await n1.ready(SLOW);
  }

  function shuffleEndpoints(...others) {
    const ready = random.pick(backends);
    const listed = backends.map((host) => ({ host, terminating: host !== ready && random.int(2) === 0 }));
    return Promise.all([web.setEndpoints([...listed, ...others]), cached.setEndpoints(listed)]);
  }

  async function assertServed(pod) {
    for (const address of Object.values(web.clusterIP)) {
      const result = await pod.probe(address, 80, PATIENT);
      assert.ok(result.backend, `${pod.name} to ${address}: ${outcomeOf(result)}`);
    }
  }

  const addPod = (node) => lab.addPod(`p${++pods}`, node, { number: 100 + random.int(3) });

  const stopAgent = (signal) => async () => {
    await n1.proxy.stop(signal);
    await shuffleEndpoints();
    await pause(3000);
    await restart();
  };

  return {
    'agent killed': stopAgent('SIGKILL'),
    'agent terminated': stopAgent('SIGTERM'),
    'table sizes changed': () => restart({ flags: sizes() }),

    async 'agent killed while it changes sizes'() {
      await n1.restartProxy({ flags: sizes(), ready: false });
      await pause(2500);
      await n1.proxy.kill();
      await restart({ flags: sizes() });
    },

    async 'API server down'() {
      await lab.controlPlane.stop();
      await pause(5000);
      await lab.controlPlane.start();
      await lab.settled(SLOW);
    },

    // Only socket hooks and an idle pod's hooks are removed. A device translates nothing while its hook is gone,
    // so connections through it could break before the repair.
    async 'hook removed'() {
      const { ifindex } = (await n1.links()).find(({ ifname }) => ifname === lab.a2.veth);
      const before = await repairs();
      const pin = random.pick([
        `tc-${ifindex}-ingress`,
        `tc-${ifindex}-egress`,
        'cgroup-connect4',
        'cgroup-connect6',
      ]);
      rmSync(join(n1.pinDir, 'links', pin));
      await until(`the repair of ${pin}`, async () => (await repairs()) > before, { ...SLOW, interval: 200 });
      await assertServed(lab.a2);
    },

    async 'endpoints churned'() {
      for (let change = 0; change < 20; change++) {
        await shuffleEndpoints();
        await pause(100);
      }
    },

    async 'pod added and removed'() {
      const pod = await addPod(random.pick([n1, n2]));
      await lab.settled(SLOW);
      await assertServed(pod);
      await shuffleEndpoints(pod);
      await pause(3000);
      await shuffleEndpoints();
      await lab.settled(SLOW);
      await traffic.advance(5);
      await pod.remove();
    },

    async 'pod added while the agent is down'() {
      await n1.proxy.kill();
      const pod = await addPod(n1);
      await assertServed(pod);
      await restart();
      await assertServed(pod);
      await pod.remove();
    },
  };
}
