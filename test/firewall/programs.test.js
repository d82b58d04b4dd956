// veer beside the real firewalld, ufw and a DNS cache, each on n1. kube-proxy meets the same expectations: see
// setting.js.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { assertPaths, BACKEND_PORT, CLUSTER_CIDR, outcomeOf, startLab } from '../lab/index.js';
import { combinations, each } from '../support/concurrency.js';
import { bothProtocols } from '../support/parity/targets.js';
import { nodeLocalDns } from '../support/firewall/fixtures/index.js';
import { PROTOCOLS } from '../support/firewall/fixtures/install.js';
import { ANALYSIS_TIME, firewallFindings } from '../support/firewall/inspect.js';
import { lookUp, startDnsmasq } from '../support/firewall/programs/dns.js';
import { startFirewalld } from '../support/firewall/programs/firewalld.js';
import { startUfw } from '../support/firewall/programs/ufw.js';
import { PROXY, UNDER_VEER } from '../support/firewall/setting.js';
import { byIptables } from '../support/firewall/droppers.js';
import { assertProbeDropped } from '../support/agent/dropped.js';

let lab;
/** A LoadBalancer Service for each of these backends. */
const services = {};

before(async () => {
  lab = await startLab({ proxy: PROXY });
  await each([lab.a1, lab.b1, lab.n1], async (backend) => {
    services[backend.name] = await lab.service(backend.name, { type: 'LoadBalancer', endpoints: [backend] });
  });
  await lab.settled();
  // IPv6 sends only a few ICMP errors a second, which would make a rejection look like a drop.
  lab.n1.sysctl('net.ipv6.icmp.ratemask', '\n');
});
after(() => lab?.close());

const clusterIP = (from, backend, reaches = backend, seenAs = undefined) => ({
  from,
  to: services[backend.name].clusterIP,
  port: 80,
  reaches,
  seenAs,
});
const balancer = (backend) => ({
  from: lab.ext,
  to: services[backend.name].loadBalancerIP,
  port: 80,
  reaches: backend,
});
const nodePort = (backend) => ({
  from: lab.ext,
  to: lab.n1.ip,
  port: services[backend.name].nodePort,
  reaches: backend,
});
const direct = (from, host, reaches = host) => ({ from, to: host.ip, port: BACKEND_PORT, reaches });

/** Waits for a change of rules, and then until veer has analysed it. */
async function change(promise) {
  const result = await promise;
  await lab.n1.rulesRead();
  return result;
}

/** The paths that n1 translates and forwards. */
function forwarded() {
  const { a1, b1, c1 } = lab;
  return [a1, b1].flatMap((backend) => [
    clusterIP(c1, backend, backend, c1.ip),
    nodePort(backend),
    balancer(backend),
  ]);
}

const droppedIn = (chain) => (path) => ({
  ...path,
  reaches: 'dropped',
  droppedBy: byIptables(lab.n1, chain),
});

/** firewalld rejects with "administratively prohibited", which a socket reports as one error in each family. */
const prohibited = (path) => [
  { ...path, to: { 4: path.to[4] }, reaches: 'unreachable' },
  { ...path, to: { 6: path.to[6] }, reaches: 'EACCES' },
];

describe('firewalld', () => {
  let firewalld;
  before(async () => (firewalld = await change(startFirewalld(lab.n1))));
  after(() => firewalld && change(firewalld.stop()));

  /** Adds runtime settings such as `port=80/tcp` for as long as `action` takes. */
  async function withSettings(settings, action, ...options) {
    const apply = (verb) =>
      change(firewalld.command(...options, ...settings.map((setting) => `--${verb}-${setting}`)));
    await apply('add');
    try {
      await action();
    } finally {
      await apply('remove');
    }
  }

  test('the default zone passes what the node translates, and rejects the rest', async () => {
    const { a1, b1, c1, c2, n1, ext } = lab;
    await assertPaths([
      ...forwarded(),
      ...[nodePort(n1), balancer(n1), clusterIP(c1, n1)],
      ...[a1, b1, n1].map((backend) => clusterIP(n1, backend)),
      ...[direct(ext, n1), direct(c1, b1), clusterIP(c2, a1), clusterIP(c2, n1)].flatMap(prohibited),
    ]);
    if (UNDER_VEER) assert.deepEqual(await firewallFindings(n1), []);
  });

  test("other nodes' pods reach a host-network backend while its port is open", async () => {
    const { c2, n1 } = lab;
    const ports = PROTOCOLS.map((protocol) => `port=${BACKEND_PORT}/${protocol}`);
    await withSettings(ports, () => assertPaths([clusterIP(c2, n1), ...forwarded()]));
    await assertPaths([...prohibited(clusterIP(c2, n1)), ...forwarded()]);
  });

  test("other nodes' pods reach a pod once the pod network is trusted", async () => {
    const { a1, c2 } = lab;
    const sources = Object.values(CLUSTER_CIDR).map((cidr) => `source=${cidr}`);
    await withSettings(
      sources,
      () => assertPaths([clusterIP(c2, a1, a1, c2.ip), ...forwarded()]),
      '--zone=trusted',
    );
  });

  test('rich rules judge what the node has not translated, and take no node port from its Service', async () => {
    const { a1, b1, c2, n1, n3, ext } = lab;
    const rules = combinations(lab.families, PROTOCOLS).flatMap(([family, protocol]) =>
      [
        `source address=${n3.ip[family]} port port=${BACKEND_PORT} protocol=${protocol} accept`,
        `source address=${ext.ip[family]} port port=1-65535 protocol=${protocol} drop`,
        `forward-port port=${services.a1.nodePort} protocol=${protocol} to-port=${BACKEND_PORT}`,
      ].map((rule) => `rich-rule=rule family=ipv${family} ${rule}`),
    );
    await withSettings(rules, () =>
      assertPaths([
        ...[clusterIP(n3, n1), ...prohibited(clusterIP(c2, n1))],
        ...[direct(ext, n1, 'dropped'), nodePort(a1), nodePort(b1), nodePort(n1)],
      ]),
    );
  });

  test('a reload breaks no open connection', async () => {
    const paths = [...forwarded(), nodePort(lab.n1), clusterIP(lab.n1, lab.b1)];
    const flows = await each(
      combinations(paths, lab.families, PROTOCOLS),
      async ([path, family, protocol]) => ({
        label: `${path.from.name} to ${path.to[family]} ${protocol}/${path.port}`,
        backend: path.reaches.name,
        connection: await path.from.connect(path.to[family], path.port, { protocol, timeout: 10_000 }),
      }),
    );
    let isOver = false;
    const reload = change(firewalld.command('--reload')).finally(() => (isOver = true));
    const talk = async ({ label, backend, connection }) => {
      for (let isLast = false; !isLast; await sleep(20)) {
        isLast = isOver;
        assert.equal(outcomeOf(await connection.check()), backend, `${label} broke`);
      }
      await connection.close();
    };
    await Promise.all([reload, each(flows, talk)]);
    await assertPaths([...paths, ...prohibited(direct(lab.ext, lab.n1))]);
  });
});

describe('ufw', () => {
  let ufw;
  before(async () => (ufw = await change(startUfw(lab.n1))));
  after(() => ufw && change(ufw.stop()));

  test("by default it drops what the node forwards or receives, but not the node's own flows", async () => {
    const { a1, b1, c1, n1 } = lab;
    await assertPaths([
      ...forwarded().map(droppedIn('FORWARD')),
      ...[nodePort(n1), clusterIP(c1, n1)].map(droppedIn('INPUT')),
      ...[a1, b1, n1].map((backend) => clusterIP(n1, backend)),
    ]);
  });

  test("a rule for the backends' port opens their Services, and one for a node port does not", async () => {
    const { c1, n1 } = lab;
    await change(ufw.command('allow', services.n1.nodePort));
    await assertPaths([nodePort(n1)].map(droppedIn('INPUT')));
    const rules = [
      ['allow', BACKEND_PORT],
      ['route', 'allow', 'to', 'any', 'port', BACKEND_PORT],
    ];
    for (const rule of rules) await change(ufw.command(...rule));
    await assertPaths([...forwarded(), nodePort(n1), clusterIP(c1, n1)]);
    await ufw.command('route', 'delete', ...rules[1].slice(1));
    await change(ufw.command('delete', ...rules[0]));
    await assertPaths(forwarded().map(droppedIn('FORWARD')));
  });

  if (!UNDER_VEER) return;

  const aboutForward = async (args) =>
    (await firewallFindings(lab.n1, args)).filter(({ problem }) =>
      /chain FORWARD in \S+ ip6? filter/.test(problem),
    );

  /** The iptables commands that doctor gives. */
  function commandsIn(errors) {
    const text = errors.map(({ problem, fix }) => `${problem}; ${fix}`).join('\n');
    assert.ok(errors.length > 0, 'doctor reported no error');
    const commands = text.match(/\bip6?tables\S* -[^"]*-j ACCEPT/g) ?? [];
    assert.ok(commands.length > 0, `doctor names no rule to add:\n${text}`);
    return commands;
  }

  /** Calls `ask` with the arguments that doctor needs on a node without veer. */
  async function beforeInstallation(ask) {
    await lab.n1.removeProxy();
    try {
      return await ask([
        `--kubeconfig=${lab.kubeconfig}`,
        '--hostname-override=n1',
        `--cluster-cidr=${Object.values(CLUSTER_CIDR)}`,
      ]);
    } finally {
      await lab.useProxy('veer', { nodes: [lab.n1] });
    }
  }

  test('doctor names the rule that passes Services, also before veer is installed', async () => {
    const { n1 } = lab;
    const commands = commandsIn(await aboutForward());
    assert.deepEqual(commandsIn(await beforeInstallation(aboutForward)), commands);
    await change(n1.exec(['sh', '-ec', commands.join('\n')]));
    await assertPaths(forwarded());
    assert.deepEqual(await aboutForward(), []);
  });

  test('doctor names the rule that opens a health-check node port, and accepts a narrower one', async () => {
    const { a1, n1, ext } = lab;
    const spec = { type: 'LoadBalancer', externalTrafficPolicy: 'Local', endpoints: [a1] };
    const [first, second] = await each(['first', 'second'], (name) => lab.service(name, spec));
    await lab.settled();
    const aboutChecks = async (args) =>
      (await firewallFindings(n1, args)).filter(({ problem }) => /health checks/.test(problem));
    await each(lab.families, (family) =>
      assertProbeDropped(byIptables(n1, 'INPUT'), ext, n1.ip[family], first.healthCheckNodePort),
    );
    const errors = await aboutChecks();
    assert.deepEqual(
      errors.map(({ severity, problem }) => [severity, problem.match(/IPv\d|default\/\w+/g)].join()),
      ['error,IPv4,default/first,default/second', 'error,IPv6,default/first,default/second'],
    );
    assert.deepEqual(await beforeInstallation(aboutChecks), errors);

    for (const source of Object.values(ext.ip))
      await change(ufw.command('allow', 'from', source, 'to', 'any', 'port', second.healthCheckNodePort));
    const commands = commandsIn(await aboutChecks());
    assert.ok(commands.every((command) => command.includes(`--dports ${first.healthCheckNodePort} `)));
    await change(n1.exec(['sh', '-ec', commands.join('\n')]));
    for (const [{ healthCheckNodePort }, family] of combinations([first, second], lab.families))
      assert.equal((await ext.get(n1.ip[family], healthCheckNodePort)).status, 200);
    assert.deepEqual(await aboutChecks(), []);
    await each([first, second], (service) => service.delete());
  });
});

test("a cache bound as NodeLocal's answers on the DNS Service's address, and the Service does once it is gone", async () => {
  const { b2, c1, c2, n1, families } = lab;
  const addressesOf = (ip) => Object.values(ip);
  const records = { 'who.test': 'the Service', 'web.test': 'a record of the Service' };
  await startDnsmasq(b2, { addresses: addressesOf(b2.ip), records });
  const [dns, upstream] = await each(['kube-dns', 'kube-dns-upstream'], (name) =>
    lab.service(name, { ports: bothProtocols(53, 53), endpoints: [b2] }),
  );
  await lab.settled();

  async function assertAnswers(clients, name, expected) {
    for (const [client, family, protocol] of combinations(clients, families, PROTOCOLS)) {
      const answer = await lookUp(client, dns.clusterIP[family], name, { protocol });
      assert.equal(
        answer,
        expected,
        `${client.name}, ${protocol} over IPv${family}: ${answer}, not ${expected}`,
      );
    }
  }

  async function listen(addresses) {
    const options = {
      addresses,
      records: { 'who.test': 'the cache' },
      upstream: addressesOf(upstream.clusterIP),
    };
    const cache = await startDnsmasq(n1, options);
    return () => cache.stop();
  }

  await assertAnswers([c1, n1], 'who.test', 'the Service');
  const cache = await nodeLocalDns(n1, { clusterIP: dns.clusterIP, listen });
  // The cache also changes the node's addresses, and no call waits for the agent to follow those.
  await sleep(ANALYSIS_TIME.nftables);
  await assertAnswers([c1, n1], 'who.test', 'the cache');
  await assertAnswers([c1, n1], 'web.test', records['web.test']);
  await assertAnswers([c2], 'who.test', 'the Service');
  await cache.remove();
  await sleep(ANALYSIS_TIME.nftables);
  await assertAnswers([c1, n1], 'who.test', 'the Service');
});
