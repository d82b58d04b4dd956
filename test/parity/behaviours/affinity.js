// ClientIP session affinity.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { outcomeOf } from '../../lab/index.js';
import { combinations, each, range } from '../../support/concurrency.js';
import { bothProtocols, frontendsOf, pathsTo } from '../../support/parity/targets.js';
import { behaviour, PROTOCOLS } from '../../support/parity/trial.js';

const sticky = (timeoutSeconds = 10_800) => ({
  sessionAffinity: 'ClientIP',
  sessionAffinityConfig: { clientIP: { timeoutSeconds } },
});

/** Opens one flow for each path, family and protocol, and gives each as `{ backend, again(wanted, count) }`. */
function firstChoices(t, paths, options) {
  return each(combinations(paths, t.lab.families, PROTOCOLS), async ([[client, to], family, protocol]) => {
    const result = await t.cluster.probe(client, to.ip[family], to.port, { protocol, ...options });
    assert.ok(result.backend, `${client.name} to ${to.name}: ${outcomeOf(result)}`);
    const again = (wanted, count, target = to) =>
      t.expect(client, target, wanted, { families: [family], protocols: [protocol], count });
    return { backend: result.backend, again };
  });
}

/** One path for each client, since a client's frontends share one affinity entry. */
const onePathEach = ({ c1, n1, ext }, { clusterIP, nodePort }) => [
  [c1, clusterIP],
  [n1, clusterIP],
  [ext, nodePort],
];

const stays = (choices, count) => each(choices, ({ backend, again }) => again([backend], count));

export const behaviours = [
  ...['Cluster', 'Local'].map((policy) =>
    behaviour(`affinity holds, and switches off and on, under the policy ${policy}`, async (t, lab) => {
      const pods = policy === 'Local' ? [lab.a1, lab.a2] : [lab.a1, lab.b1, lab.b2];
      const service = await t.served(pods, { ...sticky(), externalTrafficPolicy: policy });
      await stays(await firstChoices(t, onePathEach(lab, service.at)), 15);
      await t.change(service, { spec: { sessionAffinity: 'None', sessionAffinityConfig: null } });
      await each(pathsTo(lab, service), (path) => t.expect(...path, pods));
      await t.change(service, { spec: sticky() });
      await stays(await firstChoices(t, [[lab.ext, service.at.loadBalancerIP]]), 15);
    }),
  ),

  behaviour("a port's frontends share their affinity", async (t, { a1, a2, b1, b2, c1, ext }) => {
    const { at } = await t.served([a1, a2, b1, b2], { ...sticky(), externalIPs: true });
    const choices = await firstChoices(t, [
      [c1, at.clusterIP],
      [ext, at.nodePort],
    ]);
    await each(combinations(choices, Object.values(at)), ([{ backend, again }, target]) =>
      again([backend], 2, target),
    );
  }),

  behaviour('affinity survives changes to other endpoints, and leaves a draining one', async (t, lab) => {
    const { a1, b1, b2 } = lab;
    const service = await t.served([b1], sticky());
    const choices = await firstChoices(t, onePathEach(lab, service.at));
    await t.move(service, [a1, b1, b2]);
    await stays(choices, 5);
    await t.move(service, [a1, { host: b1, terminating: true }]);
    await each(choices, ({ again }) => again([a1], 2));
    await t.move(service, [a1, b2]);
    await each(choices, ({ again }) => again([a1], 5));
  }),

  behaviour('affinity is kept per port, and lapses after its timeout', async (t, lab) => {
    const { a1, a2, b1, b2, c1, n1 } = lab;
    const ports = range(10, 80).flatMap((port) => bothProtocols(port, 8080));
    const service = await t.served([a1, a2, b1, b2], { type: 'ClusterIP', ports, ...sticky(1) });
    await each([c1, n1], async (client) => {
      const paths = range(10).map((index) => [client, frontendsOf(service, n1, 2 * index).clusterIP]);
      const chosen = async () => (await firstChoices(t, paths)).map(({ backend }) => backend);
      const before = await chosen();
      assert.ok(new Set(before).size > 1, 'every port has the same backend');
      // The test is about a timeout. Clocks that count whole seconds may add one.
      await sleep(2200);
      assert.notDeepEqual(await chosen(), before);
    });
  }),

  behaviour('each new flow renews the affinity', async (t, lab) => {
    const seconds = 5;
    const service = await t.served([lab.a1, lab.a2, lab.b1, lab.b2], sticky(seconds));
    const ask = () => firstChoices(t, onePathEach(lab, service.at), { slow: true });
    // No round waits for another, so a slow answer cannot let the affinity lapse.
    const rounds = await each(range(2 * seconds + 4), (round) => sleep(500 * round).then(ask));
    const [first, ...later] = rounds.map((choices) => choices.map(({ backend }) => backend));
    for (const backends of later) assert.deepEqual(backends, first);
  }),
];
