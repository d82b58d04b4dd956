// Runs every check. `veer doctor -o json` prints the report.
import { quote, type Texts } from '../../config/catalog.js';
import type { TrialCall } from '../../native/addon.js';
import { messageOf, OperatorError } from '../../support/errors.js';
import { checkApiAccess } from './api.js';
import { checkBackends } from './backends.js';
import { checkCni } from './cni.js';
import { CannotCheck, type Finding } from './finding.js';
import { checkFirewall } from './firewall.js';
import { checkForwarding, checkHooks, checkKubeProxy } from './forwarding.js';
import { checkClusterCidr, checkNodeAddress, checkNodeName } from './identity.js';
import { checkBpffs, checkKernel, checkMounts, checkPrivileges } from './machine.js';
import { checkNeighbours } from './neighbours.js';
import { NodeFacts } from './node-facts.js';
import { checkAdapters, checkRoutes } from './reach.js';
import { checkSeccomp, filteredCalls } from './seccomp.js';
import { checkAgent, checkApi, checkMaps, checkServices, checkTables } from './state.js';
import { checkTunnel } from './tunnel.js';

/** A check throws when it can go no further. The findings that it has yielded by then are still reported. */
type Check = (facts: NodeFacts) => Iterable<Finding> | AsyncIterable<Finding>;

/** The checks run and are printed in this order, which puts causes before their effects. */
const CHECKS: Readonly<Record<string, Check>> = {
  privileges: checkPrivileges,
  // A running agent has got past its own filter, which need not be this command's.
  seccomp: ({ status, filteredCalls }) => checkSeccomp(status ? [] : filteredCalls),
  bpffs: checkBpffs,
  mounts: checkMounts,
  kernel: checkKernel,
  'node-name': checkNodeName,
  'node-address': checkNodeAddress,
  'cluster-cidr': checkClusterCidr,
  agent: checkAgent,
  api: (facts) => (!facts.status && facts.hasApiServer ? checkApiAccess(facts) : checkApi(facts)),
  cni: checkCni,
  neighbours: checkNeighbours,
  hooks: checkHooks,
  forwarding: checkForwarding,
  firewall: checkFirewall,
  'kube-proxy': checkKubeProxy,
  routes: checkRoutes,
  adapters: checkAdapters,
  tunnel: checkTunnel,
  tables: checkTables,
  services: checkServices,
  maps: checkMaps,
  backends: checkBackends,
};

export interface Report {
  /** True when no finding is an error. */
  readonly healthy: boolean;
  readonly findings: readonly (Finding & { readonly check: string })[];
  /** Checks that could not run, or could not finish. */
  readonly unchecked: readonly { readonly check: string; readonly why: string }[];
  readonly passed: readonly string[];
}

/** Nothing is known of a node without netlink, so only the cause is reported. */
function withoutNetlink(filtered: readonly TrialCall[]): Report {
  const others = Object.keys(CHECKS).filter((check) => check !== 'seccomp');
  return {
    healthy: false,
    findings: [...checkSeccomp(filtered)].map((finding) => ({ check: 'seccomp', ...finding })),
    unchecked: others.map((check) => ({ check, why: 'a seccomp filter blocks netlink' })),
    passed: [],
  };
}

export async function diagnose(pinDir: string, flags: Texts, skipped: readonly string[]): Promise<Report> {
  const unknown = skipped.find((name) => !Object.hasOwn(CHECKS, name));
  if (unknown !== undefined) {
    throw new OperatorError(
      `there is no check ${quote(unknown)}`,
      `give --skip some of ${Object.keys(CHECKS).join(', ')}`,
    );
  }
  const filtered = filteredCalls();
  if (filtered.includes('socket')) return withoutNetlink(filtered);
  const facts = await NodeFacts.gather(pinDir, flags, filtered);
  const isSkipped = (check: string) =>
    skipped.includes(check) || (check === 'bpffs' && skipped.includes('mounts'));
  const findings: Report['findings'][number][] = [];
  const unchecked = [];
  const passed = [];
  for (const [check, run] of Object.entries(CHECKS)) {
    try {
      if (isSkipped(check)) throw new CannotCheck('named by --skip');
      for await (const finding of run(facts)) findings.push({ check, ...finding });
      if (findings.at(-1)?.check !== check) passed.push(check);
    } catch (thrown) {
      unchecked.push({
        check,
        why: thrown instanceof CannotCheck ? thrown.message : `it failed: ${messageOf(thrown)}`,
      });
    }
  }
  facts.close();
  return { healthy: findings.every(({ severity }) => severity !== 'error'), findings, unchecked, passed };
}
