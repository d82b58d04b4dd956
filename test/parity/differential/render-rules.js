// Writes a generated base chain as the input of nft, or of ipset and iptables-restore.
//
// Each chain begins with rules that accept the lab's own traffic: the API server's, the health and metrics ports' on
// the loopback address, the overlay's, and all that is neither TCP nor UDP, such as neighbour discovery and ICMP errors.
import { chain as nftChain, ipOf, PROTOCOLS } from '../../support/firewall/fixtures/install.js';
import * as plan from '../../lab/addresses.js';

/** Where a generated DNAT or REDIRECT sends a flow. */
export const DIVERTED_PORT = 8081;

const SUBNETS = {
  pods: plan.CLUSTER_CIDR,
  'pods of n1': plan.podNetwork(1).cidr,
  'pods of n2': plan.podNetwork(2).cidr,
  nodes: plan.NODE_NETWORK.cidr,
  outside: plan.OUTSIDE_NETWORK.cidr,
  services: plan.SERVICE_CIDR,
  balancers: plan.LOAD_BALANCER_RANGE.cidr,
  'external IPs': plan.EXTERNAL_IP_RANGE.cidr,
};
const LOOPBACK = { 4: '127.0.0.1', 6: '::1' };
const OVERLAY_PORT = 8472;
const ADDRESS_FIELDS = ['source', 'destination', 'originalSource', 'originalDestination', 'replySource'];

const isOutbound = ({ hook }) => hook === 'output' || hook === 'postrouting';
const distinct = (values) => [...new Set(values)];

/** What both forms share: `node` is the lab's, and `services` are its Services, in the order that rules name them. */
class Renderer {
  names = 0;

  constructor(base, name, { node, services }) {
    Object.assign(this, { base, name, node, services, lab: node.lab });
  }

  newName() {
    return `${this.name}-${++this.names}`;
  }

  /** An address, a subnet, a port or a range of ports. */
  value({ host, subnet, service, frontend, port, nodePortOf }, family) {
    if (host) return this.lab[host].ip[family];
    if (subnet) return SUBNETS[subnet][family];
    return frontend ? this.services[service][frontend][family] : (port ?? this.services[nodePortOf].nodePort);
  }

  values({ values }, family) {
    return distinct(values.map((value) => this.value(value, family)));
  }

  /** A verdict map's entries as `[value, verdict]`. The first for a value counts. */
  entries({ entries }, family) {
    return [...new Map(entries.toReversed().map(({ value, kind }) => [this.value(value, family), kind]))];
  }

  device(name, wildcard) {
    if (name === 'uplink' || name === 'lo') return name === 'lo' ? name : this.node.uplink;
    if (this.lab.flavour !== 'ptp') return 'cni0';
    return this.lab[name]?.node === this.node ? this.lab[name].veth : `veth${wildcard}`;
  }
}

const NFT_PRIORITIES = {
  raw: -300,
  mangle: -150,
  'early-nat': -120,
  'before-dnat': -110,
  filter: 0,
  'source-nat': 90,
};
const PORTED = 'meta l4proto { tcp, udp }';

class NftablesRenderer extends Renderer {
  #declarations = [];

  #set(match, family) {
    const values = this.values(match, family);
    if (values.length === 1) return values[0];
    if (values.length === 2) return `{ ${values.join(', ')} }`;
    const [name, type] = [this.newName(), match.field === 'port' ? 'inet_service' : `ipv${family}_addr`];
    this.#declarations.push(`set ${name} { type ${type}; elements = { ${values.join(', ')} }; }`);
    return `@${name}`;
  }

  #selector(field, family) {
    const ip = ipOf(family);
    return {
      source: `${ip} saddr`,
      destination: `${ip} daddr`,
      originalSource: `ct original ${ip} saddr`,
      originalDestination: `ct original ${ip} daddr`,
      replySource: `ct reply ${ip} saddr`,
      port: `${PORTED} th dport`,
      sourcePort: `${PORTED} th sport`,
      originalPort: `${PORTED} ct original proto-dst`,
    }[field];
  }

  #match(match, family) {
    const { field, values, negated } = match;
    const [not, [value]] = [negated ? '!= ' : '', values];
    const bits = (what, mask) => `${what} & (${mask}) ${negated ? '==' : '!='} 0`;
    if (field === 'protocol') return `meta l4proto ${not}${value}`;
    if (field === 'in' || field === 'out') return `${field[0]}ifname ${not}"${this.device(value, '*')}"`;
    if (field === 'state') return negated ? bits('ct state', value.join(' | ')) : `ct state ${value}`;
    if (field === 'dnat') return negated ? bits('ct status', 'dnat') : 'ct status dnat';
    if (field === 'mark') return bits('meta mark', value);
    if (field === 'local') return `fib daddr type ${not}local`;
    return `${this.#selector(field, family)} ${not}${this.#set(match, family)}`;
  }

  #action(action, family, target) {
    const { kind, bit, host, field } = action;
    const ip = ipOf(family);
    if (target) return `${kind} ${target}`;
    if (kind === 'map') {
      const entries = this.entries(action, family).map((entry) => entry.join(' : '));
      return `${this.#selector(field, family)} vmap { ${entries.join(', ')} }`;
    }
    if (kind === 'dnat')
      return `${PORTED} dnat ${ip} to ${plan.bracketed(this.lab[host].ip[family])}:${DIVERTED_PORT}`;
    if (kind === 'snat') return `snat ${ip} to ${this.node.ip[family]}`;
    if (kind === 'redirect') return `${PORTED} redirect to :${DIVERTED_PORT}`;
    if (kind === 'mark') return `meta mark set meta mark | ${bit}`;
    return kind === 'reset' ? 'meta l4proto tcp reject with tcp reset' : kind;
  }

  /** One rule for each family if it names an address, else one for both. */
  #rule({ matches, action }) {
    const target = action.rules && this.newName();
    if (target) {
      const rules = action.rules.map((rule) => this.#rule(rule));
      this.#declarations.push(nftChain(target, undefined, rules));
    }
    const byFamily =
      [...matches, action].some(({ field }) => ADDRESS_FIELDS.includes(field)) ||
      ['dnat', 'snat'].includes(action.kind);
    return this.lab.families
      .slice(0, byFamily ? undefined : 1)
      .map((family) =>
        [...matches.map((match) => this.#match(match, family)), this.#action(action, family, target)].join(
          ' ',
        ),
      );
  }

  #plumbing() {
    const { lab, base } = this;
    return [
      base.hook === 'ingress' && 'meta protocol arp accept',
      'meta l4proto != { tcp, udp } accept',
      lab.families.map((family) => [
        `${ipOf(family)} saddr { ${lab.switch.ip[family]}, ${LOOPBACK[family]} } accept`,
        isOutbound(base) &&
          `${ipOf(family)} daddr ${lab.switch.ip[family]} tcp dport ${lab.controlPlane.port} accept`,
      ]),
      lab.flavour === 'vxlan' && `udp dport ${OVERLAY_PORT} accept`,
    ];
  }

  render() {
    const { hook, priority, policy, rules } = this.base;
    const type = priority.endsWith('-nat') ? 'nat' : 'filter';
    const device = hook === 'ingress' ? ` device ${this.node.uplink}` : '';
    const header = `type ${type} hook ${hook}${device} priority ${NFT_PRIORITIES[priority]}; policy ${policy}`;
    const base = nftChain(
      hook,
      header,
      this.#plumbing(),
      rules.map((rule) => this.#rule(rule)),
    );
    return { [`${device ? 'netdev' : 'inet'} ${this.name}`]: [this.#declarations, base] };
  }
}

const IPTABLES_TARGETS = { reset: 'REJECT --reject-with tcp-reset' };
const CONNTRACK_OPTIONS = {
  originalSource: '--ctorigsrc',
  originalDestination: '--ctorigdst',
  originalPort: '--ctorigdstport',
  replySource: '--ctreplsrc',
};

class IptablesRenderer extends Renderer {
  #ipsets = {};
  #chains = {};

  #match(match, family) {
    const { field, values, negated } = match;
    const [not, [value]] = [negated ? '! ' : '', values];
    if (field === 'in' || field === 'out') return `${not}-${field[0]} ${this.device(value, '+')}`;
    if (field === 'state') return `-m conntrack ${not}--ctstate ${String(value).toUpperCase()}`;
    if (field === 'dnat') return `-m conntrack ${not}--ctstate DNAT`;
    if (field === 'mark') return `-m mark ${not}--mark ${value}/${value}`;
    if (field === 'local') return `-m addrtype ${not}--dst-type LOCAL`;
    const members = this.values(match, family);
    if (field === 'port') return `-m multiport ${not}--dports ${String(members).replace('-', ':')}`;
    if (field === 'sourcePort') return `-m multiport ${not}--sports ${String(members).replace('-', ':')}`;
    if (CONNTRACK_OPTIONS[field]) return `-m conntrack ${not}${CONNTRACK_OPTIONS[field]} ${members[0]}`;
    if (members.length === 1) return `${not}-${field[0]} ${members[0]}`;
    const name = `${this.newName()}-v${family}`;
    this.#ipsets[name] = { type: 'hash:net', members };
    return `-m set ${not}--match-set ${name} ${field === 'source' ? 'src' : 'dst'}`;
  }

  #action({ kind, bit, rules }, family) {
    if (rules) {
      const name = this.newName();
      this.#chains[name] = rules.map((rule) => this.#rule(rule, family));
      return `-${kind[0]} ${name}`;
    }
    if (kind === 'mark') return `-j MARK --set-xmark ${bit}/${bit}`;
    if (kind === 'snat') return `-j SNAT --to-source ${this.node.ip[family]}`;
    return `-j ${IPTABLES_TARGETS[kind] ?? kind.toUpperCase()}`;
  }

  /** The protocols that a rule must be written for, one by one. */
  #protocols({ matches, action }) {
    const named = matches.find(({ field }) => field === 'protocol');
    if (
      !named &&
      action.kind !== 'reset' &&
      !matches.some(({ field }) => field === 'port' || field === 'sourcePort')
    )
      return [undefined];
    return PROTOCOLS.filter((protocol) => action.kind !== 'reset' || protocol === 'tcp').filter(
      (protocol) => !named || (protocol === named.values[0]) !== Boolean(named.negated),
    );
  }

  #rule(rule, family) {
    const { matches, action } = rule;
    if (action.kind === 'map') {
      return this.entries(action, family).map(([value, kind]) =>
        action.field === 'port'
          ? PROTOCOLS.map((protocol) => `-p ${protocol} --dport ${value} -j ${kind.toUpperCase()}`)
          : `-${action.field[0]} ${value} -j ${kind.toUpperCase()}`,
      );
    }
    const parts = matches
      .filter(({ field }) => field !== 'protocol')
      .map((match) => this.#match(match, family));
    const text = [...parts, this.#action(action, family)].join(' ');
    return this.#protocols(rule).map((protocol) => (protocol ? `-p ${protocol} ${text}` : text));
  }

  #plumbing(family) {
    const { lab, base } = this;
    return [
      family === 4 ? '-p icmp' : '-p ipv6-icmp',
      `-s ${lab.switch.ip[family]}`,
      `-s ${LOOPBACK[family]}`,
      ...(isOutbound(base) ? [`-d ${lab.switch.ip[family]} -p tcp --dport ${lab.controlPlane.port}`] : []),
      ...(lab.flavour === 'vxlan' ? [`-p udp --dport ${OVERLAY_PORT}`] : []),
    ];
  }

  render(family) {
    const { hook, priority, policy, rules } = this.base;
    const own = rules.map((rule) => this.#rule(rule, family));
    const plumbing = (verdict) => this.#plumbing(family).map((match) => `${match} -j ${verdict}`);
    // The CNI's rules follow in the same chain, and must still see the lab's own traffic.
    const [table, content] =
      priority === 'source-nat'
        ? ['nat', { POSTROUTING: { first: [`-j ${this.name}`] }, [this.name]: [plumbing('RETURN'), own] }]
        : [
            priority,
            { [hook.toUpperCase()]: { first: [plumbing('ACCEPT'), own], policy: policy.toUpperCase() } },
          ];
    return { ipsets: this.#ipsets, iptables: { [table]: { ...this.#chains, ...content } } };
  }
}

/** The tables for `installNftables`. `name` is unique on the node. */
export const renderNftables = (base, name, context) => new NftablesRenderer(base, name, context).render();

/** One family's description for `installIptables`. */
export const renderIptables = (base, name, context, family) =>
  new IptablesRenderer(base, name, context).render(family);
