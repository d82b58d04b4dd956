// The first line of `veer explain`: what becomes of the flow, in one sentence.
import type { Outcome } from '../../model/decision.js';
import { hasPort } from '../../model/port-ranges.js';
import { familyOf, formatHostPort } from '../../support/address.js';
import { listOf } from '../../support/words.js';
import type { Explanation } from './explain.js';
import { failingCaveat } from './handshakes.js';
import { portText } from './target.js';
import type { Reason } from './data-source.js';

type Sentence = (explanation: Explanation) => string;

export const HEADINGS: Readonly<Record<Outcome, string>> = {
  translate: 'Forwarded',
  refuse: 'Refused',
  drop: 'Dropped',
  pass: 'Passed on',
};

export const thisNode: Sentence = ({ node }) => (node ? `this node (${node})` : 'this node');

export const policyField: Sentence = ({ frontend }) =>
  frontend?.kind === 'clusterIP' ? 'internalTrafficPolicy' : 'externalTrafficPolicy';

const serviceOf: Sentence = ({ frontend }) => frontend?.service ?? 'the Service';

const barred: Sentence = (it) => {
  const { source, barredBy, frontend, endpoints } = it;
  const isAnnotation = barredBy === 'veer.io/source-ranges';
  if (isAnnotation && frontend?.outside === 'closed') {
    const family = familyOf(source.address);
    return (
      `the veer.io/source-ranges of ${serviceOf(it)} admits no outside client over ${family}:` +
      ` it has no ${family} range, or is invalid, or could not be applied.`
    );
  }
  const ranges = isAnnotation ? endpoints?.outsideRanges : endpoints?.sourceRanges;
  return `${source.address} is outside the ${barredBy} of ${serviceOf(it)}${ranges ? ` (${listOf(ranges)})` : ''}.`;
};

const REJECTIONS: Partial<Record<Reason, Sentence>> = {
  no_backend: (it) =>
    it.endpoints?.otherCount === 0
      ? `${serviceOf(it)} has no endpoint. Check that its selector matches running pods.`
      : `${serviceOf(it)} has no ready endpoint.`,
  no_local_backend: (it) => {
    const { readyOn = [], others = [] } = it.endpoints ?? {};
    const lack = others.some(({ node }) => node === it.node) ? 'no ready endpoint' : 'no endpoint';
    const where = readyOn.length > 0 ? `are on ${listOf(readyOn)}` : 'elsewhere do not count';
    return (
      `${serviceOf(it)} has ${policyField(it)} Local and ${thisNode(it)} has ${it.endpoints ? lack : 'no ready endpoint'}.` +
      ` ${readyOn.length > 0 ? 'Ready endpoints' : 'Endpoints'} ${where}.`
    );
  },
  source_range: barred,
  undefined_port: ({ destination, nearby }) =>
    nearby[0]
      ? `${destination.address} is the cluster IP of ${nearby[0].service}, which has no port` +
        ` ${portText(destination)}. It has ${listOf(nearby.map(portText).sort())}.`
      : `${destination.address} is a cluster IP without the port ${portText(destination)}.`,
  unallocated_address: ({ destination }) =>
    `${destination.address} lies in the range of cluster IPs, and no Service has it.`,
  no_route: (it) =>
    it.backends.length > 0
      ? `${thisNode(it)} has no route to ${listOf(it.backends.flatMap(({ address, exit }) => (exit.to === 'nowhere' ? address : [])))}.`
      : `${thisNode(it)} has no route to ${it.destination.address}, so its own packets never reach a hook.` +
        ' Add a default route, or one for the cluster IPs.',
  table_full: (it) => `the flow table of ${thisNode(it)} is full. Raise --max-flows.`,
  source_limit: (it) =>
    `this client has used up its share of the flow table of ${thisNode(it)}. See "veer top", or raise --max-flows.`,
  firewall: (it) =>
    `veer cannot show this flow to ${it.way?.reason ?? 'the firewall'} as kube-proxy would. Run "veer doctor".`,
  no_listener: () => 'the backend is on this node and nothing listens on its port.',
  update_race: () => 'the maps changed under every attempt to read them. Ask again.',
};

const passed: Sentence = (it) => {
  const { address, port } = it.destination;
  if (it.draining) return `${thisNode(it)} is draining, and leaves new flows to the other proxy.`;
  if (it.way)
    return `${it.way.reason ?? 'a netfilter rule'} drops, redirects or untracks this flow before it is translated, so veer leaves it alone.`;
  const range = it.nearby.find(
    (each) => each.lastPort !== undefined && each.protocol === it.destination.protocol && hasPort(each, port),
  );
  if (range) {
    return (
      `${formatHostPort(address, port)} is in the port range ${portText(range)} of ${range.service}, but a range` +
      ` never takes what may be a node's own port. It goes to the node that has ${address}, which decides.`
    );
  }
  const [near] = it.nearby;
  const start = `${formatHostPort(address, port)} is no frontend on ${thisNode(it)}, so veer leaves the packet alone.`;
  if (!near) return start;
  return near.kind === 'nodePort'
    ? `${start} ${port} is a node port of ${near.service}, but this node does not serve it at ${address}:` +
        ' ask on the node that has that address, or see --nodeport-addresses and --proxy-mode.'
    : `${start} ${near.service} has that address with ${listOf(
        it.nearby
          .filter(({ service }) => service === near.service)
          .map(portText)
          .sort(),
      )}.`;
};

const forwarded: Sentence = (it) => {
  const first = it.backends[0]!;
  const backend = `${formatHostPort(first.address, first.port)}${first.node ? ` on ${first.node}` : ''}`;
  const by = it.chosenBy === 'maglev' ? 'Maglev' : 'session affinity';
  if (it.chosenBy) return `${serviceOf(it)} sends this client to ${backend}, by ${by}.`;
  if (it.backendCount === 1) return `${serviceOf(it)} sends it to ${backend}.`;
  const sidelined = it.sidelinedCount > 0 ? `, less ${it.sidelinedCount} sidelined` : '';
  return `${serviceOf(it)} sends it to one of ${it.backendCount} backends${sidelined}.`;
};

/** The sentence that follows the outcome's heading. */
export const verdictOf: Sentence = (it) => {
  if (it.outcome === 'translate') return forwarded(it) + failingCaveat(it);
  if (it.outcome === 'pass') return passed(it);
  return REJECTIONS[it.reason]?.(it) ?? `the reason is ${it.reason}.`;
};
