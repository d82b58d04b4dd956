// Flows in quick succession, most of which veer sends round the stack under a cached verdict.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each } from '../../support/concurrency.js';
import { cachesVerdicts } from '../../support/parity/modes.js';
import { SOURCE_PORTS } from '../../support/parity/ports.js';
import { chain, forFamilies, PORTS } from '../../support/parity/rules.js';
import { behaviour, PROTOCOLS } from '../../support/parity/trial.js';

/** How long the agent gets to grant the lease that a flow has asked for. */
const LEASE_DELAY = 10;

/** Repeats `expectation` until one of its flows has begun under a cached verdict, in the modes that cache any. */
async function untilCached(t, what, expectation) {
  const before = t.cluster.untrackedFlows();
  const deadline = performance.now() + PATIENCE;
  do {
    assert.ok(performance.now() < deadline, `${what}: no flow began under a cached verdict`);
    await expectation();
  } while (cachesVerdicts(t.setting) && t.cluster.untrackedFlows() === before);
}

export const behaviours = [
  behaviour(
    'flows in quick succession keep their backend and their source',
    async (t, { families, a1, b1, c1, n1, ext }) => {
      const [near, far, local] = await Promise.all([
        t.served([a1]),
        t.served([b1]),
        t.served([a1], { externalTrafficPolicy: 'Local' }),
      ]);
      const paths = [
        [c1, near.at.clusterIP, a1, c1],
        [c1, far.at.clusterIP, b1, c1],
        [ext, near.at.nodePort, a1, n1],
        [ext, local.at.loadBalancerIP, a1, ext],
        ...(t.bypass ? [] : [[ext, far.at.nodePort, b1, n1]]),
      ];
      for (const [[client, to, backend, source], family, protocol] of combinations(
        paths,
        families,
        PROTOCOLS,
      )) {
        await untilCached(t, `${client.name} to ${to.name}, ${protocol} over IPv${family}`, () =>
          t.expect(client, to, [backend], { families: [family], protocols: [protocol], source }),
        );
      }
    },
    { alone: true, tags: ['core'] },
  ),

  behaviour(
    'a rule about source ports stops a flow that follows one which it passed',
    async (t, { families, a1, c1, n1 }) => {
      const { at } = await t.served([a1]);
      const { first, last } = SOURCE_PORTS.upper;
      const rule = (ip, family) =>
        `${ip} saddr ${c1.ip[family]} ${PORTS} sport ${first}-${last} counter drop`;
      const { dropped } = await t.firewall(n1, chain('forward', forFamilies(t.lab, rule)));
      await each(combinations(families, PROTOCOLS), async ([family, protocol]) => {
        const expect = (half, wanted) => {
          const sourcePort = t.cluster.cacheablePort(c1, half);
          const options = { families: [family], protocols: [protocol], sourcePort, count: 1 };
          return t.expect(c1, at.clusterIP, wanted, options);
        };
        // If the rule were overlooked, the first flow would leave a verdict and the second ask for the lease.
        await expect('lower', [a1]);
        await expect('lower', [a1]);
        await sleep(LEASE_DELAY);
        await expect('upper', dropped);
      });
    },
    { alone: true, when: ({ mode }) => mode !== 'fast-forward' },
  ),
];
