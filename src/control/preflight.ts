// Checks of the capabilities and the bpffs, made before veer changes anything on a node.

import { existsSync, readFileSync, realpathSync, statfsSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import { OperatorError } from '../support/errors.js';
import { hasCapability } from './capabilities.js';

const BPF_FS_MAGIC = 0xcafe4a11;

export type Capability = 'BPF' | 'NET_ADMIN' | 'PERFMON';

export const AGENT_CAPABILITIES: readonly Capability[] = ['BPF', 'NET_ADMIN', 'PERFMON'];

export function requireCapabilities(needed: readonly Capability[]): void {
  // BPF and PERFMON were split off from SYS_ADMIN, which still includes them.
  const missing = needed.filter(
    (name) => !hasCapability(name) && (name === 'NET_ADMIN' || !hasCapability('SYS_ADMIN')),
  );
  if (missing.length === 0) return;
  throw new OperatorError(
    `veer lacks ${missing.map((name) => `CAP_${name}`).join(', ')}`,
    `run it as root, in a pod with securityContext.capabilities.add: [${needed.join(', ')}]`,
  );
}

function nearestExisting(path: string): string {
  return existsSync(path) ? realpathSync(path) : nearestExisting(dirname(path));
}

/** Whether the mount that holds a path is shared with, or receives propagation from, a mount elsewhere. */
function isPropagated(path: string): boolean {
  let found = { point: '', propagated: false };
  for (const line of readFileSync('/proc/self/mountinfo', 'utf8').split('\n')) {
    const [, , , , escaped, , ...tags] = line.split(' - ')[0]!.split(' ');
    const point = escaped?.replace(/\\(\d{3})/g, (_, octal: string) =>
      String.fromCharCode(parseInt(octal, 8)),
    );
    if (point === undefined || point.length < found.point.length) continue;
    if (point !== '/' && !`${path}/`.startsWith(`${point}/`)) continue;
    found = { point, propagated: tags.some((tag) => /^(shared|master):/.test(tag)) };
  }
  return found.propagated;
}

export function isOnBpffs(path: string): boolean {
  return statfsSync(nearestExisting(resolve(path))).type === BPF_FS_MAGIC;
}

export function requireLastingBpffs(pinDir: string): void {
  if (!isOnBpffs(pinDir)) {
    throw new OperatorError(
      `${pinDir} is not on a bpffs`,
      'run "mount -t bpf bpf /sys/fs/bpf" on the host, or set the chart\'s mountBpffs, or change --pin-dir',
    );
  }
  // The kubelet sets this variable in every container. Outside a pod, a private mount need not end with the agent.
  const inPod = process.env.KUBERNETES_SERVICE_HOST !== undefined;
  if (!inPod || isPropagated(nearestExisting(resolve(pinDir)))) return;
  throw new OperatorError(
    `the bpffs of ${pinDir} is private to this container, so Services would stop with the pod`,
    "mount the host's as a hostPath with mountPropagation: HostToContainer; the chart's mountBpffs makes one",
  );
}
