// Renders the Helm chart, and checks the objects and the agent's settings that its values give.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { parse, parseAllDocuments } from 'yaml';
import { loadSettings } from '../../dist/config/load.js';
import { packageVersion } from '../../dist/support/version.js';
import { exec } from '../lab/process.js';
import { REPOSITORY, tool } from '../lab/tools.js';

const deploy = (name) => join(REPOSITORY, 'deploy', name);
const readYaml = (name) => parse(readFileSync(deploy(name), 'utf8'));

async function render(values) {
  const command = [tool('helm'), 'template', 'veer', deploy('chart'), '--kube-version=1.34.0', '--values=-'];
  const { stdout } = await exec(command, { input: JSON.stringify(values) });
  const objects = parseAllDocuments(stdout).map((document) => document.toJS());
  const find = (kind) => objects.find((object) => object?.kind === kind && object.metadata.name === 'veer');
  const pod = find('DaemonSet').spec.template;
  return { objects, find, pod, agent: pod.spec.containers[0] };
}

async function settingsOf({ args }) {
  const flags = args.map((argument) =>
    argument
      .replace('$(NODE_NAME)', 'n1')
      .match(/^--(.+?)=(.*)/)
      .slice(1),
  );
  return (await loadSettings(new Map(flags))).settings;
}

test('the schema and the plain manifests are those that the sources give', () =>
  exec([process.execPath, join(REPOSITORY, 'scripts/generate-deploy.js'), '--check']));

test("the chart has the package's version", () => {
  const { version, appVersion } = readYaml('chart/Chart.yaml');
  assert.deepEqual([version, appVersion], [packageVersion(), packageVersion()]);
});

test('flags of every shape reach the agent as they were written', async () => {
  const { agent } = await render({
    flags: {
      'api-servers': ['https://a.example:6443', 'https://b.example:6443'],
      devices: ['ens*'],
      'max-flows': 2_000_000,
      'iptables-localhost-nodeports': false,
      'udp-idle-timeout': '45s',
      'oom-score-adj': 0,
      xdp: 'off',
    },
    metrics: { address: '::', port: 9000 },
    extraArgs: ['--log-level=debug'],
  });
  const settings = await settingsOf(agent);
  const expected = {
    devices: ['ens*'],
    maxFlows: 2_000_000,
    localhostNodePorts: false,
    udpIdleTimeoutMs: 45_000,
    oomScoreAdj: 0,
    xdp: 'off',
    logLevel: 'debug',
    metricsBindAddress: { host: '::', port: 9000 },
  };
  for (const [key, value] of Object.entries(expected)) assert.deepEqual(settings[key], value, key);
  assert.equal(settings.apiServers.length, 2);
});

for (const [values, message] of [
  [{ flags: { xpd: 'auto' } }, /xpd/],
  [{ flags: { xdp: false } }, /xdp/],
  [{ flags: { 'max-flows': 0 } }, /max-flows/],
  [{ flags: { 'pin-dir': '/tmp/veer' } }, /pin-dir/],
  [{ drainTimeout: '10' }, /drainTimeout/],
  [{ metrics: { podMonitor: { enabled: true } } }, /set metrics.address/],
]) {
  test(`${JSON.stringify(values)} is refused`, () => assert.rejects(render(values), message));
}

test('without socket hooks no cgroup is mounted', async () => {
  const { pod, agent } = await render({ ...readYaml('kind/values.yaml'), socketHooks: { enabled: false } });
  assert.deepEqual(
    pod.spec.volumes.map(({ name }) => name),
    ['bpffs', 'netfilter-sysctls'],
  );
  assert.equal((await settingsOf(agent)).cgroupRoot, undefined);
});

for (const [values, agentGets, removerGets] of [
  [{}, ['SYS_ADMIN'], []],
  [{ grantSysAdmin: false }, [], []],
  [{ extraCapabilities: ['SYS_RESOURCE'] }, ['SYS_ADMIN', 'SYS_RESOURCE'], ['SYS_RESOURCE']],
  [{ extraCapabilities: ['SYS_ADMIN'] }, ['SYS_ADMIN'], ['SYS_ADMIN']],
]) {
  test(`the capabilities with ${JSON.stringify(values)}`, async () => {
    const { objects, agent } = await render(values);
    const remover = objects.find((object) => object?.metadata.name === 'veer-remover').spec.template.spec;
    for (const [{ securityContext }, more] of [
      [agent, agentGets],
      ...remover.initContainers.map((container) => [container, removerGets]),
    ]) {
      assert.deepEqual(securityContext.capabilities.add, ['BPF', 'NET_ADMIN', 'PERFMON', ...more]);
      assert.equal(securityContext.allowPrivilegeEscalation, more.includes('SYS_ADMIN'));
    }
  });
}

test('conntrack is tuned with no privileged container, unless tuneConntrack is off', async () => {
  const tuning = async (values) => {
    const { pod, agent } = await render({ flags: { 'api-servers': 'https://a.example' }, ...values });
    assert.equal(pod.spec.initContainers, undefined);
    const settings = await settingsOf(agent);
    return [
      pod.spec.volumes.some(({ hostPath }) => hostPath?.path.startsWith('/proc')),
      settings.conntrackMaxPerCore,
      settings.conntrackTcpEstablishedMs,
      settings.conntrackTcpCloseWaitMs,
    ];
  };
  assert.deepEqual(await tuning({}), [true, 32768, 86_400_000, 3_600_000]);
  assert.deepEqual(await tuning({ tuneConntrack: false }), [false, 0, 0, 0]);
});

test("a trial keeps off kube-proxy's ports", async () => {
  const { agent } = await render(readYaml('migration/trial-values.yaml'));
  const { serviceProxyName, healthzBindAddress, metricsBindAddress } = await settingsOf(agent);
  assert.deepEqual(
    [serviceProxyName, healthzBindAddress.port, metricsBindAddress.port],
    ['veer', 10356, 10349],
  );
  assert.deepEqual(
    agent.ports.map(({ containerPort }) => containerPort),
    [10356, 10349],
  );
});

test("the PodMonitor selects the agent's metrics port", async () => {
  const { find, pod, agent } = await render({
    metrics: { address: '0.0.0.0', podMonitor: { enabled: true } },
  });
  const { selector, podMetricsEndpoints } = find('PodMonitor').spec;
  assert.deepEqual(selector.matchLabels, pod.metadata.labels);
  assert.equal(agent.ports.find(({ name }) => name === podMetricsEndpoints[0].port).containerPort, 10249);
});

test('the chart offers the alerts and the dashboard unchanged', async () => {
  const { find, objects } = await render({
    metrics: { rules: { enabled: true }, dashboard: { enabled: true } },
  });
  assert.deepEqual(find('PrometheusRule').spec, readYaml('chart/monitoring/alerts.yaml'));
  const { data } = objects.find((object) => object?.metadata.labels?.grafana_dashboard === '1');
  assert.deepEqual(JSON.parse(data['veer.json']), readYaml('chart/monitoring/dashboard.json'));
});
