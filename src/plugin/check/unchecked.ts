// The findings about nodes that a check cannot use.
import { nameOf, type Node } from '../../migration/nodes.js';
import { listOf } from '../../support/words.js';
import type { NodeError } from '../remote-command.js';
import type { CheckFinding } from './report.js';

export function uncheckedFindings(errors: readonly NodeError[]): CheckFinding[] {
  const alike = new Map<string, NodeError[]>();
  for (const error of errors.toSorted((a, b) => a.node.localeCompare(b.node)))
    alike.set(error.reason, [...(alike.get(error.reason) ?? []), error]);
  return [...alike].map(([reason, some]) => {
    const nodes = some.map(({ node }) => node);
    const problem = `Could not check ${listOf(nodes)}: ${reason}.`;
    return { scope: 'unchecked', nodes, families: [], problem, evidence: [], fix: some[0]!.fix };
  });
}

/**
 * On machines with a NAT adapter, the kubelet picks its address by default, as the overlay does. The API server then
 * reaches the wrong kubelet, so no probe can run to show the overlay's fault.
 */
export function sharedAddressFindings(nodes: readonly Node[]): CheckFinding[] {
  const owners = new Map<string, string[]>();
  for (const node of nodes) {
    const address = node.status?.addresses?.find(({ type }) => type === 'InternalIP')?.address;
    if (address) owners.set(address, [...(owners.get(address) ?? []), nameOf(node)]);
  }
  return [...owners]
    .filter(([, names]) => names.length > 1)
    .map(([address, names]) => ({
      scope: 'node_address',
      nodes: names,
      families: [],
      problem:
        `The Nodes ${listOf(names)} have the same address, ${address}, as behind a NAT adapter. The API server cannot` +
        ' tell their kubelets apart, and an overlay probably runs on that adapter too.',
      evidence: [],
      fix: "give the kubelet's --node-ip, and flannel's --iface or Calico's IP_AUTODETECTION_METHOD, the network that the nodes share",
    }));
}
