// What `kubectl veer check` finds. `-o json` prints the report itself.
import type { BackendProbe, Cause, Diagnosis } from '../../cli/probe/report.js';
import type { Family } from '../../support/address.js';

/** The probe of one backend from the check's pod on one node. */
export interface Trial extends Diagnosis, Pick<BackendProbe, 'address' | 'milliseconds' | 'size'> {
  readonly from: string;
  /** The backend's node. A DNS server may have none. */
  readonly to: string | undefined;
  readonly family: Family;
}

export interface Pair extends Trial {
  readonly to: string;
}

/** Which probes fail together. */
export type Scope =
  | 'everywhere'
  | 'partition'
  | 'node'
  | 'from_node'
  | 'to_node'
  | 'links'
  | 'within_node'
  | 'dns'
  | 'dns_server'
  | 'dns_from_node'
  | 'node_address'
  | 'unchecked';

export interface CheckFinding {
  readonly scope: Scope;
  /** The nodes at fault. Empty if it is the whole cluster. */
  readonly nodes: readonly string[];
  readonly families: readonly Family[];
  readonly problem: string;
  /** The cause that a probe gave, if the finding rests on probes. */
  readonly cause?: Cause;
  /** What a few of those probes showed. */
  readonly evidence: readonly string[];
  readonly fix: string;
}

export interface CheckReport {
  /** True when there is no finding. */
  readonly ok: boolean;
  readonly nodes: readonly string[];
  readonly families: readonly Family[];
  /** Whether only some of the pairs were probed. */
  readonly sampled: boolean;
  readonly pairs: readonly Pair[];
  readonly dns: readonly Trial[];
  readonly findings: readonly CheckFinding[];
  readonly notes: readonly string[];
}

export const hasFailed = ({ cause }: Diagnosis): boolean => cause !== 'none';
