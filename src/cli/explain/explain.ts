// Asks a data source about one flow and gathers the details. `veer explain -o json` prints the Explanation as
// it is.
import { serviceIdOf } from '../../compile/ids.js';
import type { Outcome, PodRule } from '../../model/decision.js';
import { explainEndpoints } from '../../model/explain.js';
import type { PortPlan } from '../../model/plan.js';
import { onCalledPort } from '../../model/port-ranges.js';
import { planService } from '../../model/service.js';
import { entriesOf } from '../../model/source-ranges.js';
import { canonicalAddress, familyOf, formatHostPort } from '../../support/address.js';
import { pingAnswerOf, type PingAnswer } from './ping.js';
import { sourceSeenBy, type SeenSource } from './seen-source.js';
import type { Query, Target } from './query.js';
import { resolveTarget } from './target.js';
import type { FlowWay } from '../state/firewall-ways.js';
import type {
  BackendFlow,
  Client,
  Exit,
  Reason,
  Records,
  Decision,
  ServiceFrontend,
  SetBackend,
  DataSource,
} from './data-source.js';

/**
 * Lists are cut off, because each backend costs a route lookup. The counts still include what is left out.
 */
const MAX_LISTED = 1000;

type NamedFrontend = Omit<ServiceFrontend, 'serviceId'>;

export interface EligibleBackend extends SetBackend, Pick<BackendFlow, 'tunnel' | 'fallback'> {
  /** Undefined when unknown. */
  readonly node: string | undefined;
  readonly state: string | undefined;
  readonly exit: Exit;
  readonly sees: SeenSource;
  /** Undefined for a file, which does not show the firewall. */
  readonly way: FlowWay | undefined;
}

interface OtherEndpoint {
  readonly address: string;
  readonly port: number | undefined;
  readonly node: string | undefined;
  readonly reason: string;
}

export interface Explanation {
  readonly node: string | undefined;
  readonly outcome: Outcome;
  readonly reason: Reason;
  /** For the reason source_range: the limit that the client is outside of. */
  readonly barredBy: Decision['barredBy'];
  /** Whether the address answers this client's ping. Undefined for a node port, and for an unmatched flow. */
  readonly ping: PingAnswer | undefined;
  readonly source: Client & { readonly class: Decision['sourceClass'] | undefined; readonly pods: PodRule };
  readonly destination: Target;
  readonly frontend: NamedFrontend | undefined;
  /** For an unmatched flow: the frontends at the same address, or else the node port with the same number. */
  readonly nearby: readonly NamedFrontend[];
  readonly draining: boolean;
  readonly atConnect: boolean;
  /** The way of a flow to the first of `backends`, if there are any. */
  readonly way: FlowWay | undefined;
  readonly backendSet: 'cluster' | 'local' | undefined;
  readonly backendCount: number;
  readonly sidelinedCount: number;
  /** What chose the first of `backends`. Undefined when the flow may get any. */
  readonly chosenBy: 'affinity' | 'maglev' | undefined;
  readonly backends: readonly EligibleBackend[];
  /** Undefined when the API server's objects are not available. */
  readonly endpoints:
    | {
        readonly otherCount: number;
        readonly others: readonly OtherEndpoint[];
        readonly readyOn: readonly string[];
        readonly sourceRanges: readonly string[];
        /** The entries of veer.io/source-ranges. */
        readonly outsideRanges: readonly string[];
      }
    | undefined;
  readonly notes: readonly string[];
}

const keyOf = (address: string, port = 0) => formatHostPort(canonicalAddress(address) ?? address, port);

const named = (frontend: ServiceFrontend): NamedFrontend => {
  const copy: NamedFrontend & { serviceId?: bigint } = { ...frontend };
  // A 64-bit id does not fit a JSON number.
  delete copy.serviceId;
  return copy;
};

function portPlanOf({ serviceId, service: name }: ServiceFrontend, records: Records): PortPlan | undefined {
  const { ports } = planService(records.service, records.slices, records.context);
  return ports.find((port) => serviceIdOf(name, port) === serviceId);
}

/** Each endpoint of the port, with the reason why it is or is not in the backend set that applies. */
function endpointsOf(plan: PortPlan, { slices, context }: Records, { usesLocalSet }: Decision) {
  return explainEndpoints(plan, slices, context).map(({ endpoint, port, local, cluster }) => ({
    address: endpoint.address,
    port,
    node: endpoint.nodeName || undefined,
    ready: endpoint.ready && port !== undefined,
    ...(usesLocalSet ? local : cluster),
  }));
}

function nearbyFrontends(target: Target, dataSource: DataSource): ServiceFrontend[] {
  const atAddress = dataSource.frontends(({ address }) => address === target.address);
  if (atAddress.length > 0) return atAddress.sort((a, b) => a.port - b.port).slice(0, MAX_LISTED);
  return dataSource.frontends(
    ({ kind, address, port, protocol }) =>
      kind === 'nodePort' &&
      port === target.port &&
      protocol === target.protocol &&
      familyOf(address) === familyOf(target.address),
  );
}

/** The chosen, failing, sidelined and local backends come first, so that cutting off the list does not hide them. */
function inListOrder({ backends, chosen }: Decision): SetBackend[] {
  const rank = (backend: SetBackend) =>
    Number(backend === chosen?.backend) * 8 +
    Number(backend.evidence?.failing !== undefined) * 4 +
    Number(backend.sidelinedSeconds !== undefined) * 2 +
    Number(backend.local);
  return backends.toSorted((a, b) => rank(b) - rank(a)).slice(0, MAX_LISTED);
}

type Endpoints = ReturnType<typeof endpointsOf>;

async function eligibleBackends(
  decision: Decision,
  eligible: Endpoints,
  target: Target,
  dataSource: DataSource,
) {
  const byKey = new Map(eligible.map((each) => [keyOf(each.address, each.port), each]));
  const backends: EligibleBackend[] = [];
  for (const backend of inListOrder(decision)) {
    const endpoint = byKey.get(keyOf(backend.address, backend.port));
    const flow = decision.flowTo(backend);
    const { tunnel, fallback } = flow;
    const exit = await dataSource.exitTo({ ...backend, address: tunnel?.peer ?? backend.address }, decision);
    const sees = sourceSeenBy(backend, { ...flow, exit }, decision, target, dataSource);
    const node = backend.local ? dataSource.nodeName : endpoint?.node;
    backends.push({ ...backend, node, state: endpoint?.reason, exit, sees, way: flow.way, tunnel, fallback });
  }
  return backends;
}

function caveatsOn(
  decision: Decision,
  eligible: Endpoints | undefined,
  backends: EligibleBackend[],
): string[] {
  const { outcome, reason, frontend, sourceClass, client } = decision;
  const showsTheSet = outcome === 'translate' || reason === 'no_backend' || reason === 'no_local_backend';
  const agrees = eligible?.length === decision.backends.length && backends.every(({ state }) => state);
  const isRemotePod = sourceClass === 'pod' && client.arrival === 'uplink';
  const caveats = [];
  if (eligible && showsTheSet && !agrees) {
    caveats.push(
      'The maps do not hold the endpoints that the API server lists. If that lasts, run "veer doctor".',
    );
  }
  if (frontend && isRemotePod) {
    caveats.push(
      frontend.kind === 'nodePort'
        ? "The client is another node's pod, and its CNI may masquerade it before it gets here."
        : "The client is another node's pod, and its own node translates this first. Ask there.",
    );
  }
  return caveats;
}

export async function explain(query: Query, dataSource: DataSource): Promise<Explanation> {
  const { source, sourcePort, destination } = query;
  const target =
    'service' in destination ? await resolveTarget(destination, source, dataSource) : destination;
  const decision = await dataSource.decide(source, target, sourcePort);
  const { frontend, client } = decision;
  const records = frontend && (await dataSource.recordsOf(frontend.service));
  const plan = records && portPlanOf(frontend, records);
  const endpoints =
    plan && endpointsOf(plan, records, decision).map((each) => onCalledPort(each, target.port));
  const eligible = endpoints?.filter((each) => each.eligible);
  const backends = await eligibleBackends(decision, eligible ?? [], target, dataSource);
  const candidates = decision.chosen ? backends.slice(0, 1) : backends;
  const hasNoRoute = candidates.length > 0 && candidates.every(({ exit }) => exit.to === 'nowhere');
  const others = endpoints?.filter((each) => !each.eligible) ?? [];
  const way = backends[0]?.way ?? decision.way;
  const isClosed = candidates.length > 0 && candidates.every((backend) => backend.way?.by === 'closed');
  const [outcome, reason]: [Outcome, Reason] =
    way?.by === 'netfilter'
      ? ['pass', 'none']
      : hasNoRoute || isClosed
        ? ['drop', hasNoRoute ? 'no_route' : 'firewall']
        : [decision.outcome, decision.reason];
  return {
    node: dataSource.nodeName,
    outcome,
    reason,
    barredBy: reason === 'source_range' ? decision.barredBy : undefined,
    ping:
      frontend && frontend.kind !== 'nodePort' ? pingAnswerOf(frontend.ping, decision.pingReason) : undefined,
    source: {
      ...client,
      class: frontend && decision.sourceClass,
      pods: dataSource.podRule(familyOf(client.address)),
    },
    destination: target,
    frontend: frontend && named(frontend),
    nearby: frontend ? [] : nearbyFrontends(target, dataSource).map(named),
    draining: dataSource.draining,
    atConnect: decision.atConnect ?? false,
    way,
    backendSet: frontend && (decision.usesLocalSet ? 'local' : 'cluster'),
    backendCount: decision.backends.length,
    sidelinedCount: decision.backends.filter(({ sidelinedSeconds }) => sidelinedSeconds).length,
    chosenBy: decision.chosen?.by,
    backends,
    endpoints: endpoints && {
      otherCount: others.length,
      others: others
        .slice(0, MAX_LISTED)
        .map(({ address, port, node, reason }) => ({ address, port, node, reason })),
      readyOn: [...new Set(endpoints.flatMap(({ ready, node }) => (ready && node) || []))].sort(),
      sourceRanges: records.service.sourceRanges,
      outsideRanges: entriesOf(records.service.annotations),
    },
    notes: [...caveatsOn(decision, eligible, backends), ...dataSource.notesOn(decision, target)],
  };
}
