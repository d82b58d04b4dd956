// Registers runs of the parity suite with node:test.
//
// In a long `npm test`, each flavour gets the whole suite in one mode, and the other modes get its core.
// `npm run test:parity -- --all` runs all of it in every pair, and under kube-proxy too.
import { after, before, describe, test } from 'node:test';
import { startControlPlane } from '../lab/index.js';
import { runSuite } from './suite.js';

/** Registers a test for each `{ flavour, mode, behaviours }`. The runs take turns on one control plane. */
export function registerRuns(runs, { families = [4, 6] } = {}) {
  describe(families.length > 1 ? 'a dual-stack cluster' : `an IPv${families[0]}-only cluster`, () => {
    let controlPlane;
    before(async () => (controlPlane = await startControlPlane({ families })));
    after(() => controlPlane?.close());

    for (const { flavour, mode, behaviours } of runs) {
      test(`${flavour}, ${mode}`, { concurrency: true }, async (t) => {
        const report = (name, run) => t.test(name, () => run().then(() => {}));
        const cached = await runSuite({ proxy: 'veer', flavour, mode }, { controlPlane, behaviours, report });
        t.diagnostic(`${cached} flows began under a cached verdict`);
      });
    }
  });
}
