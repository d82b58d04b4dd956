// With each fixture's rules installed, every path must have the same outcome under veer as under kube-proxy.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { BACKEND_PORT, CLUSTER_CIDR, NODE_NETWORK, startControlPlane, until } from '../lab/index.js';
import { connectUntracked } from '../lab/shortcuts.js';
import { Cluster } from '../support/parity/cluster.js';
import { combinations, each } from '../support/concurrency.js';
import { proxyOptions } from '../support/parity/modes.js';
import { bothProtocols, frontendsOf } from '../support/parity/targets.js';
import { probeFirstPacket } from '../support/firewall/first-packet.js';
import * as fixtures from '../support/firewall/fixtures/index.js';
import { PROTOCOLS, removable } from '../support/firewall/fixtures/install.js';
import { conntrackEntries, firewallFindings, ANALYSIS_TIME } from '../support/firewall/inspect.js';
import { PROXY, UNDER_VEER } from '../support/firewall/setting.js';

const CONTAINER = { ip: { 4: '172.17.0.2', 6: 'fd00:17::2' } };

/** a1 takes calls from c1 and ext only, and a2 may call only b1. */
const policiesOf = ({ a1, a2, b1, c1, ext }) => [
  { pod: a1, ingress: [c1, ext] },
  { pod: a2, egress: [b1] },
];
const byPolicy = (denied) => ({
  'c1 to clusterIP of a1': 'a1 saw c1',
  'c2 to clusterIP of a1': denied,
  'a2 to clusterIP of b1': 'b1 saw a2',
  'a2 to clusterIP of b2': denied,
  'a2 to clusterIP of ext': denied,
  'ext to nodePort of a1local': 'a1 saw ext',
  'other to loadBalancerIP of a1local': denied,
});
const OPEN = {
  'c2 to clusterIP of a1': 'a1 saw c2',
  'other to nodePort of a1local': 'a1 saw other',
  'ext to loadBalancerIP of b1': 'b1 saw n1',
};
const MASQUERADED = { 'c1 to clusterIP of ext': 'ext saw n1' };
const NODE_PORTS_FOR_EXT = {
  'ext to nodePort of b1': 'b1 saw n1',
  'other to nodePort of b1': 'dropped',
  'other to loadBalancerIP of b1': 'b1 saw n1',
};

const talosRules = ({ ext }) => [
  { ports: '30000-32767', from: [ext.ip, NODE_NETWORK.cidr, CLUSTER_CIDR] },
  { ports: `8472, ${BACKEND_PORT}`, from: [NODE_NETWORK.cidr, CLUSTER_CIDR] },
];

/**
 * By flavour, what the nodes run beside the kubelet and portmap. `install` gives the fixtures of one node, as a function
 * and its options. `expected` has some of kube-proxy's outcomes, to show that the rules do their work.
 * `needsConntrack` says that tc cannot translate a pod's flow to a cluster IP, and `isCached` that such flows must share verdicts.
 */
const SETUPS = {
  ptp: [
    {
      name: 'kindnet without a policy',
      isCached: true,
      install: () => [[fixtures.kindnet]],
      expected: { ...OPEN, ...MASQUERADED },
    },
    {
      name: 'kindnet with policies',
      install: (lab) => [[fixtures.kindnet, { policies: policiesOf(lab) }]],
      expected: { ...byPolicy('dropped'), ...MASQUERADED },
    },
    {
      name: 'Calico with policies and VXLAN',
      isCached: true,
      install: (lab) => [[fixtures.calico, { policies: policiesOf(lab), vxlan: true }]],
      expected: { ...byPolicy('dropped'), ...MASQUERADED },
    },
    {
      name: 'Calico with a pre-DNAT policy, on legacy iptables',
      backend: 'legacy',
      needsConntrack: true,
      install: (lab) => [
        [fixtures.calico, { policies: policiesOf(lab), hostEndpoint: { nodePortsFrom: [lab.ext] } }],
      ],
      expected: { ...byPolicy('dropped'), ...NODE_PORTS_FOR_EXT },
    },
    {
      name: 'the AWS VPC CNI',
      install: () => [[fixtures.awsVpcCni]],
      expected: OPEN,
    },
    {
      name: 'NodeLocal DNSCache beside Calico',
      install: (lab, node, { dns }) => {
        const listen = async (addresses) => (await node.serve(53, { name: 'cache', addresses })).close;
        return [[fixtures.calico], [fixtures.nodeLocalDns, { clusterIP: dns.clusterIP, listen }]];
      },
      expected: { ...OPEN, 'c1 to clusterIP of dns': 'cache saw c1', 'ext to nodePort of dns': 'b2 saw n1' },
    },
  ],
  vxlan: [
    {
      name: 'flannel',
      isCached: true,
      install: () => [[fixtures.flannel]],
      expected: { ...OPEN, ...MASQUERADED },
    },
    {
      name: 'kube-router with policies',
      install: (lab) => [[fixtures.kubeRouter, { policies: policiesOf(lab) }]],
      expected: { ...byPolicy('refused'), ...MASQUERADED },
    },
    {
      name: "Talos's ingress firewall beside flannel on nftables",
      install: (lab) => [
        [fixtures.flannel, { backend: 'nftables' }],
        [fixtures.talos, { rules: talosRules(lab) }],
      ],
      expected: { ...NODE_PORTS_FOR_EXT, 'ext to nodePort of n1': 'dropped' },
    },
    {
      name: 'Docker beside flannel, on legacy iptables',
      backend: 'legacy',
      install: (lab, node) => [[fixtures.flannel], ...(node === lab.n1 ? [[fixtures.docker]] : [])],
      expected: {
        ...OPEN,
        'ext to nodePort of container': 'n1docker saw n1',
        'ext to nodePort of n2': 'dropped',
      },
      dropsForwarded: true,
    },
  ],
};

/** A lab without the CNI's rules, with Services that have one backend each. */
class Site {
  static async start(flavour, controlPlane) {
    const site = new Site();
    site.cluster = await Cluster.start({ proxy: 'none', flavour }, controlPlane);
    const { lab } = site.cluster;
    const { a1, b1, b2, n1, n2, ext } = lab;
    await each(lab.nodes, (node) => node.flushFirewall());
    const [{ hostPort }] = await each([n2, n1], (node) => fixtures.portmap(node));
    const wanted = {
      ...Object.fromEntries([a1, b1, b2, n1, n2, ext].map((host) => [host.name, { endpoints: [host] }])),
      a1local: { endpoints: [a1], externalTrafficPolicy: 'Local' },
      hostport: { endpoints: [n2], ports: bothProtocols(80, hostPort) },
      dns: { endpoints: [b2], ports: bothProtocols(53, BACKEND_PORT) },
      container: { endpoints: Object.values(CONTAINER.ip) },
    };
    const create = async ([name, spec]) => [name, await lab.service(name, { type: 'LoadBalancer', ...spec })];
    return Object.assign(site, {
      lab,
      // No path crosses n3.
      nodes: [n1, n2],
      services: Object.fromEntries(await each(Object.entries(wanted), create)),
    });
  }

  useProxy(proxy) {
    return this.lab.useProxy(proxy, { nodes: this.nodes, ...proxyOptions({ proxy, mode: 'sockets' }) });
  }

  /** Runs `action` with a setup's rules on both nodes. */
  async beside({ install, backend = 'nft' }, action) {
    const installed = await each(this.nodes, async (node) => {
      const steps = [];
      for (const [fixture, options] of [[fixtures.kubelet], ...install(this.lab, node, this.services)]) {
        steps.push(await fixture(node, { backend, ...options }));
      }
      return removable(steps);
    });
    try {
      // veer has to poll legacy iptables, both for these rules and for the removal of the last setup's.
      if (this.lab.n1.proxyKind === 'veer' && [backend, this.lastBackend].includes('legacy'))
        await sleep(ANALYSIS_TIME.legacy);
      await each(this.nodes, (node) => node.rulesRead());
      return await action();
    } finally {
      this.lastBackend = backend;
      await each(installed, ({ remove }) => remove());
    }
  }

  /** Every path's outcome, by names such as "c1 to clusterIP of a1, tcp over IPv4". */
  async outcomes() {
    const { c1, a2, c2, n1, ext, families } = this.lab;
    const own = (host) => ({ name: host.name, host, ip: host.ip });
    const clients = [...[c1, a2, c2, n1, ext].map(own), { name: 'other', host: ext, ip: ext.otherIp }];
    const hasContainer = this.lab.n1docker && !this.lab.n1docker.closed;
    const paths = combinations(
      clients,
      ['clusterIP', 'nodePort', 'loadBalancerIP'],
      Object.keys(this.services).filter((name) => name !== 'container' || hasContainer),
      PROTOCOLS,
      families,
    ).filter(([{ host }, frontend]) => host !== ext || frontend !== 'clusterIP');
    const outcome = async ([client, frontend, service, protocol, family]) => [
      `${client.name} to ${frontend} of ${service}, ${protocol} over IPv${family}`,
      await this.#probe(client, frontendsOf(this.services[service], n1)[frontend], protocol, family),
    ];
    return new Map(await each(paths, outcome));
  }

  async #probe(client, { ip, port }, protocol, family) {
    const source = client.name === 'other' ? client.ip[family] : undefined;
    const result = await probeFirstPacket(this.cluster, client.host, ip[family], port, { protocol, source });
    if (!result.backend) return result;
    const nodes = await this.cluster.nodesWith(result.source);
    const isGateway =
      result.backend === 'n1docker' && result.source === CONTAINER.ip[family].replace(/2$/, '1');
    const seen =
      result.source === client.ip[family]
        ? client.name
        : isGateway
          ? 'n1'
          : nodes.join(' or ') || result.source;
    const peer = result.peer === ip[family] && result.peerPort === port ? '' : ` from ${result.peer}`;
    return `${result.backend} saw ${seen}${peer}`;
  }

  /** The original destinations in n1's conntrack of c1's flows to the cluster IPs of b2. */
  trackedDestinations() {
    const { c1, n1, families } = this.lab;
    return each(combinations(families, PROTOCOLS), async ([family, protocol]) => {
      const sourcePort = this.cluster.freshPort(c1);
      const flow = await c1.connect(this.services.b2.clusterIP[family], 80, { protocol, sourcePort });
      const isOurs = (entry) => entry.source === c1.ip[family] && entry.sourcePort === sourcePort;
      const { destination } = await until('a conntrack entry', async () =>
        (await conntrackEntries(n1)).find(isOurs),
      );
      await flow.close();
      return destination;
    });
  }
}

function assertOutcomes(outcomes, wanted, who) {
  const wrong = [...outcomes].flatMap(([path, outcome]) =>
    [undefined, outcome].includes(wanted(path)) ? [] : `${path}: ${outcome}, not ${wanted(path)}`,
  );
  assert.ok(
    wrong.length === 0,
    `under ${who}, ${wrong.length} of ${outcomes.size} paths differ:\n${wrong.join('\n')}`,
  );
}

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane?.close());

for (const [flavour, setups] of Object.entries(SETUPS)) {
  describe(flavour, () => {
    const references = new Map();
    let site;

    before(async () => {
      site = await Site.start(flavour, controlPlane);
      await site.useProxy('nftables');
      for (const setup of setups) references.set(setup, await site.beside(setup, () => site.outcomes()));
      await site.useProxy(PROXY);
    });
    after(() => site?.lab.close());

    for (const setup of setups) {
      test(setup.name, () =>
        site.beside(setup, async () => {
          const { n1, b2, families } = site.lab;
          const reference = references.get(setup);
          for (const path of Object.keys(setup.expected))
            assert.ok(reference.has(`${path}, tcp over IPv4`), path);
          assertOutcomes(reference, (path) => setup.expected[path.split(',')[0]], 'kube-proxy');
          assertOutcomes(await site.outcomes(), (path) => reference.get(path), PROXY);
          if (!UNDER_VEER) return;

          if (!setup.needsConntrack) {
            await n1.rulesRead();
            const backends = combinations(families, PROTOCOLS).map(([family]) => b2.ip[family]);
            assert.deepEqual(await site.trackedDestinations(), backends);
          }
          const cached = setup.isCached ? combinations(['a1', 'b1'], families, PROTOCOLS) : [];
          for (const [name, family, protocol] of cached) {
            const address = site.services[name].clusterIP[family];
            await (await connectUntracked(n1, site.lab.c1, address, 80, { protocol })).close();
          }
          if (!setup.dropsForwarded) assert.deepEqual(await firewallFindings(n1), []);
        }),
      );
    }
  });
}
