// Puts one question to a witness and gathers all that bears on the answer. `veer explain -o json` prints this.
import { explainEndpoints } from '../../model/explain.js';
import type { Backend } from '../../model/plan.js';
import { canonicalAddress, familyOf, formatHostPort } from '../../support/address.js';
import { sourceSeenBy, type Seen } from './paths.js';
import type { Query, Target } from './query.js';
import { isOfPort, resolveTarget } from './target.js';
import type {
  Client,
  Exit,
  Outcome,
  PodRule,
  Reason,
  Records,
  Ruling,
  ServiceFrontend,
  Witness,
} from './witness.js';

/** Each backend costs a route lookup. The counts cover those that are left out. */
const MAX_LISTED = 1000;

export type NamedFrontend = Omit<ServiceFrontend, 'serviceId'>;

export interface EligibleBackend extends Backend {
  /** Undefined when unknown. */
  readonly node: string | undefined;
  readonly state: string | undefined;
  readonly sticky: boolean;
  readonly exit: Exit;
  readonly sees: Seen;
}

export interface OtherEndpoint {
  readonly address: string;
  readonly port: number | undefined;
  readonly node: string | undefined;
  readonly reason: string;
}

export interface Explanation {
  readonly node: string | undefined;
  readonly outcome: Outcome;
  readonly reason: Reason;
  readonly source: Client & { readonly class: Ruling['sourceClass'] | undefined; readonly pods: PodRule };
  readonly destination: Target;
  readonly frontend: NamedFrontend | undefined;
  /** Without a frontend: those at the same address, or else the node port with the same number. */
  readonly nearby: readonly NamedFrontend[];
  readonly draining: boolean;
  readonly atConnect: boolean;
  readonly backendSet: 'cluster' | 'local' | undefined;
  readonly backendCount: number;
  readonly backends: readonly EligibleBackend[];
  /** Undefined when the API server's objects are not at hand. */
  readonly endpoints:
    | {
        readonly otherCount: number;
        readonly others: readonly OtherEndpoint[];
        readonly readyOn: readonly string[];
        readonly sourceRanges: readonly string[];
      }
    | undefined;
  readonly notes: readonly string[];
}

const keyOf = (address: string, port = 0) => formatHostPort(canonicalAddress(address) ?? address, port);

function named({
  service,
  kind,
  address,
  port,
  protocol,
  policy,
  affinitySeconds,
}: ServiceFrontend): NamedFrontend {
  return { service, kind, address, port, protocol, policy, affinitySeconds };
}

/** Each endpoint of the frontend's port, with its standing in the set that applies. */
function endpointsOf({ frontend, usesLocalSet }: Ruling, { service, slices, context }: Records) {
  const port = frontend && service.ports.find(({ name }) => isOfPort(frontend, name));
  if (!port) return undefined;
  const identity = { name: port.name, protocol: frontend.protocol, family: familyOf(frontend.address) };
  return explainEndpoints(identity, slices, context).map(({ endpoint, port, local, cluster }) => ({
    address: endpoint.address,
    port,
    node: endpoint.nodeName || undefined,
    ready: endpoint.ready && port !== undefined,
    ...(usesLocalSet ? local : cluster),
  }));
}

function nearbyFrontends(target: Target, witness: Witness): ServiceFrontend[] {
  const atAddress = witness.frontends(({ address }) => address === target.address);
  if (atAddress.length > 0) return atAddress.sort((a, b) => a.port - b.port).slice(0, MAX_LISTED);
  return witness.frontends(
    ({ kind, address, port, protocol }) =>
      kind === 'nodePort' &&
      port === target.port &&
      protocol === target.protocol &&
      familyOf(address) === familyOf(target.address),
  );
}

/** The sticky backend and the node's own come first, so that they are never among those left out. */
function inListOrder({ backends, sticky }: Ruling): Backend[] {
  const rank = (backend: Backend) => Number(backend === sticky) * 2 + Number(backend.local);
  return backends.toSorted((a, b) => rank(b) - rank(a)).slice(0, MAX_LISTED);
}

export async function explain({ source, destination }: Query, witness: Witness): Promise<Explanation> {
  const target = 'service' in destination ? await resolveTarget(destination, source, witness) : destination;
  const ruling = await witness.rule(source, target);
  const { frontend, client } = ruling;
  const records = frontend && (await witness.recordsOf(frontend.service));
  const endpoints = records && endpointsOf(ruling, records);
  const members = new Map(
    endpoints?.filter(({ member }) => member).map((each) => [keyOf(each.address, each.port), each]),
  );

  const backends: EligibleBackend[] = [];
  for (const backend of inListOrder(ruling)) {
    const { address, port, local } = backend;
    const endpoint = members.get(keyOf(address, port));
    const exit = await witness.exitTo(backend, ruling);
    const sees = sourceSeenBy(backend, exit, ruling, target, witness);
    const node = local ? witness.nodeName : endpoint?.node;
    backends.push({
      address,
      port,
      local,
      node,
      state: endpoint?.reason,
      sticky: backend === ruling.sticky,
      exit,
      sees,
    });
  }

  const notes = witness.notesOn(ruling, target);
  const agrees =
    members.size === ruling.backends.length && backends.every(({ state }) => state !== undefined);
  if (
    endpoints &&
    !agrees &&
    (ruling.outcome === 'translate' || /^no_(local_)?backend$/.test(ruling.reason))
  ) {
    notes.push(
      'The maps do not hold the endpoints that the API server lists. If that lasts, run "veer doctor".',
    );
  }
  const candidates = ruling.sticky ? backends.slice(0, 1) : backends;
  const isCutOff = candidates.length > 0 && candidates.every(({ exit }) => exit.to === 'nowhere');
  const others = endpoints?.filter(({ member }) => !member) ?? [];
  return {
    node: witness.nodeName,
    outcome: isCutOff ? 'drop' : ruling.outcome,
    reason: isCutOff ? 'no_route' : ruling.reason,
    source: {
      ...client,
      class: frontend && ruling.sourceClass,
      pods: witness.podRule(familyOf(client.address)),
    },
    destination: target,
    frontend: frontend && named(frontend),
    nearby: frontend ? [] : nearbyFrontends(target, witness).map(named),
    draining: witness.draining,
    atConnect: ruling.atConnect ?? false,
    backendSet: frontend && (ruling.usesLocalSet ? 'local' : 'cluster'),
    backendCount: ruling.backends.length,
    backends,
    endpoints: endpoints && {
      otherCount: others.length,
      others: others
        .slice(0, MAX_LISTED)
        .map(({ address, port, node, reason }) => ({ address, port, node, reason })),
      readyOn: [...new Set(endpoints.flatMap(({ ready, node }) => (ready && node) || []))].sort(),
      sourceRanges: records.service.sourceRanges,
    },
    notes,
  };
}
