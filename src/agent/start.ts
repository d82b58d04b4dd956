// From the checks of the node to a running agent.

import type { Settings } from '../config/settings.js';
import { loadDataplane } from '../dataplane/load.js';
import { limitsOf } from '../dataplane/sizes.js';
import { emptySurvey, surveyPins } from '../dataplane/survey.js';
import { loadConntrackModules } from '../node/conntrack/modules.js';
import { cgroupIdOf } from '../node/hooks/sockets.js';
import { usesTcx } from '../node/hooks/tcx.js';
import type { Logger } from '../support/log.js';
import { Budget, memoryLimit } from './budget.js';
import { keepHeapSmall } from './heap.js';
import { lockPinDir } from '../control/lock.js';
import { AGENT_CAPABILITIES, requireCapabilities, requireLastingBpffs } from '../control/preflight.js';

/** Serves Services until the process ends. It rejects when the node cannot be served. */
export async function runAgent(settings: Settings, log: Logger): Promise<void> {
  // No write depends on a later one, so there is nothing to finish, and exit detaches nothing.
  for (const signal of ['SIGTERM', 'SIGINT'] as const) {
    process.once(signal, () => {
      log.info({ signal }, 'exiting; Services keep working');
      process.exit(0);
    });
  }
  const limit = memoryLimit();
  keepHeapSmall(limit > 0);
  requireCapabilities(AGENT_CAPABILITIES);
  requireLastingBpffs(settings.pinDir);
  // A fresh node is hooked only after its first sync, which is too late to hear of a bad flag.
  if (settings.cgroupRoot !== undefined) cgroupIdOf(settings.cgroupRoot);
  await lockPinDir(settings.pinDir, 'stop it, or give this one another --pin-dir');
  const survey = limit ? await surveyPins(settings.pinDir) : emptySurvey();
  const budget = new Budget(limit, limitsOf(settings, limit), survey);
  budget.requireRoom(settings);
  // The verifier works on another thread, and takes longer than reading the rest of the agent's code.
  const [loaded, { serveNode }] = await Promise.all([
    loadDataplane({
      pinDir: settings.pinDir,
      limits: budget.limits,
      xdp: settings.xdp !== 'off',
      socketHooks: settings.cgroupRoot !== undefined,
      clsact: !usesTcx(settings.tcAttach),
      loadConntrackModules,
      log,
    }),
    import('./agent.js'),
  ]);
  await serveNode({ settings, log, loaded, budget, inherited: survey.served });
}
