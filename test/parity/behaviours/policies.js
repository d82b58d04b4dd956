// The decision table, under each method of telling pods from other sources.
import { combinations, each } from '../../support/concurrency.js';
import { decide, PLACEMENTS, questionsAbout, SERVICES, SOURCES } from '../../support/parity/decisions.js';
import { frontendsOf } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';

const BACKENDS = { local: 'a1', remote: 'b1' };

/** The table's Services outlive a restart of the proxy, so each lab makes them once. */
const made = new WeakMap();

function tableServices(t, lab) {
  const create = async (shape) => {
    const endpoints = PLACEMENTS[shape.placement].map((place) => lab[BACKENDS[place]]);
    const service = await t.served(endpoints, {
      name: `${shape.internal}-${shape.external}-${shape.placement}`.toLowerCase().replaceAll(' ', '-'),
      internalTrafficPolicy: shape.internal,
      externalTrafficPolicy: shape.external,
      keep: true,
      externalIPs: true,
    });
    return { shape, service };
  };
  if (!made.has(lab)) made.set(lab, each(SERVICES, create));
  return made.get(lab);
}

function expectDecision(t, service, query, options) {
  const { c1, n1 } = t.lab;
  const { remotePod, routedOutsider } = t.cluster;
  const clients = { 'local pod': c1, 'remote pod': remotePod, node: n1, outside: routedOutsider };
  const [client, target] = [clients[query.source], service.at[query.frontend]];
  const decision = decide(query, options);
  if (decision === 'dropped') return t.expect(client, target, t.droppedByProxy('no_local_backend'));
  if (decision === 'refused') return t.expect(client, target, decision);

  const source = (backend) => {
    const { masquerade: veer, kubeProxyMasquerade: kubeProxy } = decision.find(
      ({ place }) => BACKENDS[place] === backend,
    );
    const masquerade = kubeProxy === undefined ? veer : t.differs('Transit source', { veer, kubeProxy });
    return masquerade ? n1 : client;
  };
  const backends = decision.map(({ place }) => BACKENDS[place]);
  return t.expect(client, target, backends, { source, count: 1 });
}

async function expectTable(t, chosen, options) {
  await each(await tableServices(t, t.lab), ({ shape, service }) =>
    each(questionsAbout(shape).filter(chosen), (query) => expectDecision(t, service, query, options)),
  );
}

/** The variants skip mixed policies and empty Services. The full table covers those, and no flag affects them. */
const varied = ({ internal, external, placement }) => internal === external && placement !== 'nowhere';

const variant = (name, tag, options, restart, when) =>
  behaviour(`the decision table holds ${name}`, (t) => expectTable(t, varied, options), {
    restart: () => restart,
    when,
    tags: [tag],
  });

export const behaviours = [
  ...SOURCES.map((source) =>
    behaviour(
      `the decision table holds for the source "${source}"`,
      (t) => expectTable(t, (query) => query.source === source),
      { tags: ['core'] },
    ),
  ),

  variant('with masqueradeAll', 'ptp-only', { masqueradeAll: true }, { flags: ['--masquerade-all'] }),
  variant(
    'without a cluster CIDR',
    'bridge-only',
    { detectLocal: 'none' },
    { clusterCidr: false },
    // There kube-proxy leaves the node's flows with the address that every node has, and they get no answer.
    ({ proxy, flavour }) => proxy === 'veer' || flavour !== 'vxlan',
  ),
  variant(
    'under NodeCIDR',
    'vxlan-only',
    { detectLocal: 'NodeCIDR' },
    { flags: ['--detect-local-mode=NodeCIDR'] },
  ),
  variant(
    'under BridgeInterface',
    'bridge-only',
    { detectLocal: 'BridgeInterface' },
    { flags: ['--detect-local-mode=BridgeInterface', '--pod-bridge-interface=cni0'] },
    ({ flavour }) => flavour !== 'ptp',
  ),
  variant(
    'under InterfaceNamePrefix',
    'ptp-only',
    { detectLocal: 'InterfaceNamePrefix' },
    { flags: ['--detect-local-mode=InterfaceNamePrefix', '--pod-interface-name-prefix=veth'] },
    ({ flavour }) => flavour === 'ptp',
  ),

  behaviour(
    "a Local policy keeps the address of another node, and of that node's CNI masquerade",
    async (t, lab) => {
      const { a1, c2, n1, n2, n3 } = lab;
      const service = await t.served([a1], { externalTrafficPolicy: 'Local' });
      await Promise.all([
        t.expect(n3, service.at.nodePort, [a1], { source: n3 }),
        t.expect(c2, service.at.nodePort, [a1], { source: n2 }),
        t.expect(n3, frontendsOf(service, n3).nodePort, [a1], { source: n3 }),
        t.expect(n1, frontendsOf(service, n3).nodePort, t.droppedByProxy('no_local_backend', n3)),
      ]);
    },
  ),

  behaviour('a node without pods forwards its node ports', async (t, { a1, b1, c1, n1, n3, ext }) => {
    const { nodePort } = frontendsOf(await t.served([a1, b1]), n3);
    await each([ext, c1, n1, n3], (client) => t.expect(client, nodePort, [a1, b1], { source: n3 }));
  }),

  behaviour('host-network backends are reached from everywhere', async (t, { c1, c2, n1, n2, ext }) => {
    const [anywhere, local] = await Promise.all([
      t.served([n1, n2]),
      t.served([n1], { internalTrafficPolicy: 'Local', externalTrafficPolicy: 'Local' }),
    ]);
    await Promise.all([
      t.expectEverywhere(anywhere, [n1, n2]),
      t.expect(ext, local.at.nodePort, [n1], { source: ext }),
      ...[c1, n1].map((client) => t.expect(client, local.at.clusterIP, [n1], { source: client })),
      ...[c2, n2].map((client) =>
        t.expect(client, local.at.clusterIP, t.droppedByProxy('no_local_backend', n2)),
      ),
    ]);
  }),

  behaviour(
    'a backend reaches itself, masqueraded only when it is the one chosen',
    async (t, lab) => {
      const { a1, a2, n1 } = lab;
      const service = await t.served([a1, a2], { externalTrafficPolicy: 'Local', externalIPs: true });
      await each(Object.values(service.at), (target) => {
        const own = t.differs('Hairpin source', {
          veer: t.setting.mode === 'conntrack' ? n1 : target,
          kubeProxy: n1,
        });
        return t.expect(a1, target, [a1, a2], { source: (backend) => (backend === 'a1' ? own : a1) });
      });
    },
    {
      // kube-proxy needs the bridge's hairpin mode, which this flavour has off.
      when: ({ proxy, flavour }) => proxy === 'veer' || flavour !== 'bridge',
    },
  ),

  behaviour('a change of policy applies to new flows and leaves open ones', async (t, { b1, c1, ext }) => {
    const service = await t.served([b1]);
    const paths = [
      [c1, service.at.clusterIP],
      [ext, service.at.nodePort],
    ];
    const flows = await t.hold(paths);
    for (const policy of ['Local', 'Cluster']) {
      await t.change(service, { spec: { internalTrafficPolicy: policy, externalTrafficPolicy: policy } });
      await each(paths, (path) =>
        t.expect(...path, policy === 'Local' ? t.droppedByProxy('no_local_backend') : [b1]),
      );
      await t.expectHeld(flows, b1);
    }
  }),

  behaviour('a burst of flows to a Service without endpoints is refused, every one', async (t, lab) => {
    const service = await t.served([]);
    const paths = [
      [lab.c1, service.at.clusterIP],
      [lab.n1, service.at.clusterIP],
      [lab.ext, service.at.nodePort],
    ];
    await each(combinations(paths, Array(40).fill()), ([path]) => t.expect(...path, 'refused'));
  }),
];
