// Turns a seed into the netfilter rules of a round. They name hosts and frontends, so any lab can load them.
//
// A node's ruleset is a list of base chains, each `{ backend, hook, priority, policy, rules }`. A rule is
// `{ matches, action }` and a match `{ field, values, negated }`. A jump or goto holds the rules of its chain.
// render-rules.js says what each field and value becomes.
import { range } from '../../support/concurrency.js';
import { HALVES, SOURCE_PORTS } from '../../support/parity/ports.js';

const sometimes = (random, oneIn) => random.int(oneIn) === 0;
const times = (count, choice) => range(count).map(() => choice);
const oneToThree = (random, make) => [make(), ...random.list(2, make)];

/** Where a base chain can be, in the order that a forwarded packet meets them, with a weight. */
const PLACES = [
  ['ingress', 'filter', 2],
  ['prerouting', 'raw', 4],
  ['prerouting', 'mangle', 4],
  ['prerouting', 'early-nat', 2],
  ['prerouting', 'before-dnat', 4],
  ['prerouting', 'filter', 2],
  ['output', 'raw', 1],
  ['output', 'mangle', 1],
  ['output', 'early-nat', 1],
  ['output', 'before-dnat', 1],
  ['output', 'filter', 2],
  ['forward', 'mangle', 2],
  ['forward', 'filter', 8],
  ['input', 'mangle', 1],
  ['input', 'filter', 3],
  ['postrouting', 'mangle', 2],
  ['postrouting', 'filter', 1],
  ['postrouting', 'source-nat', 2],
].map(([hook, priority, weight]) => ({ hook, priority, weight }));
const WEIGHTED_PLACES = PLACES.flatMap((place) => times(place.weight, place));

const MARKS = [0x1, 0x20];
const PODS = ['c1', 'a1', 'a2', 'c2', 'b1', 'b2'];
const SUBNETS = ['pods', 'pods of n1', 'pods of n2', 'nodes', 'outside'];
const FRONTEND_SUBNETS = { clusterIP: 'services', loadBalancerIP: 'balancers', externalIP: 'external IPs' };
const STATES = [
  ['new'],
  ['new'],
  ['established', 'related'],
  ['new', 'untracked'],
  ['invalid'],
  ['untracked'],
];

const isNat = ({ priority }) => priority.endsWith('-nat');
const hasConntrack = ({ hook, priority }) => hook !== 'ingress' && priority !== 'raw';
const mayReject = ({ backend, hook, priority }) =>
  backend === 'nftables' ? !['ingress', 'postrouting'].includes(hook) : priority === 'filter';

function backendsFor({ hook, priority }) {
  const inIptables =
    ['raw', 'mangle', 'source-nat'].includes(priority) ||
    (priority === 'filter' && ['input', 'forward', 'output'].includes(hook));
  return inIptables ? ['nftables', 'nftables', 'nft', 'nft', 'legacy'] : ['nftables'];
}

/** Makes one base chain. Its rules are about the round's own probes, or most of them would never match. */
class ChainMaker {
  constructor(random, place, { services, probes, marks }) {
    Object.assign(this, { random, place, services, probes, marks });
  }

  sometimes(oneIn) {
    return sometimes(this.random, oneIn);
  }

  /** For each field, the ways to take a value from a probe. */
  #values(field) {
    const { random, services } = this;
    const client = ({ client }) => ({ host: client });
    const subnet = () => ({ subnet: random.pick(SUBNETS) });
    const frontend = ({ service, frontend, node }) =>
      frontend === 'nodePort' ? { host: node } : { service, frontend };
    const frontends = ({ frontend }) => ({ subnet: FRONTEND_SUBNETS[frontend] ?? 'nodes' });
    const backend = ({ service }) => ({ host: random.pick(services[service].endpoints)?.host ?? 'b1' });
    const frontendPort = ({ service, frontend }) =>
      frontend === 'nodePort' ? { nodePortOf: service } : { port: services[service].port };
    const backendPort = () => ({ port: 8080 });
    const device = () => random.pick(['uplink', 'uplink', 'pods', 'lo', random.pick(PODS)]);
    return {
      source: [client, client, subnet, subnet, backend, frontend],
      destination: [frontend, frontend, frontends, backend, backend, subnet],
      port: [frontendPort, frontendPort, backendPort],
      originalSource: [client, subnet],
      originalDestination: [frontend, frontends],
      originalPort: [frontendPort],
      replySource: [backend, subnet],
      protocol: [({ protocol }) => protocol],
      in: [device],
      out: [device],
      state: [() => random.pick(STATES)],
      mark: [() => random.pick(this.marks)],
      dnat: [() => true],
      local: [() => true],
    }[field];
  }

  #fields() {
    const { hook } = this.place;
    const tracked = [
      'originalDestination',
      'originalPort',
      'dnat',
      'dnat',
      'state',
      'originalSource',
      'replySource',
    ];
    return [
      ...times(3, 'source'),
      ...times(5, 'destination'),
      ...times(3, 'port'),
      'protocol',
      ...(hook === 'ingress' ? [] : ['local']),
      ...(['prerouting', 'forward', 'input'].includes(hook) ? ['in', 'in'] : []),
      ...(['forward', 'output', 'postrouting'].includes(hook) ? ['out', 'out'] : []),
      ...(hasConntrack(this.place) ? tracked : []),
      ...(this.marks.length > 0 ? times(5, 'mark') : []),
    ];
  }

  match(field, probe = this.random.pick(this.probes)) {
    const { random } = this;
    const take = random.pick(this.#values(field));
    const first = take(probe);
    const fitsSet = ['source', 'destination', 'port'].includes(field) && !first.subnet;
    const others = fitsSet && this.sometimes(2) ? random.list(4, () => take(random.pick(this.probes))) : [];
    return { field, values: [first, ...others], negated: this.sometimes(6) };
  }

  /**
   * A reply goes to a port that kube-proxy chose at random, so the range of node ports comes with a match that no reply
   * meets.
   */
  #nodePorts() {
    return [
      { field: 'port', values: [{ port: '30000-32767' }] },
      hasConntrack(this.place)
        ? { field: 'state', values: [['new']] }
        : { field: 'source', values: [{ subnet: 'outside' }] },
    ];
  }

  /** Matches on different fields of one probe. */
  matches(most = 3) {
    const { random } = this;
    if (this.sometimes(10)) return this.#nodePorts();
    const probe = random.pick(this.probes);
    const field = () => random.pick(this.#fields());
    return [...new Set([field(), ...random.list(most - 1, field)])].map((each) => this.match(each, probe));
  }

  #stop() {
    return {
      kind: mayReject(this.place) && this.sometimes(3) ? this.random.pick(['reject', 'reset']) : 'drop',
    };
  }

  /** Lets a few kinds of flow pass, and stops the others that come here. */
  #allowList(depth) {
    const pass = () => ({
      matches: this.matches(1),
      action: { kind: this.random.pick(['accept', 'return']) },
    });
    const nested = depth < 2 && this.sometimes(4) ? [this.#rule(depth)] : [];
    return [...nested, ...oneToThree(this.random, pass), { matches: [], action: this.#stop() }];
  }

  #verdictMap() {
    const field = this.random.pick(['source', 'destination', 'destination', 'port']);
    const values = range(3).flatMap(() => this.match(field).values.filter(({ subnet }) => !subnet));
    const entries = values.map((value) => ({
      value,
      kind: this.random.pick(['drop', 'drop', 'accept', 'return']),
    }));
    return entries.length > 0 ? { matches: [], action: { kind: 'map', field, entries } } : this.#rule(2);
  }

  #rule(depth) {
    const { random, place } = this;
    const kind = random.pick([
      ...times(4, 'stop'),
      ...['accept', 'mark', 'mark', 'map'],
      ...(depth < 2 ? ['jump', 'jump', 'goto'] : []),
      ...(place.priority === 'raw' ? times(3, 'notrack') : []),
    ]);
    if (kind === 'map') return this.#verdictMap();
    const matches = this.matches(kind === 'stop' ? 3 : 2);
    if (kind === 'stop') return { matches, action: this.#stop() };
    if (kind === 'mark') {
      const bit = random.pick(MARKS);
      this.marks.push(bit);
      return { matches, action: { kind, bit } };
    }
    if (kind !== 'jump' && kind !== 'goto') return { matches, action: { kind } };
    const rules = this.sometimes(2)
      ? this.#allowList(depth + 1)
      : oneToThree(random, () => this.#rule(depth + 1));
    return { matches, action: { kind, rules } };
  }

  #natRule() {
    const { random, place } = this;
    const actions =
      place.priority === 'source-nat'
        ? [{ kind: 'masquerade' }, { kind: 'masquerade' }, { kind: 'snat' }]
        : [{ kind: 'redirect' }, { kind: 'dnat', host: random.pick(['a2', 'b2']) }];
    return { matches: this.matches(2), action: random.pick(actions) };
  }

  make() {
    const { random, place } = this;
    if (isNat(place)) return { ...place, policy: 'accept', rules: oneToThree(random, () => this.#natRule()) };
    const tracked = hasConntrack(place);
    const closed = tracked && this.sometimes(6);
    const replies = {
      matches: [{ field: 'state', values: [['established', 'related']] }],
      action: { kind: 'accept' },
    };
    const admit = () => ({ matches: this.matches(1), action: { kind: 'accept' } });
    const rules = [
      ...(closed || (tracked && this.sometimes(2)) ? [replies] : []),
      ...oneToThree(random, () => this.#rule(0)),
      ...(closed ? [admit(), admit(), ...oneToThree(random, admit)] : []),
    ];
    return { ...place, policy: closed ? 'drop' : 'accept', rules };
  }
}

/** No two chains of a node share a hook and priority, where their order would depend on which was loaded first. */
function ruleset(random, round, mostChains) {
  const chosen = new Set(random.list(mostChains, () => random.pick(WEIGHTED_PLACES)));
  const marks = [];
  return PLACES.filter((place) => chosen.has(place)).map(({ hook, priority }) => {
    const place = { backend: random.pick(backendsFor({ hook, priority })), hook, priority };
    return new ChainMaker(random, place, { ...round, marks }).make();
  });
}

/**
 * `{ rulesets, away }` for a round's `{ services, probes }`. `rulesets` is by node. `away` is 'paused' or 'killed' if
 * that happens to the agents once they have read the rules.
 */
export function generateRules(random, round) {
  return {
    rulesets: { n1: ruleset(random, round, 5), n2: ruleset(random, round, 4), n3: ruleset(random, round, 2) },
    away: random.pick(['paused', 'killed', ...times(6, undefined)]),
  };
}

/** The rule names its clients, and never a node, since kube-proxy masquerades a flow to a port of its own choice. */
function portRule(random, { probes }) {
  const clients = probes
    .map(({ client }) => client)
    .filter((client) => client === 'ext' || PODS.includes(client));
  const { first, last } = SOURCE_PORTS[random.pick(HALVES)];
  return {
    matches: [
      { field: 'source', values: oneToThree(random, () => ({ host: random.pick(clients) ?? 'ext' })) },
      { field: 'sourcePort', values: [{ port: `${first}-${last}` }] },
    ],
    action: { kind: 'drop' },
  };
}

/** Gives half of the nodes, if they filter what they receive, a rule that stops one half of some clients' ports. */
export function addPortRules(random, rules, round) {
  for (const ruleset of Object.values(rules.rulesets)) {
    const chains = ruleset.filter((base) => !isNat(base) && base.hook !== 'output');
    if (chains.length === 0 || sometimes(random, 2)) continue;
    const chain = random.pick(chains);
    chain.rules.splice(random.int(chain.rules.length), 0, portRule(random, round));
  }
  return rules;
}
