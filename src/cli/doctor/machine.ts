// Whether veer can run on this machine at all. The requirements are the agent's own.
import { release } from 'node:os';
import { AGENT_CAPABILITIES, requireCapabilities, requireLastingBpffs } from '../../control/preflight.js';
import { loadDataplane, WITHOUT_CONNTRACK } from '../../dataplane/load.js';
import { cgroupIdOf } from '../../node/hooks/sockets.js';
import { OperatorError } from '../../support/errors.js';
import { CannotCheck, refusal, refusalsOf, warning, type Finding } from './finding.js';
import type { NodeFacts } from './node-facts.js';

const OLDEST_KERNEL = '6.1';
/** The verifier does not care how large the maps are. */
const TRIAL_LIMITS = { maxFlows: 64, maxFrontends: 64, maxBackends: 64, maxAffinity: 64 };

const lacksCapabilities = () => [...refusalsOf(() => requireCapabilities(AGENT_CAPABILITIES))];

const NO_CONNTRACK = warning(WITHOUT_CONNTRACK.problem, WITHOUT_CONNTRACK.fix);

export async function* checkKernel(facts: NodeFacts): AsyncGenerator<Finding> {
  const { status, absence, pinDir, settings, log } = facts;
  if (status && !status.usesConntrack) yield NO_CONNTRACK;
  // Pinned programs have passed this kernel's verifier.
  if (absence === undefined) return;
  // Only a warning, because distributions backport.
  if (release().localeCompare(OLDEST_KERNEL, 'en', { numeric: true }) < 0) {
    yield warning(
      `Linux ${release()} is older than any that veer is tested on`,
      `use Linux ${OLDEST_KERNEL} or later`,
    );
  }
  if (lacksCapabilities().length > 0) throw new CannotCheck("only root can try veer's programs");
  if (absence !== 'not installed') throw new CannotCheck('the pins are unusable');
  try {
    // This neither pins nor attaches, so nothing outlives the handles.
    const options = {
      pinDir,
      limits: TRIAL_LIMITS,
      xdp: false,
      socketHooks: settings.cgroupRoot !== undefined,
      log,
    };
    const { usesConntrack, dataplane } = await loadDataplane(options);
    dataplane.close();
    facts.usesConntrack = usesConntrack;
    if (!usesConntrack) yield NO_CONNTRACK;
  } catch (thrown) {
    yield refusal(thrown);
  }
}

export function* checkPrivileges({ status }: NodeFacts): Generator<Finding> {
  if (status) return;
  const lacking = lacksCapabilities();
  // What an ordinary user lacks says nothing of the agent.
  if (lacking.length > 0 && process.geteuid?.() !== 0) throw new CannotCheck('this is not run as root');
  yield* lacking;
}

export function* checkMounts({ pinDir, absence, settings, status }: NodeFacts): Generator<Finding> {
  yield* refusalsOf(() => requireLastingBpffs(pinDir));
  if (absence instanceof OperatorError) yield refusal(absence);
  const { cgroupRoot } = settings;
  // A running agent may see other mounts than this command does.
  if (cgroupRoot !== undefined && !status) yield* refusalsOf(() => cgroupIdOf(cgroupRoot));
}
