// Renders an explanation as text. TOPICS lists its sections, and COLUMNS the columns of its table of
// backends.
import type { Outcome } from '../../model/decision.js';
import type { FrontendKind } from '../../model/plan.js';
import { formatPorts } from '../../model/port-ranges.js';
import { formatHostPort } from '../../support/address.js';
import type { FlowWay } from '../state/firewall-ways.js';
import { paint, table, type Style } from '../output/output.js';
import { groupBy } from '../../support/group.js';
import { counted, listOf } from '../../support/words.js';
import { BALANCE_COLUMNS, choice } from './balance.js';
import type { EligibleBackend, Explanation } from './explain.js';
import { forwarding, FORWARDING_COLUMNS } from './forwarding.js';
import { HANDSHAKE_COLUMNS, handshakes } from './handshakes.js';
import { describePing } from './ping.js';
import type { SourceRule } from './seen-source.js';
import { HEADINGS, policyField, thisNode, verdictOf } from './verdict.js';

const MAX_ROWS = 20;
const LABEL_WIDTH = 11;

const STYLES: Readonly<Record<Outcome, Style>> = {
  translate: 'green',
  refuse: 'red',
  drop: 'red',
  pass: 'yellow',
};

const KINDS: Readonly<Record<FrontendKind, string>> = {
  clusterIP: 'the cluster IP',
  nodePort: 'a node port',
  externalIP: 'an external IP',
  loadBalancer: 'a load-balancer IP',
};

const SOURCE_RULES: Readonly<Record<SourceRule, string>> = {
  kept: "The client's address is kept.",
  'host-backend': "A backend at one of this node's addresses sees the client's address.",
  hairpin:
    "A client that is its own backend would discard its own address, so it sees the frontend's, or the node's where the firewall may look at it.",
  'node-client': "The node's own flows take its address on the way to the backend.",
  'masquerade-all': 'The source is masqueraded, because of --masquerade-all.',
  'not-a-pod': 'The source is masqueraded, because the client of a cluster IP is not a pod.',
  'cluster-policy': 'The source is masqueraded, because externalTrafficPolicy is Cluster.',
  transit: 'The source is masqueraded where the reply would otherwise miss this node.',
  tunnel: "The tunnel keeps the client's address.",
};

function describeExit({ exit, sees, tunnel }: EligibleBackend): string {
  if (sees.rule === 'hairpin') return 'back into the same pod';
  if (exit.to === 'nowhere') return 'no route';
  if (exit.to === 'host') return 'stays on this node';
  if (tunnel?.peer) return `${exit.device ?? 'in UDP'} to ${tunnel.peer}`;
  if (exit.device) return exit.gateway ? `${exit.device} via ${exit.gateway}` : exit.device;
  return exit.to === 'pod' ? 'to a pod on this node' : "by this node's routes";
}

/** A column that is empty for every backend is left out. */
const COLUMNS: typeof BALANCE_COLUMNS = {
  BACKEND: ({ address, port }) => formatHostPort(address, port),
  NODE: ({ node, local }) => node ?? (local ? 'this node' : undefined),
  STATE: ({ state }) => state,
  'SEES SOURCE': ({ sees, exit }) => (exit.to === 'nowhere' ? undefined : (sees.address ?? "this node's")),
  ...FORWARDING_COLUMNS,
  'WAY OUT': describeExit,
  ...HANDSHAKE_COLUMNS,
  ...BALANCE_COLUMNS,
};

function shortTable(heading: readonly string[], rows: readonly string[][], total: number): string[] {
  const more = total > MAX_ROWS ? [`... and ${total - MAX_ROWS} more; -o json lists up to 1000`] : [];
  return [...table([heading, ...rows.slice(0, MAX_ROWS)]), ...more];
}

function service({ frontend, destination: { address, port, protocol } }: Explanation): string[] {
  if (!frontend) return [];
  const range = frontend.lastPort === undefined ? '' : `, in its port range ${formatPorts(frontend)}`;
  return [
    `${formatHostPort(address, port)} (${protocol}) is ${KINDS[frontend.kind]} of ${frontend.service}${range}.`,
  ];
}

function source(it: Explanation): string[] {
  const { address, device, pods } = it.source;
  if (!it.source.class) return [];
  if (it.source.class === 'node') {
    const how = it.atConnect ? ' A socket hook translates its TCP at connect.' : '';
    return [`The client is ${thisNode(it)} itself.${how}`];
  }
  const isPod = it.source.class === 'pod';
  let why = 'no --cluster-cidr of this family tells pods apart';
  if (pods.by === 'cidr')
    why = `it is ${isPod ? 'in' : 'not in'} ${pods.cidrs.length > 1 ? "the Nodes' podCIDRs" : listOf(pods.cidrs)}`;
  if (pods.by === 'device') why = `it ${isPod ? 'comes' : 'does not come'} from a device of this node's pods`;
  return [
    `${address} counts as ${isPod ? 'a pod' : 'outside'}: ${why}.${device ? ` It arrives on ${device}.` : ''}`,
  ];
}

function ranges({ frontend, source, barredBy }: Explanation): string[] {
  if (!frontend || frontend.outside === 'open' || barredBy === 'loadBalancerSourceRanges') return [];
  if (source.arrival !== 'uplink') return ['veer.io/source-ranges does not bind this node or its pods.'];
  return [
    barredBy
      ? 'veer.io/source-ranges binds every client that arrives by an uplink, other nodes and their pods too.'
      : 'veer.io/source-ranges admits this client.',
  ];
}

function policy(it: Explanation): string[] {
  if (!it.frontend) return [];
  const start = `${policyField(it)} is ${it.frontend.policy}`;
  if (it.backendSet === 'local') return [`${start}, so only endpoints on this node count.`];
  return it.frontend.policy === 'Local'
    ? [`${start}, which binds only outside clients, so endpoints on any node count.`]
    : [`${start}, so endpoints on any node count.`];
}

function eligible(it: Explanation): string[] {
  const { backends, backendCount } = it;
  if (backendCount === 0) return [];
  const columns = Object.entries(COLUMNS).filter(([, cell]) => backends.some((each) => cell(each, it)));
  const rows = backends.map((backend) => columns.map(([, cell]) => cell(backend, it) ?? '-'));
  const headings = columns.map(([heading]) => heading);
  return shortTable(headings, rows, backendCount);
}

function masquerading({ backends }: Explanation): string[] {
  const reachable = backends.filter(({ exit }) => exit.to !== 'nowhere');
  const exposed = reachable.flatMap(({ address, sees }) => (sees.cniMayMasquerade ? address : []));
  // With a tunnel, backends differ in what they see, and the lines about it give each one's reason.
  const rules = groupBy(reachable, ({ sees }) => sees.rule);
  const namesBackends = rules.length > 1 && reachable.some(({ tunnel, fallback }) => tunnel ?? fallback);
  return [
    ...rules.map((same) => {
      const sentence = SOURCE_RULES[same[0].sees.rule];
      return namesBackends ? `To ${listOf(same.map(({ address }) => address))}: ${sentence}` : sentence;
    }),
    ...(exposed.length > 0
      ? [
          `The CNI may still masquerade flows to ${listOf(exposed)}, which veer cannot place in the pod network.`,
        ]
      : []),
  ];
}

const WAYS: Readonly<Record<FlowWay['by'], string>> = {
  tc: 'tc translates it',
  socket: 'a socket hook translates it',
  conntrack: 'conntrack translates it',
  netfilter: 'veer leaves it to netfilter',
  closed: 'veer drops it',
};

function way({ backends, way: first, outcome }: Explanation): string[] {
  const addressesByText = new Map<string, string[]>();
  const ways =
    backends.length > 0 ? backends : [{ way: outcome === 'pass' ? first : undefined, address: '' }];
  for (const { way: each, address } of ways) {
    const loss = each?.firstDroppedFor
      ? ` veer drops its first packet, and ${each.firstDroppedFor} judges the rest.`
      : '';
    const text = each && `${WAYS[each.by]}${each.reason ? `, because of ${each.reason}` : ''}.${loss}`;
    if (text) addressesByText.set(text, [...(addressesByText.get(text) ?? []), address]);
  }
  return [...addressesByText].map(([text, addresses]) =>
    addressesByText.size > 1
      ? `To ${listOf(addresses)}, ${text}`
      : text.replace(/^[ac]/, (letter) => letter.toUpperCase()),
  );
}

function excluded({ endpoints }: Explanation): string[] {
  if (!endpoints?.otherCount) return [];
  const rows = endpoints.others.map(({ address, port, node, reason }) => [
    port === undefined ? address : formatHostPort(address, port),
    node ?? '-',
    reason,
  ]);
  return shortTable(['ENDPOINT', 'NODE', 'WHY NOT'], rows, endpoints.otherCount);
}

function notes({ notes, backends, outcome }: Explanation): string[] {
  const lost = backends.filter(({ exit }) => exit.to === 'nowhere').length;
  const partly = `Flows to ${counted(lost, 'backend')} will fail for want of a route.`;
  return lost > 0 && outcome === 'translate' ? [partly, ...notes] : [...notes];
}

/** The topics are in the order in which they apply to a packet. A topic without lines is left out. */
const TOPICS: Readonly<Record<string, (explanation: Explanation) => string[]>> = {
  Service: service,
  Source: source,
  Ranges: ranges,
  Policy: policy,
  Choice: choice,
  Eligible: eligible,
  Failures: handshakes,
  Excluded: excluded,
  Firewall: way,
  Tunnel: forwarding,
  SNAT: masquerading,
  Ping: ({ destination, ping }) => (ping ? [describePing(destination.address, ping)] : []),
  Note: notes,
};

export function describe(explanation: Explanation): string[] {
  const { outcome } = explanation;
  const details = Object.entries(TOPICS).flatMap(([label, linesOf]) =>
    linesOf(explanation).map(
      (line, index) => paint((index === 0 ? label : '').padEnd(LABEL_WIDTH), 'bold') + paint(line),
    ),
  );
  const verdict = `${paint(`${HEADINGS[outcome]}:`, STYLES[outcome])} ${paint(verdictOf(explanation))}`;
  return details.length > 0 ? [verdict, '', ...details] : [verdict];
}
