// Lists the netfilter base chains that a Service flow's packets traverse, and works out what each chain sees
// of them under kube-proxy and under each of veer's translators.
import { RegionDevice } from '../../layout/layout.generated.js';
import type { Family } from '../../support/address.js';
import type { Box } from './boxes.js';
import type { End, View } from './matching.js';
import type { NodeContext } from './node-context.js';
import { ADDRESSES, intersect, only, rangeOf, subtract, type Ranges } from './ranges.js';
import type { Chain, Hook } from './rules.js';

/** Netfilter's priorities. Every NAT chain runs at one of the last two, whatever its own number. */
export const CONNTRACK = -200;
export const DESTINATION_NAT = -100;
const SOURCE_NAT = 100;

const [NO, YES, EITHER]: [Ranges, Ranges, Ranges] = [only(0), only(1), [[0n, 1n]]];
export const ANY_ADDRESS: Ranges = [[0n, (1n << 128n) - 1n]];
const ANY_PORT: Ranges = [[0n, 65_535n]];
const LOOPBACK: Ranges = [rangeOf({ address: '127.0.0.0', prefixLength: 8 })];

const CLIENT: End = { address: 'client', isLocal: false };
const FRONTEND: End = { address: 'frontend', port: 'frontendPort', isLocal: 'frontendIsLocal' };
const BACKEND: End = { address: 'backend', port: 'backendPort', isLocal: 'backendIsLocal' };

/** Who translates: kube-proxy's rules, a conntrack entry made by veer, veer's tc hooks, or its socket hooks. */
export type Translator = 'kubeProxy' | 'conntrack' | 'tc' | 'socket';

/** Which of a flow's requests are meant: the first, those after the first reply, or any. */
export type Age = 'new' | 'open' | 'any';

/**
 * A hook point is one base chain as some flows meet it in one direction. A chain has several hook points if
 * it sees both requests and replies, or sees some flows differently from others.
 */
export interface HookPoint {
  readonly chain: Chain;
  readonly hook: Hook;
  readonly flows: Box;
  /** If present, only these parts of `flows` are of interest. */
  readonly parts?: readonly Box[];
  /** If present, the flows enter the chain in the same state under this translator as under kube-proxy. */
  readonly entersSameUnder?: Translator;
  readonly isReply: boolean;
  /** The packet has not been through destination NAT yet. */
  readonly isBeforeDnat: boolean;
  readonly view: (translator: Translator, age: Age) => View;
}

/** Every flow of a family. No IPv6 Service has an address below those of IPv4. */
function allFlows(family: Family): Box {
  const addresses = ADDRESSES[family].slice(-1);
  return {
    device: [[0n, 0xffff_ffffn]],
    protocol: [6, 17, 132].flatMap(only),
    client: addresses,
    frontend: addresses,
    frontendPort: ANY_PORT,
    backend: addresses,
    backendPort: ANY_PORT,
    frontendIsLocal: EITHER,
    backendIsLocal: EITHER,
    masquerades: EITHER,
    byRoot: EITHER,
  };
}

function isIn(family: Family, chain: Chain): boolean {
  return chain.family !== (family === 'IPv4' ? 'ip6' : 'ip');
}

const isBeforeRouting = ({ name }: Hook): boolean => name === 'ingress' || name === 'prerouting';
const isAfterRouting = ({ name }: Hook): boolean => name === 'postrouting' || name === 'egress';

function isBeforeDnat({ name, priority, isNat }: Hook): boolean {
  return (
    name === 'ingress' ||
    ((name === 'prerouting' || name === 'output') && (isNat || priority <= DESTINATION_NAT))
  );
}

/** Whether the packet has been through source NAT. At the same priority, either may come first. */
function isAfterSnat({ name, priority, isNat }: Hook): boolean {
  return (
    name === 'egress' || ((name === 'postrouting' || name === 'input') && !isNat && priority >= SOURCE_NAT)
  );
}

/** What a View is built from. The ends are given as client and server, so they suit both directions. */
interface ViewInput {
  /** A request's source and destination as this chain sees them. A reply has them swapped. */
  readonly client: End;
  readonly server: End;
  /** The client and server in the conntrack entry's original and reply tuples. */
  readonly original: [client: End, server: End];
  readonly reply: [client: End, server: End];
  readonly inDevice: View['inDevice'];
  readonly routedTo: End;
  readonly isFromSocket?: boolean;
  /** The packet already went through destination NAT when it left its socket. */
  readonly isPastDnat?: boolean;
}

function viewOf(
  family: Family,
  hook: Hook,
  isReply: boolean,
  translator: Translator,
  age: Age,
  input: ViewInput,
): View {
  const { client, server, original } = input;
  const isTracked =
    hook.name !== 'ingress' && (!['prerouting', 'output'].includes(hook.name) || hook.priority > CONNTRACK);
  const isOpen = isReply || (age === 'any' ? undefined : age === 'open');
  // Under kube-proxy, an entry has no NAT until its first packet has passed destination NAT.
  const hasNat =
    isOpen ||
    input.isPastDnat ||
    !isBeforeDnat(hook) ||
    translator !== 'kubeProxy' ||
    (isOpen === undefined && undefined);
  const reply = hasNat ? input.reply : hasNat === false ? original : undefined;
  // An ingress chain may see a bridge's port, or the device below a VLAN.
  const showsRoutedDevice = hook.name !== 'ingress' && !isAfterRouting(hook);
  const states = {
    ...{ related: false, invalid: false, untracked: false, reply: isReply },
    ...(isOpen !== undefined && { new: !isOpen, established: isOpen }),
    ...(reply && { dnat: original[1] !== reply[1] }),
    ...(original[0] === (reply ?? input.reply)[0] && { snat: false }),
  };
  return {
    family,
    ...(isReply ? { source: server, destination: client } : { source: client, destination: server }),
    ...(isTracked && {
      original: { source: original[0], destination: original[1] },
      reply: reply && { source: reply[1], destination: reply[0] },
    }),
    isFromSocket: input.isFromSocket,
    states: isTracked ? states : {},
    inDevice: hook.name === 'output' ? 'none' : showsRoutedDevice ? input.inDevice : 'unknown',
    routedTo: isBeforeRouting(hook) || hook.name === 'input' ? undefined : input.routedTo,
  };
}

/** The input from which hook points are listed: one IP family, the base chains and the node. */
export interface Topology {
  readonly family: Family;
  readonly chains: readonly Chain[];
  readonly nodeContext: NodeContext;
}

function hookPointsOf(
  { family, chains }: Topology,
  flowsAt: (hook: Hook, isReply: boolean) => Box[],
  inputOf: (hook: Hook, isReply: boolean, flows: Box, translator: Translator) => ViewInput,
): HookPoint[] {
  return chains.flatMap((chain) => {
    const { hook } = chain;
    if (!hook || !isIn(family, chain)) return [];
    // A NAT chain sees only a flow's first packet.
    return (hook.isNat ? [false] : [false, true]).flatMap((isReply) =>
      flowsAt(hook, isReply).map((flows) => ({
        ...{ chain, hook, flows, isReply, isBeforeDnat: isBeforeDnat(hook) },
        view: (translator: Translator, age: Age) =>
          viewOf(
            family,
            hook,
            isReply,
            translator,
            hook.isNat ? 'new' : age,
            inputOf(hook, isReply, flows, translator),
          ),
      })),
    );
  });
}

function nodeEnd(family: Family, addresses: Ranges): End {
  const own = intersect(addresses, ADDRESSES[family]);
  return { address: own.length > 0 ? own : subtract(ADDRESSES[family], LOOPBACK), isLocal: true };
}

/**
 * The hook points of flows from pods and outside clients. With `masqueradedByCni`, only those of the flows in
 * that box, as the chains see them when the CNI masquerades them.
 */
export function forwardedHookPoints(topology: Topology, masqueradedByCni?: Box): HookPoint[] {
  const node = nodeEnd(topology.family, topology.nodeContext.sources);
  const all: Box = { ...allFlows(topology.family), device: [[BigInt(RegionDevice.POD), 0xffff_ffffn]] };
  const toNode: Box[] = masqueradedByCni ? [] : [{ ...all, backendIsLocal: YES }];
  const onward = masqueradedByCni
    ? [masqueradedByCni]
    : [NO, YES].map((masquerades): Box => ({ ...all, backendIsLocal: NO, masquerades }));
  return hookPointsOf(
    topology,
    (hook, isReply) => {
      if (hook.name === 'forward') return onward;
      if (hook.name === (isReply ? 'output' : 'input')) return toNode;
      if (hook.name === 'input' || hook.name === 'output') return [];
      return isBeforeRouting(hook) !== isReply ? [...toNode, ...onward] : onward;
    },
    (hook, isReply, flows, translator) => {
      const netfilterTranslates = translator === 'kubeProxy' || translator === 'conntrack';
      const source = masqueradedByCni || (netfilterTranslates && flows.masquerades === YES) ? node : CLIENT;
      const [isClientSide, isBackendSide] = isReply
        ? [isAfterSnat(hook), isBeforeRouting(hook) && isBeforeDnat(hook)]
        : [isBeforeDnat(hook), isAfterSnat(hook)];
      return {
        client: isBackendSide ? source : CLIENT,
        server: netfilterTranslates && isClientSide ? FRONTEND : BACKEND,
        original: [CLIENT, netfilterTranslates ? FRONTEND : BACKEND],
        reply: [source, BACKEND],
        inDevice: isReply ? 'unknown' : 'client',
        routedTo: isReply ? CLIENT : BACKEND,
      };
    },
  );
}

/**
 * The hook points of the node's own flows. If the backend is on the node, each packet is both sent and
 * received here, and so meets the outbound and the inbound chains.
 */
export function nodeHookPoints(topology: Topology): HookPoint[] {
  const all: Box = { ...allFlows(topology.family), device: only(RegionDevice.NODE), client: ANY_ADDRESS };
  const ends = new Map<Ranges, End>([
    [subtract(all.frontend, LOOPBACK), nodeEnd(topology.family, topology.nodeContext.addresses)],
  ]);
  if (topology.family === 'IPv4') ends.set(LOOPBACK, { address: LOOPBACK, isLocal: true });
  // The route to the backend may give another source address than the socket chose for the frontend.
  const routed = nodeEnd(topology.family, topology.nodeContext.addresses);
  const isOutbound = (hook: Hook): boolean => hook.name === 'output' || isAfterRouting(hook);
  return hookPointsOf(
    topology,
    (hook, isReply) => {
      const isAtClient = isOutbound(hook) !== isReply;
      if (hook.name === 'forward') return [];
      const localities = !isAtClient ? [YES] : isReply ? [NO, YES] : [EITHER];
      return [...ends.keys()].flatMap((frontend) =>
        localities.map((backendIsLocal) => ({ ...all, frontend, backendIsLocal })),
      );
    },
    (hook, isReply, flows, translator) => {
      const node = ends.get(flows.frontend)!;
      const isAtClient = isOutbound(hook) !== isReply;
      // The original destination as conntrack records it.
      // Under tc, a flow to a backend on the node has a second entry.
      const called = translator === 'socket' || (translator === 'tc' && !isAtClient) ? BACKEND : FRONTEND;
      const answering = translator === 'kubeProxy' ? BACKEND : called;
      const isUntranslated = isAtClient && (isReply ? isAfterSnat(hook) : isBeforeDnat(hook));
      const leaving = translator === 'tc' || flows.backendIsLocal === YES ? node : routed;
      const calling = translator === 'socket' ? leaving : node;
      return {
        client: (isReply ? isBeforeDnat(hook) : isAfterSnat(hook)) ? leaving : calling,
        server: isUntranslated ? called : answering,
        original: [calling, called],
        reply: [leaving, answering],
        // Under tc, a reply arrives by the device that leads to the frontend.
        inDevice: flows.backendIsLocal === YES ? 'client' : translator === 'tc' ? FRONTEND : BACKEND,
        isPastDnat: !isAtClient,
        isFromSocket: isAtClient && !isReply,
        // The output hook keeps the device of the first route, also after NAT.
        routedTo: isReply ? node : hook.name === 'output' ? called : answering,
      };
    },
  );
}
