// Turns a seed into rounds of changes and probes. They name hosts and frontends, so any lab can play them.
import { seededRandom } from '../../support/seeded.js';
import { range } from '../../support/concurrency.js';
import { FRAGMENT_BYTES } from '../../support/parity/fragments.js';
import { HALVES } from '../../support/parity/ports.js';
import { ORDERS } from '../../support/parity/renumbering.js';
import { addPortRules, generateRules } from './generate-rules.js';

const SERVICES = 12;
const MOST_ENDPOINTS = 4;
const CONVERSATIONS_PER_ROUND = 32;
/** In a run with rules, every sixth round has conversations instead. */
const ROUNDS_PER_CYCLE = 6;
const MOST_FRAGMENTS = 24;
const BACKENDS = ['a1', 'a2', 'b1', 'b2', 'n1', 'n2'];
const CLIENTS = ['c1', 'a1', 'c2', 'b1', 'n1', 'n2', 'n3', 'ext', 'ext'];
const NODES = ['n1', 'n2', 'n3'];
const POLICIES = ['Cluster', 'Local'];
/** The lab's ranges: ext's first address, n1's pods, and all pods. */
const RANGES = [
  ...['203.0.113.2/32', '10.244.1.0/24', '10.244.0.0/16', '192.168.50.0/24'],
  ...['2001:db8:e::2/128', 'fd00:244:0:1::/64', 'fd00:244::/56', 'fd00:50::/64'],
];

const NODE_OF = { c1: 'n1', a1: 'n1', a2: 'n1', c2: 'n2', b1: 'n2', b2: 'n2' };

/** A pod's node. Any other host stands for itself. */
export const nodeOf = (host) => NODE_OF[host] ?? host;

const sometimes = (random, oneIn) => random.int(oneIn) === 0;

function endpoints(random) {
  const hosts = new Set(random.list(MOST_ENDPOINTS, () => random.pick(BACKENDS)));
  const hints = random.pick(['none', 'none', 'zones', 'nodes']);
  return [...hosts].map((host) => ({
    host,
    slice: random.int(2),
    ready: !sometimes(random, 3),
    serving: !sometimes(random, 4),
    terminating: sometimes(random, 3),
    forZones: hints === 'none' || sometimes(random, 8) ? undefined : [`zone-${1 + random.int(3)}`],
    forNodes: hints !== 'nodes' || sometimes(random, 8) ? undefined : [random.pick(NODES)],
  }));
}

/** The parts of a Service that change in place. */
const PARTS = {
  endpoints,
  internal: (random) => random.pick(POLICIES),
  external: (random) => random.pick(POLICIES),
  ranges: (random) => (sometimes(random, 2) ? [] : random.list(4, () => random.pick(RANGES))),
  ipMode: (random) => (sometimes(random, 6) ? 'Proxy' : 'VIP'),
  skipped: (random) => sometimes(random, 12),
};

function newService(random, name) {
  return {
    name,
    type: random.pick(['ClusterIP', 'NodePort', 'LoadBalancer', 'LoadBalancer']),
    protocols: random.pick([['TCP'], ['UDP'], ['TCP', 'UDP'], ['TCP', 'UDP'], ['TCP', 'UDP']]),
    port: random.pick([53, 80, 8080]),
    ...Object.fromEntries(Object.entries(PARTS).map(([part, make]) => [part, make(random)])),
  };
}

function changed(random, service, newName) {
  const part = random.pick(['nothing', 'everything', 'endpoints', 'endpoints', ...Object.keys(PARTS)]);
  if (part === 'nothing') return service;
  return part === 'everything' ? newService(random, newName) : { ...service, [part]: PARTS[part](random) };
}

export const isUsable = ({ ready, serving, terminating }) => ready || (serving && terminating);

function probe(random, services, service = random.int(services.length)) {
  const { type } = services[service];
  const frontends = [
    ...['clusterIP', 'clusterIP', 'externalIP'],
    ...(type === 'ClusterIP' ? [] : ['nodePort', 'nodePort']),
    ...(type === 'LoadBalancer' ? ['loadBalancerIP', 'loadBalancerIP'] : []),
  ];
  return {
    service,
    client: random.pick(CLIENTS),
    frontend: random.pick(frontends),
    node: random.pick(NODES),
    family: random.pick([4, 6]),
    protocol: random.pick(['tcp', 'udp']),
  };
}

/** Rules have most to change where there are backends, so most of these probes go there. */
function probeForRules(random, services) {
  const served = range(services.length).filter((place) => services[place].endpoints.some(isUsable));
  return probe(random, services, sometimes(random, 4) ? undefined : random.pick(served));
}

function shuffled(random, items) {
  const left = [...items];
  return items.map(() => left.splice(random.int(left.length), 1)[0]);
}

const PODS = ['pod1', 'pod2'];

/** What each kind of conversation adds to its path, or replaces in it. */
const CONVERSATIONS = {
  exchange: (random) => ({
    backend: random.pick([...PODS, 'outside', 'outside', 'outside']),
    protocol: random.pick(['tcp', 'udp', 'udp']),
    loss: sometimes(random, 2),
  }),
  halfClose: (random) => ({ protocol: 'tcp', loss: !sometimes(random, 4) }),
  portReuse: (random, { client }) => ({
    protocol: 'tcp',
    fromOtherAddress: client === 'ext' && !sometimes(random, 4),
  }),
  fragments(random) {
    const count = 2 + random.int(MOST_FRAGMENTS - 1);
    const size = (count - 1) * FRAGMENT_BYTES + random.int(FRAGMENT_BYTES - 8);
    return { protocol: 'udp', size, order: shuffled(random, range(count)) };
  },
};

function conversation(random) {
  const kind = random.pick(Object.keys(CONVERSATIONS));
  const client = random.pick(['c1', 'c2', 'n1', 'n3', 'ext', 'ext', 'ext']);
  const path = {
    client,
    frontend: random.pick(['nodePort', client === 'ext' ? 'loadBalancerIP' : 'clusterIP']),
    node: random.pick(NODES),
    family: random.pick([4, 6]),
    backend: random.pick(PODS),
  };
  return { kind, ...path, ...CONVERSATIONS[kind](random, path) };
}

const renumberings = (random) =>
  NODES.filter(() => !sometimes(random, 3)).map((node) => ({ node, order: random.pick(ORDERS) }));

/**
 * Rounds as `{ services, probes, conversations, renumberings }`. A Service with a new name replaces the one that was
 * in its place. With `rules`, most rounds have `rules` in place of conversations and renumberings.
 */
export function generate({ seed, probes, probesPerRound, rules = false }) {
  const random = seededRandom(seed);
  // A separate random stream, so that a seed's conversations do not depend on the number of probes.
  const second = seededRandom(~seed - 1);
  // A third stream, so that a seed's other rules do not depend on those about source ports.
  const third = seededRandom(seed + 2 ** 30);
  const withHalf = (made) => ({ ...made, half: third.pick(HALVES) });
  let services = range(SERVICES).map((place) => newService(random, `s${place}`));
  return range(Math.ceil(probes / probesPerRound)).map((round) => {
    if (round > 0) services = services.map((old, place) => changed(random, old, `s${place}-${round}`));
    const count = Math.min(probesPerRound, probes - round * probesPerRound);
    if (rules && (round + 1) % ROUNDS_PER_CYCLE !== 0) {
      const made = { services, probes: range(count).map(() => withHalf(probeForRules(random, services))) };
      return {
        ...made,
        rules: addPortRules(third, generateRules(random, made), made),
        conversations: [],
        renumberings: [],
      };
    }
    return {
      services,
      probes: range(count).map(() => withHalf(probe(random, services))),
      conversations: range(CONVERSATIONS_PER_ROUND).map(() => conversation(second)),
      renumberings: renumberings(second),
    };
  });
}
