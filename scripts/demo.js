// `npm run demo`: starts three nodes with veer, shows five situations in which Service proxies often fail, then
// runs `veer explain`, `veer probe` and iperf3.
import assert from 'node:assert/strict';
import { Command, Option } from 'commander';
import { assertPaths, bracketed, FLAVOURS, outcomeOf, startLab, until } from '../test/lab/index.js';

const { keep, flavour } = new Command('npm run demo --')
  .option('--keep', 'leave the cluster up until Ctrl-C')
  .addOption(new Option('--flavour <name>', 'how pods are wired').choices(FLAVOURS).default('vxlan'))
  .parse()
  .opts();

const LOCAL_POLICY = { type: 'LoadBalancer', externalTrafficPolicy: 'Local' };

const heading = (text) => console.log(`\n${text}`);
const line = (text) => console.log(`   ${text}`);

async function publish(name, spec) {
  const service = await lab.service(name, spec);
  await lab.settled();
  return service;
}

/** Makes one connection, prints what came of it, and ends the demo if that is not `expected`. */
async function show(from, what, address, port, expected) {
  const result = await from.probe(address, port, expected === 'dropped' ? { timeout: 500 } : {});
  const answer = result.backend ? `${result.backend}, which saw ${result.source}` : result;
  line(`${from.name.padEnd(3)} -> ${`${what} ${bracketed(address)}:${port}`.padEnd(46)} ${answer}`);
  assert.equal(outcomeOf(result), expected);
}

async function hairpin() {
  heading('1. Hairpin: a pod is the only backend of the Service that it calls');
  const { a1, n1, n3 } = lab;
  const ports = [{ port: 80, targetPort: 'web', endpointPort: 8080 }];
  const self = await publish('self', { type: 'NodePort', ports, endpoints: [a1] });
  await show(a1, 'cluster IP', self.clusterIP[4], 80, 'a1');
  await show(a1, 'cluster IP', self.clusterIP[6], 80, 'a1');
  for (const node of [n1, n3]) await show(a1, `node port of ${node.name}`, node.ip[4], self.nodePort, 'a1');
}

async function wrongNodeName() {
  heading('2. Local policy: the backend is on n2, whose agent is started as "n2.example.com"');
  const { ext, n1, n2, b1 } = lab;
  await n2.restartProxy({ nodeName: 'n2.example.com' });
  const local = await publish('local', { ...LOCAL_POLICY, endpoints: [b1] });
  const isMismatch = ({ reason }) => reason === 'NodeNameMismatch';
  const event = await until('the warning', async () => (await lab.api.list('v1', 'Event')).find(isMismatch));
  line(`Event: ${event.message}`);
  for (const [node, outcome, health] of [
    [n2, 'b1', 200],
    [n1, 'dropped', 503],
  ]) {
    await show(ext, `node port of ${node.name}`, node.ip[4], local.nodePort, outcome);
    const { status } = await ext.get(node.ip[4], local.healthCheckNodePort);
    line(`the health check of ${node.name} says ${status}`);
    assert.equal(status, health);
  }
}

async function flushedFirewall() {
  heading('3. Another program flushes every iptables and nftables rule');
  const { c1, ext, n3, b1, nodes } = lab;
  const web = await publish('web', { type: 'NodePort', endpoints: [b1] });
  const open = await c1.connect(web.clusterIP[4], 80);
  await Promise.all(nodes.map((node) => node.flushFirewall()));
  assert.equal(outcomeOf(await open.check()), 'b1');
  line('a connection that c1 opened before still reaches b1');
  await open.close();
  await show(c1, 'cluster IP', web.clusterIP[4], 80, 'b1');
  await show(ext, 'node port of n3', n3.ip[4], web.nodePort, 'b1');
  for (const node of nodes) assert.equal(await node.firewall(), '');
  line('no node has a netfilter rule');
  await Promise.all(nodes.map((node) => node.installCniRules()));
}

async function loadBalancerFromInside() {
  heading("4. The load balancer's address from inside, with the Local policy and no backend on n1");
  const { c1, n1, b1 } = lab;
  const address = (await publish('public', { ...LOCAL_POLICY, endpoints: [b1] })).loadBalancerIP[4];
  for (const from of [c1, n1]) await show(from, 'load balancer', address, 80, 'b1');
  await n1.configure(`address add ${address} dev ${n1.uplink}`);
  await lab.settled();
  line('and once n1 holds that address itself:');
  for (const from of [c1, n1]) await show(from, 'load balancer', address, 80, 'b1');
}

async function everywhere() {
  const layout = flavour === 'vxlan' ? ', over VXLAN, with the default route on a NAT adapter' : '';
  heading(`5. Every Service from every node${layout}`);
  const { c1, c2, ext, a2, nodes } = lab;
  const service = await publish('everywhere', { type: 'NodePort', endpoints: [a2] });
  await lab.routeTo(lab.n3, service.clusterIP);
  const frontends = [
    { to: service.clusterIP, port: 80 },
    ...nodes.map((node) => ({ to: node.ip, port: service.nodePort })),
  ];
  for (const from of [c1, c2, ...nodes, ext]) {
    const probes = await assertPaths(frontends.map((frontend) => ({ from, ...frontend, reaches: a2 })));
    line(
      `${from.name.padEnd(3)} -> cluster IP and 3 node ports, TCP and UDP, IPv4 and IPv6: ${probes} answers from a2`,
    );
  }
}

/** Runs a command on a node, prints it with its output, and returns the output. */
async function run(node, ...args) {
  const { stdout } = await node.veer(args, { check: false });
  `${node.name}# veer ${args.join(' ')}\n${stdout.trimEnd()}`.split('\n').forEach(line);
  return stdout;
}

async function explanation() {
  heading('Why was a connection dropped? Ask the node');
  const { ext, n1, b1 } = lab;
  const { nodePort } = await publish('shop', { ...LOCAL_POLICY, endpoints: [b1] });
  await show(ext, 'node port of n1', n1.ip[4], nodePort, 'dropped');
  const answer = await run(n1, 'explain', '--from', ext.ip[4], `${n1.ip[4]}:${nodePort}`);
  assert.match(answer, /^Dropped: .* Ready endpoints are on n2/);
}

async function blockedOverlay() {
  const { c1, n1, a1, b1 } = lab;
  const [what, match, fix] =
    flavour === 'vxlan'
      ? ["the overlay's port", 'udp dport 8472', /Fix: allow UDP port 8472 between the nodes/]
      : ['pod addresses', `ip daddr ${b1.ip[4]}`, /Fix: check that the network .* routes pod addresses/];
  heading(`Why do half of the connections time out? The switch blocks ${what}, as a security group might`);
  await publish('cart', { endpoints: [a1, b1] });
  const nft = (...args) => lab.switch.exec(['nft', ...args]);
  await nft(`table bridge group { chain forward { type filter hook forward priority 0; ${match} drop; }; }`);
  assert.match(await run(n1, 'probe', '--from', c1.ip[4], 'default/cart:80/tcp'), fix);
  await nft('delete table bridge group');
}

async function throughput() {
  heading('iperf3 through a cluster IP, over veth on this machine');
  const { c1, a1, b1 } = lab;
  for (const backend of [a1, b1]) {
    const service = await publish(`iperf-${backend.name}`, { ports: [5201], endpoints: [backend] });
    await backend.spawn(['iperf3', '--server', '--forceflush']).logged(/listening/);
    const { stdout } = await c1.exec(['iperf3', '--client', service.clusterIP[4], '--time', 2, '--json']);
    const gigabits = JSON.parse(stdout).end.sum_received.bits_per_second / 1e9;
    line(`c1 on n1 -> ${backend.name} on ${backend.node.name}: ${gigabits.toFixed(1)} Gbit/s`);
  }
}

function printHowToEnter() {
  const enter = `scripts/lab-enter ${process.env.VEER_LAB}`;
  heading('The cluster stays up until Ctrl-C. In another terminal, as root:');
  line(`${enter} n1 kubectl get services`);
  line(`${enter} c1       # a shell in a pod; the others are a1 a2 c2 b1 b2, and n1 n2 n3 ext`);
  line(`${enter} n1 node dist/cli/main.js --help       # veer's commands take --pin-dir ${lab.n1.pinDir}`);
}

console.log(`Starting etcd, kube-apiserver and three nodes with veer (${flavour} flavour)

   ext --- router --+-- n1: pods c1, a1, a2
                    +-- n2: pods c2, b1, b2
                    +-- n3`);
const lab = await startLab({ flavour });
try {
  for (const step of [
    hairpin,
    wrongNodeName,
    flushedFirewall,
    loadBalancerFromInside,
    everywhere,
    explanation,
    blockedOverlay,
    throughput,
  ]) {
    await step();
  }
} catch (error) {
  console.error(`\nThe demo failed: ${error.message}`);
  process.exitCode = 1;
}
if (keep) printHowToEnter();
else {
  await lab.close();
  heading(`Cleaned up after ${Math.round(process.uptime())} s. Add "-- --keep" to look around.`);
}
