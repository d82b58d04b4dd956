// Every finding of `veer doctor`, caused for real. n1 runs veer; n2 has pods and never gets it.
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readdirSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { rootCertificates } from 'node:tls';
import { unsupportedCnis } from '../../dist/cli/doctor/cni.js';
import { serviceIdOf } from '../../dist/compile/ids.js';
import { openPinned } from '../../dist/dataplane/dataplane.js';
import * as layout from '../../dist/layout/layout.generated.js';
import { addon } from '../../dist/native/addon.js';
import { PinDirectory } from '../../dist/dataplane/pins.js';
import { CLUSTER_CIDR, SCRATCH, startControlPlane, startLab, until, VEER } from '../lab/index.js';
import { API_ADDRESS } from '../lab/addresses.js';
import { veerAsNobody } from '../lab/nobody.js';
import { assertProbeDropped } from '../support/agent/dropped.js';
import { loadForeignPrograms } from '../support/foreign-program.js';
import { underSeccomp } from '../support/seccomp.js';
import { countedBy, droppedByVeer } from '../lab/drops.js';
import { listen } from '../lab/sockets.js';

const ALL_CIDRS = `--cluster-cidr=${Object.values(CLUSTER_CIDR).join()}`;
/** The kernel check loads the programs, which keeps the verifier busy for a while. */
const SKIP_KERNEL = '--skip=kernel';

let controlPlane, lab, web;

async function start(flavour) {
  lab = await startLab({ flavour, controlPlane, proxy: 'none' });
  web = await lab.service('web', { type: 'NodePort', endpoints: [lab.a1, lab.b1, lab.n2] });
  await lab.useProxy('veer', { nodes: [lab.n1] });
}

async function doctor(node, args = [], command = VEER) {
  const argv = [...command, 'doctor', '-o', 'json', `--pin-dir=${node.pinDir}`, ...args];
  const { code, stdout, stderr } = await node.exec(argv, { check: false });
  assert.equal(stderr, '');
  const report = JSON.parse(stdout);
  assert.equal(code, report.findings.some(({ severity }) => severity === 'error') ? 1 : 0);
  return report;
}

const withApi = (name, ...more) => [
  `--kubeconfig=${lab.kubeconfig}`,
  `--hostname-override=${name}`,
  SKIP_KERNEL,
  ...more,
];

/** Exactly these findings, each a pattern over "severity check: problem; fix". */
function assertFindings({ findings }, ...patterns) {
  const lines = findings.map(
    ({ severity, check, problem, fix }) => `${severity} ${check}: ${problem}; ${fix}`,
  );
  assert.equal(lines.length, patterns.length, lines.join('\n'));
  patterns.forEach((pattern, index) => assert.match(lines[index], pattern));
  assert.ok(findings.every(({ fix }) => fix.length > 0));
}

/**
 * The command as in the chart's pod: in PID and mount namespaces of its own, with a service account and the
 * chart's capabilities.
 */
function inPod({ token = controlPlane.tokens.proxy, ca = controlPlane.caFile, sysAdmin = true } = {}) {
  const account = '/var/run/secrets/kubernetes.io/serviceaccount';
  const script = `mkdir -p ${account} && mount -t tmpfs none ${account} && echo ${token} >${account}/token &&
    cp ${ca} ${account}/ca.crt && exec env KUBERNETES_SERVICE_HOST=10.96.0.1 "$@"`;
  const namespaces = ['--mount', '--propagation=slave', '--pid', '--fork', '--mount-proc'];
  const capabilities = `--bounding-set=-all,+bpf,+perfmon,+net_admin${sysAdmin ? ',+sys_admin' : ''}`;
  return ['unshare', ...namespaces, 'sh', '-c', script, 'sh', 'setpriv', capabilities, ...VEER];
}

const filtered = (action, calls) => [...underSeccomp(action, calls), ...VEER];

/** Doctor in a pod on n2. A service account is also much cheaper to read than a kubeconfig. */
const preflight = (flags = [], pod = {}) =>
  doctor(
    lab.n2,
    [
      '--hostname-override=n2',
      ALL_CIDRS,
      '--skip=kernel,bpffs',
      `--api-servers=${pod.server ?? apiServer()}`,
      ...flags,
    ],
    inPod(pod),
  );

const whyUnchecked = ({ unchecked }, name) => unchecked.find(({ check }) => check === name)?.why;

/** Attaches one of the programs of foreign-program.bpf.c to a device of n2 until the test ends. */
async function attach(t, name, device, method) {
  const { n2 } = lab;
  const programs = await loadForeignPrograms();
  const { ifindex } = (await n2.links()).find(({ ifname }) => ifname === device);
  const program = programs.program(name);
  const link = n2.within(() => {
    if (method === 'xdp') return addon().attachXdp(program, ifindex, 'generic');
    if (method === 'tcx') return addon().attachTcx(program, ifindex, 'ingress');
    addon().ensureClsact(ifindex);
    addon().attachFilter(program, { ifindex, direction: 'ingress', priority: 1, handle: 1 });
  });
  programs.close();
  t.after(() => (link ? link.close() : n2.exec(['tc', 'qdisc', 'delete', 'dev', device, 'clsact'])));
}

async function addDevices(t, node, devices) {
  await node.configure(Object.entries(devices).map(([name, kind]) => `link add ${name} up ${kind}`));
  t.after(() => node.configure(Object.keys(devices).map((name) => `link delete ${name}`)));
}

const apiServer = (address = API_ADDRESS[4], port = controlPlane.port) => `https://${address}:${port}`;

async function assertHealthy() {
  const [installed, fresh] = await Promise.all([doctor(lab.n1), doctor(lab.n2, withApi('n2', ALL_CIDRS))]);
  assert.deepEqual([installed.findings, installed.unchecked], [[], []]);
  assert.deepEqual(fresh.findings, []);
  assert.deepEqual(
    new Set(fresh.unchecked.map(({ why }) => why)),
    new Set(['named by --skip', 'veer is not installed']),
  );
}

async function withAddresses(t, node, addresses) {
  const set = (list) => lab.api.patch(node.object, { status: { addresses: list } }, 'status');
  await set(addresses.map((address) => ({ type: 'InternalIP', address })));
  t.after(() => set(node.object.status.addresses));
}

before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

for (const [flavour, mode] of [
  ['ptp', 'iptables'],
  ['bridge', 'nftables'],
]) {
  test(`a healthy ${flavour} node has no finding, with veer or before it, but for kube-proxy in ${mode} mode`, async (t) => {
    t.after(() => lab.close());
    await start(flavour);
    await assertHealthy();

    const { n2, ext } = lab;
    await n2.startKubeProxy({ mode });
    const kubeProxy = /^warning kube-proxy: kube-proxy is running on this node; .*"kubectl veer migrate"/;
    const reaches = async () => (await ext.probe(n2.ip[4], web.nodePort, { timeout: 300 })).backend;
    await until("kube-proxy's rules", reaches);
    const report = await preflight();
    assertFindings(report, kubeProxy);
    assert.deepEqual(
      report.unchecked.map(({ check }) => check),
      ['bpffs', 'kernel', 'agent', 'hooks', 'tunnel', 'tables', 'services', 'maps', 'backends'],
    );
    if (mode === 'nftables') {
      const clusterIp = /^error api: the API server's address 10.96.0.1 is a cluster IP/;
      return assertFindings(await preflight([], { server: 'https://10.96.0.1' }), clusterIp, kubeProxy);
    }

    // kube-proxy's own rules accept what this policy would drop.
    await web.setEndpoints([lab.b1]);
    await n2.exec(['iptables', '-P', 'FORWARD', 'DROP']);
    await until('a forwarded connection', async () => (await reaches()) === 'b1');
    const dropping = await preflight();
    assertFindings(dropping, /^error firewall: chain FORWARD in .* has the policy DROP/, kubeProxy);
    await n2.removeProxy();
    await n2.startVeer();
    const policy = countedBy("FORWARD's policy", async () => {
      const { stdout } = await n2.exec(['iptables', '-nvxL', 'FORWARD']);
      return Number(/policy DROP (\d+) packets/.exec(stdout)[1]);
    });
    await assertProbeDropped(policy, ext, n2.ip[4], web.nodePort);
    await n2.exec(/"(iptables .*?)"/.exec(dropping.findings[0].fix)[1].split(' '));
    await until('the fix to work', async () => (await reaches()) === 'b1');
  });
}

// Not every kernel has Open vSwitch, so these devices are described and not made.
test('pods on Open vSwitch are unsupported, and its devices alone are not', () => {
  const found = (gateway, master) => {
    const links = [
      { ifindex: 2, name: 'ovs-system', kind: 'openvswitch' },
      { ifindex: 3, name: gateway, kind: 'openvswitch' },
      { ifindex: 4, name: 'web-1a2b3c', kind: 'veth', master },
    ];
    const pod = { config: { kind: 'pod', link: links[2] }, filters: [], tcx: [] };
    const byIndex = new Map(links.map((link) => [link.ifindex, link]));
    return [...unsupportedCnis(byIndex, [pod])].map(({ problem }) => problem).join();
  };
  assert.match(found('antrea-gw0', 2), /^Antrea carries 1 pod here \(web-1a2b3c\)/);
  assert.match(found('ovn-k8s-mp0', 2), /^OVN-Kubernetes carries 1 pod/);
  assert.match(found('br0', 2), /^Open vSwitch carries 1 pod/);
  assert.equal(found('antrea-gw0', 0), '');
});

describe('on vxlan nodes', () => {
  before(() => start('vxlan'));
  after(() => lab.close());

  test('a healthy node has no finding, with veer or before it', assertHealthy);

  test('doctor loads the programs and leaves nothing; an old kernel and one without BTF are findings', async () => {
    const hideBtf = [
      'unshare',
      '--mount',
      'sh',
      '-c',
      'mount -t tmpfs none /sys/kernel/btf && exec "$@"',
      'sh',
    ];
    assertFindings(
      await doctor(lab.n2, [], [...hideBtf, 'setarch', '--uname-2.6', ...VEER]),
      /^warning kernel: Linux 2\.6\.\S+ is older/,
      /^warning kernel: veer's programs cannot consult conntrack.*no BTF at \/sys\/kernel\/btf\/vmlinux/,
    );
    assert.equal(existsSync(lab.n2.pinDir), false);
  });

  test('a kernel that refuses the programs, missing capabilities and wrong mounts', async () => {
    mkdirSync(join(SCRATCH, 'plain'));
    // Lockdown cannot be undone, so the kernel's command line only claims it.
    writeFileSync(join(SCRATCH, 'cmdline'), 'quiet lockdown=confidentiality\n');
    const lockedDown = [
      'unshare',
      '--mount',
      'sh',
      '-c',
      `mount --bind ${SCRATCH}/cmdline /proc/cmdline && exec "$@"`,
      'sh',
    ];
    const [refused, confined, misplaced, foreign] = await Promise.all([
      doctor(lab.n2, [], [...lockedDown, 'unshare', '--map-root-user', ...VEER]),
      doctor(lab.n2, [], ['setpriv', '--bounding-set=-bpf,-sys_admin', ...VEER]),
      doctor(lab.n2, [SKIP_KERNEL, `--pin-dir=${SCRATCH}/plain`, `--cgroup-root=${SCRATCH}`]),
      doctor(lab.n2, [`--pin-dir=${lab.n1.pinDir}`]),
    ]);
    assertFindings(
      refused,
      /^error kernel: Linux \S+ refuses veer's programs \(EPERM.*under lockdown=confidentiality/,
    );
    assertFindings(confined, /^error privileges: veer lacks CAP_BPF;/);
    assertFindings(
      misplaced,
      /^error bpffs: \S+ is not on a bpffs/,
      /^error mounts: \S+ is not a cgroup v2 directory/,
    );
    assertFindings(foreign, /^error mounts: \S+ holds the state of another network namespace/);
  });

  test('the programs are tried without a bpffs, whose check can be skipped alone or with mounts', async () => {
    const flags = [`--pin-dir=${SCRATCH}/absent/veer`, `--cgroup-root=${SCRATCH}`];
    const [alone, both] = await Promise.all([
      preflight([...flags, '--skip=bpffs', '--xdp=auto']),
      doctor(lab.n2, [...flags, '--skip=mounts,kernel']),
    ]);
    assertFindings(alone, /^error mounts: \S+ is not a cgroup v2 directory/);
    assert.ok(alone.passed.includes('kernel'));
    assertFindings(both);
  });

  test('a seccomp filter is named, and not taken for a fault of the kernel or the capabilities', async () => {
    const [denied, killed, netlink, others, harmless] = await Promise.all([
      doctor(lab.n2, [], filtered('deny', ['bpf'])),
      doctor(lab.n1, [], filtered('kill', ['bpf'])),
      doctor(lab.n2, [], filtered('deny', ['socket'])),
      doctor(lab.n2, [SKIP_KERNEL], filtered('kill', ['flock', 'capset', 'rt_tgsigqueueinfo'])),
      doctor(lab.n2, [SKIP_KERNEL], filtered('kill', ['mount'])),
    ]);
    for (const report of [denied, killed]) {
      assertFindings(
        report,
        /^error seccomp: a seccomp filter blocks bpf\(\), .*; allow bpf\(\) in the pod's/,
      );
      for (const check of ['kernel', 'agent', 'cni', 'neighbours'])
        assert.equal(whyUnchecked(report, check), 'a seccomp filter blocks bpf()');
    }
    assertFindings(netlink, /^error seccomp: a seccomp filter blocks socket\(AF_NETLINK\),/);
    assertFindings(others, /^error seccomp: .* blocks flock\(\), capset\(\) and rt_tgsigqueueinfo\(\),/);
    assertFindings(harmless);
  });

  test("Cilium and Calico's eBPF mode are errors once they carry a pod", async (t) => {
    const { n2, b1, b2, c2 } = lab;
    await addDevices(t, n2, {
      cilium_host: 'type veth peer name cilium_net',
      'bpfin.cali': 'type veth peer name bpfout.cali',
      lxc_health: `type veth peer name health netns ${b1.netns}`,
    });
    await attach(t, 'cil_from_container', 'lxc_health', 'tcx');
    await attach(t, 'end_chain', c2.veth, 'tcx');
    const flags = ['--skip=kernel,bpffs,neighbours'];
    assertFindings(await preflight(flags));

    await attach(t, 'cil_from_container', b1.veth, 'tcx');
    await attach(t, 'cali_tc_preamble', b2.veth, 'classic');
    await addDevices(t, n2, { lxc0123456789ab: `type veth peer name second netns ${b1.netns}` });
    assertFindings(
      await preflight(flags),
      RegExp(`^error cni: Cilium carries 2 pods here \\(${b1.veth} and lxc0123456789ab\\)`),
      RegExp(`^error cni: Calico's eBPF mode carries 1 pod here \\(${b2.veth}\\)`),
    );
  });

  test("without CAP_SYS_ADMIN, a CNI's own device stands in for the names of its programs", async (t) => {
    const { n2, b1 } = lab;
    await attach(t, 'cali_tc_preamble', b1.veth, 'tcx');
    await addDevices(t, n2, { 'bpfin.cali': 'type veth peer name bpfout.cali' });
    assertFindings(
      await preflight(['--skip=kernel,bpffs,neighbours'], { sysAdmin: false }),
      /^error cni: Calico's eBPF mode carries 1 pod/,
    );
  });

  test('a pod with no veth on the host, unlike one whose route is in another table', async (t) => {
    const { n2, b1, b2 } = lab;
    const [macvlan, routed] = ['192.168.50.201', '192.168.50.202'];
    await n2.configure(`link add second link ${n2.uplink} netns ${b1.netns} type macvlan`);
    await b1.configure(`address add ${macvlan}/32 dev second`, 'link set second up');
    t.after(() => b1.configure('link delete second'));
    await n2.configure(`route add ${routed} dev ${b2.veth} table 101`);
    t.after(() => n2.configure('route flush table 101'));
    const endpoints = [macvlan, routed].map((address) => ({ host: n2, address }));
    const service = await lab.service('direct', { endpoints });
    t.after(() => service.delete());
    assertFindings(
      await preflight(['--skip=kernel,bpffs,cluster-cidr']),
      /^error cni: the node reaches its own pods at 192.168.50.201 by eth1 and not by a veth/,
    );
  });

  test("other tools' tc and XDP programs, as the agent would meet them", async (t) => {
    const { n2, b1, b2, c2 } = lab;
    const tc = (command) => n2.exec(['tc', ...command.split(' ')]);
    await attach(t, 'xdp_ingress', n2.uplink, 'xdp');
    await attach(t, 'end_chain', b1.veth, 'tcx');
    await addDevices(t, n2, { bwp0: 'type ifb' });
    for (const [device, qdisc] of [
      [b2.veth, 'clsact'],
      [c2.veth, 'ingress'],
      [n2.uplink, 'ingress'],
    ]) {
      await tc(`qdisc add dev ${device} ${qdisc}`);
      t.after(() => tc(`qdisc delete dev ${device} ${qdisc}`));
    }
    await tc(`filter add dev ${b2.veth} ingress priority 1 u32 match u32 0 0 classid 1:1`);
    await tc(`filter add dev ${c2.veth} ingress u32 match u32 0 0 action mirred egress redirect dev bwp0`);
    const [tcx, clsact] = await Promise.all([
      doctor(n2, [SKIP_KERNEL]),
      doctor(n2, [SKIP_KERNEL, '--tc-attach=clsact', '--xdp=generic']),
    ]);
    const slower =
      /^warning neighbours: other tools have tc programs or filters on veth\w+ and veth\w+, so flows/;
    assertFindings(tcx, slower);
    assertFindings(
      { findings: clsact.findings.toSorted((a, b) => a.fix.localeCompare(b.fix, 'en')) },
      /^warning neighbours: another tool has an XDP program on eth1,/,
      RegExp(`^warning neighbours: on the ingress of ${b2.veth}, another tool's u32 filter holds priority 1`),
      slower,
      RegExp(`^warning neighbours: on the ingress of ${b1.veth}, another tool's tcx program runs before`),
      /^error neighbours: veer cannot hook eth1: another qdisc has the place of clsact/,
    );
  });

  test("kube-router's proxy, strangers on the agent's ports, and an agent with other pins", async (t) => {
    const { n1, n2 } = lab;
    await addDevices(t, n2, { 'kube-dummy-if': 'type ifb' });
    await n2.configure('address add 10.96.0.10/32 dev kube-dummy-if');
    for (const [host, port] of [
      [n2.ip[4], 10256],
      ['::', 10249],
      [n2.ip[4], 10250],
    ]) {
      const server = createServer((_, response) => response.end('ok'));
      await listen(n2, server, port, host);
      t.after(() => server.close());
    }
    const [crowded, moved, twice] = await Promise.all([
      doctor(n2, [SKIP_KERNEL]),
      doctor(n2, [
        SKIP_KERNEL,
        '--healthz-bind-address=127.0.0.1:10256',
        '--metrics-bind-address=127.0.0.1:10250',
      ]),
      doctor(n1, ['--skip=kernel,bpffs', `--pin-dir=${SCRATCH}/absent`]),
    ]);
    const kubeRouter =
      /^error neighbours: kube-router's Service proxy has 1 Service address .*--run-service-proxy=false/;
    assertFindings(
      crowded,
      kubeRouter,
      /^error neighbours: a program that is neither .* the health port, 0.0.0.0:10256/,
      /^warning neighbours: a program that is neither .* the metrics port, 127.0.0.1:10249/,
    );
    assertFindings(moved, kubeRouter);
    assertFindings(twice, /^error neighbours: another veer agent runs on this node/);
  });

  test('without root, doctor checks what it can, and says what it cannot', async (t) => {
    lab.n1.sysctl('net.ipv4.conf.cni0.forwarding', 0);
    t.after(() => lab.n1.sysctl('net.ipv4.conf.cni0.forwarding', 1));
    const argv = [...(await veerAsNobody()), 'doctor', `--pin-dir=${lab.n1.pinDir}`];
    const { code, stdout } = await lab.n1.exec(argv, { check: false });
    assert.equal(code, 1);
    assert.match(stdout, /^error {4}forwarding: IPv4 forwarding is off on cni0\n {9}fix: run "sysctl -w/);
    assert.match(
      stdout,
      /^Not checked \(only root can read the pins\): agent, api, hooks, tunnel, tables, services, maps, backends$/m,
    );
    assert.match(stdout, /^Not checked \(only root can read the firewall\): firewall, kube-proxy$/m);
    assert.match(stdout, /\n1 error, 0 warnings; 3 checks passed\.\n$/);
  });

  // Waiting for a stopped agent takes 10 s, so the tests of the other nodes run meanwhile.
  let whileStopped;
  test("a --bind-address that is not the Node's", async () => {
    lab.n1.proxy.child.kill('SIGSTOP');
    whileStopped = doctor(lab.n1);
    const file = join(SCRATCH, 'doctor.json');
    const header = { apiVersion: 'kubeproxy.config.k8s.io/v1alpha1', kind: 'KubeProxyConfiguration' };
    const fields = { bindAddress: '10.0.2.15', clientConnection: { kubeconfig: lab.kubeconfig } };
    writeFileSync(file, JSON.stringify({ ...header, ...fields }));
    assertFindings(
      await doctor(lab.n2, [`--config=${file}`, '--hostname-override=n2', '--skip=kernel,cluster-cidr']),
      /^warning node-address: --bind-address is 10.0.2.15, which is not an address of Node "n2"/,
    );
  });

  test("with the agent's flags and a service account, an API server that cannot be used is an error", async (t) => {
    const { n2 } = lab;
    const silence = ['OUTPUT', '-p', 'tcp', '--dport', '7001:7003', '-j', 'DROP'];
    await n2.exec(['iptables', '-I', ...silence]);
    t.after(() => n2.exec(['iptables', '-D', ...silence]));
    const otherCa = join(SCRATCH, 'other-ca.crt');
    writeFileSync(otherCa, rootCertificates[0]);
    const { api } = controlPlane;
    const accounts = '/api/v1/namespaces/default/serviceaccounts';
    await api.request('POST', accounts, { metadata: { name: 'unbound' } });
    const { status: unbound } = await api.request('POST', `${accounts}/unbound/token`, { spec: {} });
    const flags = ['--max-flows=4096', '--masquerade-all', '-v=2', '--ipvs-strict-arp=true'];
    const check = (server, pod) => preflight(flags, { server, ...pod });
    const closed = apiServer(undefined, 7000);

    const started = performance.now();
    const silent = await check([7001, 7002, 7003].map((port) => apiServer(undefined, port)));
    assert.ok(performance.now() - started < 12_000, 'three silent servers are waited for together');
    assertFindings(silent, ...Array(3).fill(/^error api: cannot reach \S+:700\d: .*; set --api-servers/));

    const [oneDown, unknown, forbidden, untrusted] = await Promise.all([
      check([closed, apiServer()]),
      check(apiServer(), { token: 'wrong' }),
      check(apiServer(), { token: unbound.token }),
      check(apiServer(), { ca: otherCa }),
    ]);
    assertFindings(oneDown, /^warning api: cannot reach \S+:7000: .*ECONNREFUSED.*would use another/);
    assert.ok(oneDown.passed.includes('cluster-cidr'));
    assertFindings(unknown, /^error api: .* answered 401.*; renew the credentials of the pod's service/);
    assertFindings(forbidden, /^error api: .* answered 403.*; bind the ClusterRole system:node-proxier/);
    assertFindings(untrusted, /^error api: cannot reach .*certificate.*has its certificate authority$/);
  });

  test('a node name or a cluster CIDR that disagrees with the Nodes', async () => {
    const [unknown, other, narrow, wide] = await Promise.all([
      doctor(lab.n2, withApi('n2.example.com', ALL_CIDRS)),
      doctor(lab.n2, withApi('n3', ALL_CIDRS)),
      doctor(lab.n2, withApi('n2', '--cluster-cidr=10.244.2.0/24')),
      doctor(lab.n2, withApi('n2', `--cluster-cidr=${CLUSTER_CIDR[4]},fd00::/16`)),
    ]);
    assertFindings(unknown, /^warning node-name: no Node is named "n2.example.com".*--hostname-override=n2$/);
    assertFindings(other, /^error node-address: Node "n3" is another machine.*--hostname-override=n2$/);
    assertFindings(
      narrow,
      /^error cluster-cidr: --cluster-cidr 10.244.2.0\/24 leaves out the pods at 10.244.1.0\/24 and 10.244.3.0\/24/,
      /^warning cluster-cidr: --cluster-cidr has no IPv6 range/,
    );
    assertFindings(
      wide,
      /^warning cluster-cidr: --cluster-cidr fd00::\/16 takes in the nodes at fd00:50::11/,
    );
  });

  test('a Node whose address no device has', async (t) => {
    await withAddresses(t, lab.n3, ['192.168.50.99']);
    t.after(() => lab.n3.removeProxy());
    const agent = await lab.n3.startVeer({ nodeName: 'other', ready: false });
    await agent.logged(/loaded the programs/);
    assertFindings(
      await doctor(lab.n3, withApi('n3', `--pin-dir=${lab.n2.pinDir}`)),
      /^error node-address: Node "n3" has the address 192.168.50.99, but no device here does/,
      /^error neighbours: another veer serves this node from \S+\/n3; set --pin-dir/,
    );
    assertFindings(
      await doctor(lab.n3, ['--skip=hooks']),
      /^error node-name: no Node is named "other", and no single Node lists/,
      /^error agent: no Service has been programmed yet/,
    );
  });

  test('a Node address on the NAT adapter', async (t) => {
    await withAddresses(t, lab.n3, ['10.0.2.15']);
    assertFindings(
      await doctor(lab.n3, withApi('n3')),
      /^warning adapters: the Node's address 10.0.2.15 is on eth0, but the other nodes are reached by eth1.*--node-ip/,
    );
    await withAddresses(t, lab.n2, ['10.0.2.15']);
    assertFindings(
      await doctor(lab.n3, withApi('n3')),
      /^error adapters: .* is on eth0, and is also that of n2/,
    );
  });

  test('an overlay on the NAT adapter', async (t) => {
    const overlay = (name, id, peer) => [
      `link add ${name} type vxlan id ${id} local 10.0.2.15 remote ${peer} dev eth0 dstport 8472`,
      `link set ${name} up`,
    ];
    await lab.n2.configure(overlay('vx-all', 2, '10.0.2.15'), overlay('vx-one', 3, lab.n1.ip[4]));
    t.after(() => lab.n2.configure('link delete vx-all', 'link delete vx-one'));
    assertFindings(
      await doctor(lab.n2, [SKIP_KERNEL]),
      /^error adapters: vx-all sends other nodes' traffic to 10.0.2.15, which is this machine's own.*--iface/,
      /^error adapters: vx-one runs over eth0 \(10.0.2.15\), but the other nodes are reached by eth1/,
    );
  });

  test('forwarding off, a FORWARD policy of DROP, and kube-proxy running', async () => {
    const { n3 } = lab;
    await n3.startKubeProxy();
    n3.sysctl('net.ipv4.ip_forward', 0);
    n3.sysctl('net.ipv6.conf.all.forwarding', 0);
    await n3.exec(['iptables', '-F', 'FORWARD']); // The CNI's rules there accept the pods' traffic.
    await n3.exec(['iptables', '-P', 'FORWARD', 'DROP']);
    const [here, elsewhere] = await Promise.all([
      doctor(n3, [SKIP_KERNEL, ALL_CIDRS]),
      doctor(lab.n2, [SKIP_KERNEL]),
    ]);
    assertFindings(
      here,
      /^error forwarding: IPv6 forwarding is off/,
      /^error forwarding: IPv4 forwarding is off, .*net.ipv4.ip_forward=1/,
      /^error firewall: chain FORWARD in .* has the policy DROP/,
      RegExp(`^warning kube-proxy: kube-proxy is running on this node \\(process ${n3.proxy.pid}\\)`),
    );
    assertFindings(elsewhere);
    await until("kube-proxy's rules", async () => /table ip kube-proxy/.test(await n3.firewall()));
    await n3.proxy.kill();
    assertFindings(
      await doctor(n3, ['--skip=kernel,forwarding,firewall']),
      /^warning kube-proxy: kube-proxy's rules are on this node/,
    );
  });

  test('an agent that does not answer', async () => {
    const report = await whileStopped.finally(() => lab.n1.proxy.child.kill('SIGCONT'));
    assertFindings(report, /^error agent: the agent does not answer \(it timed out\)/);
  });

  test("no route to a backend, and kube-proxy's rules beside veer", async (t) => {
    const { n1, a1, b1 } = lab;
    const routes = [`blackhole ${b1.ip[6]}`, `${a1.ip[4]} via 10.0.2.2`, `${b1.ip[4]} via 10.0.2.2`];
    await n1.configure(routes.map((route) => `route add ${route}`));
    await n1.exec(['iptables', '-t', 'nat', '-N', 'KUBE-SERVICES']);
    t.after(() => n1.configure(routes.map((route) => `route delete ${route}`)));
    t.after(() => n1.exec(['iptables', '-t', 'nat', '-X', 'KUBE-SERVICES']));
    assertFindings(
      await doctor(n1),
      /^error kube-proxy: kube-proxy's rules are on this node/,
      RegExp(`^error routes: no route leads to 1 backend: ${b1.ip[6]};`),
      RegExp(`^error routes: only the default route leads to ${a1.ip[4]}, which should be on this node`),
      /^warning routes: only the default route leads to the backends in 10.244.2.0\/24/,
    );
  });

  test('Services that change, or lose a frontend to another, make no map differ', async (t) => {
    const claim = (name) =>
      lab.service(name, { ports: [80], externalIPs: ['192.0.2.7'], endpoints: [lab.a1] });
    const claimants = [await claim('first'), await claim('second')];
    t.after(() => Promise.all(claimants.map((service) => service.delete())));
    await lab.settled();
    let done = false;
    const running = doctor(lab.n1).finally(() => (done = true));
    for (let turn = 0; !done; turn++) await claimants[0].setEndpoints([turn % 2 ? lab.a1 : lab.b1]);
    assertFindings(await running, /^warning services: default\/second: 192.0.2.7:80 is not served/);
  });

  test('maps that differ from what they should hold', async () => {
    await lab.settled();
    const dataplane = openPinned(lab.n1.pinDir);
    const frontends = dataplane.map('frontends');
    const keyAt = (port) => ({ address: web.clusterIP[4], port, protocol: 6 });
    const stored = layout.frontend.read(frontends.lookup(layout.frontendKey.encode(keyAt(80))), 0);
    for (const port of [80, 81]) {
      const altered = layout.frontend.encode({ ...stored, key: keyAt(port), affinitySeconds: 7 });
      frontends.update(layout.frontendKey.encode(keyAt(port)), altered);
    }
    const serviceId = serviceIdOf('default/web', { name: 'tcp-80', protocol: 'TCP', family: 'IPv4' });
    dataplane
      .map('members')
      .delete(layout.memberKey.encode({ serviceId, address: lab.b1.ip[4], port: 8080 }));
    dataplane.map('local_addresses').delete(layout.localAddressKey.encode({ address: lab.n1.ip[4] }));
    dataplane.close();
    assertFindings(
      await doctor(lab.n1),
      /^error maps: the members map lacks or has altered 1 entry of default\/web; restart the agent/,
      /^error maps: the frontends map lacks or has altered 1 entry of default\/web;/,
      /^error maps: the frontends map holds 1 entry of no Service;/,
      /^error maps: the local_addresses map lacks 192.168.50.11;/,
    );
  });

  test('with the agent down: a device and a pod without a hook', async () => {
    const { n1 } = lab;
    await n1.proxy.kill();
    const late = await lab.addPod('late', n1);
    const { ifindex } = (await n1.links()).find(({ ifname }) => ifname === n1.uplink);
    assert.ok(readdirSync(join(n1.pinDir, 'links')).includes(`tc-${ifindex}-ingress`), 'this test needs tcx');
    new PinDirectory(n1.pinDir).removeLink(`tc-${ifindex}-ingress`);
    assertFindings(
      await doctor(n1),
      /^warning agent: no agent is running/,
      /^error hooks: eth1 has no hook.*start the agent/,
      RegExp(`^warning hooks: 1 pod has no hook \\(${late.veth}\\)`),
    );
  });

  test('a restart mends hooks and maps; small tables and a wrong --devices are new findings', async () => {
    const { n1, c1 } = lab;
    await n1.restartProxy({ flags: ['--max-frontends=20', '--devices=eth1,flannel.1'] });
    await lab.service('large', { ports: [1, 2, 3, 4, 5, 6, 7, 8], endpoints: [lab.a1] });
    await n1.proxy.logged(/default\/large.*table is full/);
    assertFindings(
      await doctor(n1),
      /^error hooks: --devices leaves out flannel-v6.1/,
      /^warning tables: the frontends table holds \d+ of 18 entries; raise --max-frontends/,
      /^error services: default\/large: .* the \w+ table is full/,
    );
    assert.ok((await c1.probe(web.clusterIP[4], 80)).backend);
  });

  test('a flow table under pressure, then full, which explain knows too', async () => {
    const { n1, c1, a1, a2 } = lab;
    const flags = ['--tc-attach=clsact'];
    await n1.removeProxy();
    await n1.startVeer({ flags: [...flags, '--max-flows=32'] });
    const open = async (pod, count) => {
      for (let made = 0; made < count; made++) await pod.connect(web.clusterIP[4], 80);
    };
    const explain = async (pod) => (await n1.veer(['explain', '--from', pod.ip[4], 'default/web'])).stdout;
    await open(c1, 20);
    const most = `about 24 of them by the pod ${c1.ip[4]}`;
    assertFindings(
      await doctor(n1),
      /^warning tables: 20 of 32 places for flows are taken, .* whose share is about 24/,
    );
    await open(c1, 4);
    assertFindings(
      await doctor(n1),
      new RegExp(`^error tables: new flows of the pod ${c1.ip[4]} are dropped, .*${most}`),
    );
    assert.match(await explain(c1), /^Dropped: this client has used up its share of the flow table/);
    await assertProbeDropped(droppedByVeer(n1, 'source_limit'), c1, web.clusterIP[4], 80);
    assert.match(await explain(a1), /^Forwarded/);

    await open(a1, 6);
    assertFindings(
      await doctor(n1),
      new RegExp(`^error tables: new flows of .* and the pod ${a1.ip[4]} are dropped`),
    );
    assert.match(await explain(a1), /^Dropped: this client has used up its share/);
    await open(a2, 2);
    const [report, explained] = await Promise.all([doctor(n1), explain(a2)]);
    assertFindings(report, new RegExp(`^error tables: new flows are dropped: 32 of 32 places .*${most}`));
    assert.match(explained, /^Dropped: the flow table of this node \(n1\) is full/);
    await assertProbeDropped(droppedByVeer(n1, 'table_full'), a2, web.clusterIP[4], 80);

    const smaller = await n1.startVeer({ flags: [...flags, '--max-flows=16'], ready: false });
    await smaller.exited;
    assert.match(smaller.logs, /--max-flows is too small for what this node holds \(32 flows\)/);
    await n1.startVeer({ flags });
  });

  test('a drain, and a stale link to the API server', async (t) => {
    const { n1 } = lab;
    await n1.veer(['drain', '--timeout=1ms']);
    const rule = [
      'OUTPUT',
      '-p',
      'tcp',
      '--dport',
      controlPlane.port,
      '-j',
      'REJECT',
      '--reject-with',
      'tcp-reset',
    ];
    await n1.exec(['iptables', '-I', ...rule]);
    t.after(() => n1.exec(['iptables', '-D', ...rule]));
    // The agent's TCP acknowledgement of this change hits the rule, which resets the watch.
    await web.setEndpoints([lab.a1]);
    await until(
      'staleness',
      async () => (await n1.metric('veer_api_staleness_seconds', { resource: 'endpointslices' })) > 2,
    );
    const report = await doctor(n1, ['--skip=tables']);
    assertFindings(
      report,
      /^warning agent: veer is draining/,
      /^warning api: the agent has had no news of .*endpointslices.* for \d+ s/,
    );
    assert.match(report.unchecked.find(({ check }) => check === 'node-name').why, /cannot reach/);
  });
});
