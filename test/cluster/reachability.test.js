// Paths that depend on how the CNI wires pods, on every flavour of CNI: hairpins, the Local policy, a flushed firewall,
// a load balancer's address from inside, and a wrong node name. kube-proxy runs too. Where it passes, it validates the
// test; where it fails, it shows that the lab reproduces the condition that veer must handle.
import assert from 'node:assert/strict';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import {
  assertPaths,
  BACKEND_PORT,
  CGROUP,
  FLAVOURS,
  objects,
  outcomeOf,
  startControlPlane,
  startLab,
  until,
} from '../lab/index.js';
import { lostAtGateway } from '../support/agent/dropped.js';
import { droppedByVeer } from '../lab/drops.js';

const NAMED_PORTS = ['TCP', 'UDP'].map((protocol) => ({
  port: 80,
  protocol,
  targetPort: 'web',
  endpointPort: 8080,
}));
const LOCAL_POLICY = { type: 'LoadBalancer', externalTrafficPolicy: 'Local' };
/** kube-proxy's nftables rules have no counters, so its drops show only as silence. */
const UNCOUNTED = { counters: () => [] };
const MODES = [
  { name: 'tc alone', xdp: 'off', cgroupRoot: false },
  { name: 'XDP and socket hooks', xdp: 'native', cgroupRoot: CGROUP },
];

let controlPlane;
let lab;
let created = 0;
/** Below the ephemeral range, so that no other socket has it. */
let nextSourcePort = 20_000;

before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane?.close());

/** Makes Services that no earlier agent has seen, and waits for the proxies. */
async function publish(...specs) {
  const services = await Promise.all(specs.map((spec) => lab.service(`web-${created++}`, spec)));
  await lab.settled();
  return services;
}

const viaClusterIP = (service) => ({ to: service.clusterIP, port: 80 });
const viaLoadBalancer = (service) => ({ to: service.loadBalancerIP, port: 80 });
const viaNodePort = (service, node) => ({ to: node.ip, port: service.nodePort });
const frontendsOf = (service) => [
  viaClusterIP(service),
  ...lab.nodes.map((node) => viaNodePort(service, node)),
];

async function hairpin() {
  const { a1 } = lab;
  const [service] = await publish({ type: 'NodePort', ports: NAMED_PORTS, endpoints: [a1] });
  await assertPaths(frontendsOf(service).map((frontend) => ({ from: a1, ...frontend, reaches: a1 })));
}

/** Without bridge netfilter, a reply between two pods of one bridge skips kube-proxy's rules. */
async function sameBridgeIsUnreachable() {
  const { c1, c2, a1 } = lab;
  const [service] = await publish({ endpoints: [a1] });
  await assertPaths([
    { from: c2, ...viaClusterIP(service), reaches: a1 },
    { from: c1, ...viaClusterIP(service), reaches: 'dropped', droppedBy: UNCOUNTED },
  ]);
}

const healthOf = async (service, node) => (await lab.ext.get(node.ip[4], service.healthCheckNodePort)).status;

async function localPolicy() {
  const { ext, n1, n2, b1 } = lab;
  const [served, misrouted] = await publish(...[1, 2].map(() => ({ ...LOCAL_POLICY, endpoints: [b1] })));
  await lab.routeTo(n2, served.loadBalancerIP);
  const droppedBy = n1.proxyKind === 'veer' ? droppedByVeer(n1, 'no_local_backend') : UNCOUNTED;
  await assertPaths([
    { from: ext, ...viaNodePort(served, n2), reaches: b1, seenAs: ext.ip },
    { from: ext, ...viaLoadBalancer(served), reaches: b1, seenAs: ext.ip },
    { from: ext, ...viaNodePort(served, n1), reaches: 'dropped', droppedBy },
    { from: ext, ...viaLoadBalancer(misrouted), reaches: 'dropped', droppedBy },
  ]);
  assert.deepEqual(await Promise.all(lab.nodes.map((node) => healthOf(served, node))), [503, 200, 503]);
}

async function wrongNameIsAdopted() {
  const nodeName = `n2.site-${created}.example`;
  const agent = await lab.n2.restartProxy({ nodeName });
  await localPolicy();
  const namesBoth = (text) => text.includes(nodeName) && /\bn2\b(?!\.)/.test(text);
  assert.ok(agent.logs.split('\n').some(namesBoth), agent.logs);
  const event = await until('an Event that names both', async () =>
    (await lab.api.list('v1', 'Event')).find(({ message = '' }) => namesBoth(message)),
  );
  assert.equal(event.type, 'Warning');
}

async function wrongNameDropsAll() {
  const { ext, n2, b1 } = lab;
  // kube-proxy does not start without a Node of its name, so the test adds a stale registration.
  const misnamed = { ...n2.object, metadata: { name: 'n2.example' } };
  await lab.api.create(misnamed);
  await n2.restartProxy({ nodeName: misnamed.metadata.name });
  const [service] = await publish({ ...LOCAL_POLICY, endpoints: [b1] });
  await assertPaths([{ from: ext, ...viaNodePort(service, n2), reaches: 'dropped', droppedBy: UNCOUNTED }]);
  await n2.restartProxy({ nodeName: n2.name });
  await lab.api.delete(misnamed);
}

async function flushFirewalls(t) {
  await Promise.all(lab.nodes.map((node) => node.flushFirewall()));
  t.after(() => Promise.all(lab.nodes.map((node) => node.installCniRules())));
}

async function flushedFirewall(t) {
  const { c1, c2, n1, n2, n3, ext, b1 } = lab;
  const [service] = await publish({ type: 'NodePort', endpoints: [b1] });
  const unmasqueraded = [
    ...[c1, c2, n1].map((from) => ({ from, ...viaClusterIP(service) })),
    { from: ext, ...viaNodePort(service, n2) },
    // flannel masquerades what goes from outside to another node's pod.
    ...(lab.flavour === 'vxlan' ? [] : [{ from: ext, ...viaNodePort(service, n3) }]),
  ];
  const open = await Promise.all(
    unmasqueraded.flatMap(({ from, to, port }) =>
      Object.values(to).map((address) => from.connect(address, port)),
    ),
  );

  await flushFirewalls(t);
  const checks = await Promise.all(open.map((connection) => connection.check()));
  assert.deepEqual(checks.map(outcomeOf), Array(open.length).fill('b1'));
  await everyServiceFromEverywhere();
  assert.deepEqual(await Promise.all(lab.nodes.map((node) => node.firewall())), ['', '', '']);
}

/** With no rule left, conntrack tracks nothing. Both flows of a pair would have the same tuple after translation. */
async function sharedPortsWithoutConntrack(t) {
  const { c1, n1, n2, b1 } = lab;
  const [toNode, toPod] = await publish(
    ...[n2, b1].map((backend) => ({ type: 'NodePort', endpoints: [backend] })),
  );
  await flushFirewalls(t);
  const pairs = [
    [n2, { from: c1, ...viaNodePort(toNode, n1) }, { from: n1, ...viaNodePort(toNode, n2) }],
    [b1, { from: c1, ...viaClusterIP(toPod) }, { from: c1, ...viaNodePort(toPod, n2) }],
    [b1, { from: c1, to: b1.ip, port: BACKEND_PORT }, { from: c1, ...viaClusterIP(toPod) }],
  ];
  for (const [backend, ...paths] of pairs) {
    for (const order of [paths, paths.toReversed()]) await sharePort(order, backend);
  }
}

async function sharePort(paths, backend) {
  const sourcePort = nextSourcePort++;
  const flows = [];
  for (const { from, to, port } of paths) {
    for (const address of Object.values(to)) {
      for (const protocol of ['tcp', 'udp']) {
        const connection = await from.connect(address, port, { protocol, sourcePort });
        flows.push({ connection, label: `${from.name} to ${address} ${protocol}/${port}` });
      }
    }
  }
  const problems = [];
  for (const { connection, label } of flows) {
    const { first } = connection;
    const again = await connection.check();
    await connection.close({ reset: true });
    if (again.backend !== backend.name) problems.push(`${label}: ${outcomeOf(again)}`);
    else if (again.sourcePort !== first.sourcePort) problems.push(`${label}: its source port changed`);
  }
  assert.deepEqual(problems, []);
}

async function flushedFirewallLosesAll(t) {
  const [service] = await publish({ endpoints: [lab.b1] });
  await assertPaths([{ from: lab.c1, ...viaClusterIP(service), reaches: lab.b1 }]);
  assert.match(await lab.n1.firewall(), /kube-proxy/);
  await flushFirewalls(t);
  const droppedBy = await lostAtGateway(lab);
  await assertPaths([{ from: lab.c1, ...viaClusterIP(service), reaches: 'dropped', droppedBy }]);
}

/** A host-network pod differs from the node only in its cgroup. Returns the name of the backend. */
async function askFromHostNetworkPod(node, address, port) {
  const cgroup = join(CGROUP, 'host-network-pod');
  mkdirSync(cgroup, { recursive: true });
  const script = 'echo $$ >"$0/cgroup.procs" && read -r name _ <"/dev/tcp/$1/$2" && echo -n "$name"';
  return (await node.exec(['bash', '-c', script, cgroup, address, port], { timeout: 5000 })).stdout;
}

async function loadBalancerFromInside(t) {
  const { c1, n1, n3, b1 } = lab;
  const services = await publish(...[1, 2, 3].map(() => ({ ...LOCAL_POLICY, endpoints: [b1] })));
  // The first address is on no node. kube-vip puts its own on the NIC, and cloud agents put theirs on lo.
  const addresses = (verb) =>
    [n1.uplink, 'lo'].flatMap((device, index) =>
      Object.values(services[index + 1].loadBalancerIP).map((ip) => `address ${verb} ${ip} dev ${device}`),
    );
  await n1.configure(addresses('add'));
  t.after(() => n1.configure(addresses('delete')));
  await lab.settled();
  await assertPaths(
    services.flatMap((service) =>
      [c1, n1, n3].map((from) => ({ from, ...viaLoadBalancer(service), reaches: b1 })),
    ),
  );
  for (const { loadBalancerIP } of services) {
    assert.equal(await askFromHostNetworkPod(n1, loadBalancerIP[4], 80), 'b1');
  }
}

async function everyServiceFromEverywhere() {
  const { c1, c2, n2, n3, ext, a1, b1, nodes } = lab;
  const backends = [a1, b1, n2];
  const services = await publish(...backends.map((backend) => ({ type: 'NodePort', endpoints: [backend] })));
  await lab.routeTo(n3, ...services.map((service) => service.clusterIP));
  for (const [index, service] of services.entries()) {
    await assertPaths(
      [c1, c2, ...nodes, ext].flatMap((from) =>
        frontendsOf(service).map((frontend) => ({ from, ...frontend, reaches: backends[index] })),
      ),
    );
  }
}

/** tc takes over whatever XDP passes, so the other tests would not notice if XDP did nothing. */
async function xdpIsInUse() {
  const { ext, n3, b1 } = lab;
  const forwarded = () => n3.metric('veer_events_total', { event: 'xdp_forwarded' });
  const [service] = await publish({ type: 'NodePort', endpoints: [b1] });
  assert.ok((await n3.links()).find(({ ifname }) => ifname === n3.uplink).xdp, 'the uplink has an XDP hook');
  for (const address of Object.values(n3.ip)) {
    const earlier = await forwarded();
    assert.equal(outcomeOf(await ext.probe(address, service.nodePort, { size: 200_000 })), 'b1');
    assert.equal(
      (await forwarded()) > earlier,
      lab.flavour !== 'vxlan',
      `whether XDP forwarded for ${address}`,
    );
  }
}

async function waitsForItsNode() {
  const { n3, api } = lab;
  const setAddresses = (addresses) => api.patch(n3.object, { status: { addresses } }, 'status');
  const assertUnready = async (agent, reason) => {
    await agent.logged(reason);
    assert.equal((await n3.health()).status, 503);
  };
  const twin = objects.node('twin', { addresses: Object.values(n3.ip) });

  await setAddresses([]);
  await assertUnready(await n3.restartProxy({ nodeName: 'nobody', ready: false }), /no Node.*nobody/);

  await n3.proxy.stop();
  await Promise.all([setAddresses(n3.object.status.addresses), api.create(twin)]);
  await assertUnready(await n3.restartProxy({ ready: false }), /n3.*twin/);

  await api.delete(twin);
  await n3.ready();
  await lab.settled();
}

for (const flavour of FLAVOURS) {
  describe(flavour, () => {
    before(async () => (lab = await startLab({ flavour, controlPlane, proxy: 'none' })));
    after(() => lab?.close());

    describe('kube-proxy', () => {
      before(() => lab.useProxy('nftables'));

      test('a pod reaches itself through its Service', hairpin);
      test('the Local policy serves only on nodes with a backend', localPolicy);
      if (flavour === 'ptp')
        test('a wrong node name drops all traffic under the Local policy', wrongNameDropsAll);
      test("a load balancer's address answers from inside the cluster", loadBalancerFromInside);
      if (flavour === 'bridge')
        test("a backend on the client's bridge is unreachable", sameBridgeIsUnreachable);
      else test('every frontend answers pods, nodes and outside clients', everyServiceFromEverywhere);
      test('a flushed firewall removes its Services', flushedFirewallLosesAll);
    });

    for (const { name, xdp, cgroupRoot } of MODES) {
      describe(`veer with ${name}`, () => {
        before(() => lab.useProxy('veer', { flags: [`--xdp=${xdp}`], cgroupRoot }));

        test('a pod reaches itself through its Service', hairpin);
        test('the Local policy serves only on nodes with a backend', localPolicy);
        test('a flushed firewall breaks no open or new connection', flushedFirewall);
        test('flows that share a source port stay apart without conntrack', sharedPortsWithoutConntrack);
        test("a load balancer's address answers from inside the cluster", loadBalancerFromInside);
        test('every frontend answers pods, nodes and outside clients', everyServiceFromEverywhere);
        if (xdp !== 'off') test('XDP forwards on routed networks and leaves an overlay to tc', xdpIsInUse);
        test(
          "under a wrong node name the agent adopts the Node that has the machine's address",
          wrongNameIsAdopted,
        );
        if (flavour === 'ptp' && xdp === 'off') {
          test('the agent stays unready until exactly one Node has its address', waitsForItsNode);
        }
      });
    }
  });
}
