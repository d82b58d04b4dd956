// `kubectl veer top` and `trace`, and that the nodes' commands end with the plugin.
import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { test } from 'node:test';
import { SCRATCH } from '../../lab/index.js';
import { Process } from '../../lab/process.js';
import { cluster, lab, plugin, web } from './cluster.js';

function start(t, ...args) {
  // A plugin that is killed leaves its directory.
  const env = { ...cluster.environment, TMPDIR: SCRATCH };
  const running = new Process(['kubectl-veer', ...args], { env });
  t.after(() => running.kill());
  return running;
}

const connect = (client) => client.probe(web.spec.clusterIP, 80);
const jsonLines = ({ logs }) => (logs.match(/^\{.*\}(?=\n)/gm) ?? []).map((line) => JSON.parse(line));
const PATIENT = { timeout: 60_000 };

/** The nodes on which one of the plugin's commands runs. */
async function busyNodes() {
  const isBusy = async (kubelet) =>
    (await kubelet.exec(['sh', '-c', "grep -qs 'until-input-end[s]' /proc/[0-9]*/cmdline"], { check: false }))
      .code === 0;
  const busy = await Promise.all(cluster.kubelets.map(isBusy));
  return cluster.kubelets.filter((_, index) => busy[index]).map(({ node }) => node.name);
}

const allEnded = () =>
  cluster.until("the nodes' commands to end", async () => (await busyNodes()).length === 0);

export function streamCases() {
  test('top sums a Service over the nodes, and ends on them when the plugin is killed', async (t) => {
    const top = start(t, 'top', 'deploy/web', '--interval=200ms', '--output=json');
    const total = () => jsonLines(top).at(-1)?.services[0].total.connections;
    const before = await top.until('a sample', total, PATIENT);
    for (const client of [lab.c1, lab.c2, lab.c2]) await connect(client);
    await top.until('three more connections', () => total() === before + 3, PATIENT);
    const { nodes, services } = jsonLines(top).at(-1);
    assert.deepEqual([nodes, services.map(({ service }) => service)], [['n1', 'n2'], ['default/web']]);
    assert.deepEqual(await busyNodes(), ['n1', 'n2']);
    await top.kill();
    await allEnded();
    const isGone = () =>
      !readdirSync(cluster.environment.TMPDIR).some((name) => name.startsWith('kubectl-veer-'));
    await cluster.until("the plugin's directory to go", isGone);
  });

  test("top carries each node's refusals, by Service and by backend", async (t) => {
    const wrong = await cluster.api.create({
      ...{ apiVersion: 'v1', kind: 'Service', metadata: { namespace: 'default', name: 'wrong-port' } },
      spec: { selector: web.spec.selector, ports: [{ port: 80, targetPort: 8099 }] },
    });
    t.after(() => cluster.api.delete(wrong));
    const top = start(
      t,
      'top',
      '--namespace=default',
      '--interval=200ms',
      '--sort=failures',
      '--output=json',
    );
    const failing = async () => {
      await Promise.all([lab.c1, lab.c2].map((client) => client.probe(wrong.spec.clusterIP, 80)));
      return jsonLines(top).find(({ backends }) => backends.length === 4);
    };
    const { services, backends } = await top.until('both backends to fail both nodes', failing, {
      ...PATIENT,
      interval: 100,
    });
    assert.deepEqual(
      backends.map(({ service, calledFrom, evidence }) => [service, calledFrom, evidence.failing]),
      ['n1', 'n2', 'n1', 'n2'].map((node) => ['default/wrong-port', node, 'refused']),
    );
    // A backend is failing from its third refusal. The Service's count is read a moment before the backends'.
    assert.deepEqual([services[0].service, services[0].total.refused >= 4 * 2], ['default/wrong-port', true]);
    assert.equal((await top.stop('SIGINT')).code, 0);
    await allEnded();
  });

  test("trace names each line's node, is refused where another runs, and ends at Ctrl-C", async (t) => {
    const first = start(t, 'trace', 'web', '--nodes=n1');
    await first.logged(/^Tracing on n1\./m, PATIENT);
    const second = start(t, 'trace', '--port=80', '--count=1', '--output=json');
    await second.logged(/^Tracing on n2\./m, PATIENT);
    assert.match(
      second.logs,
      /^veer: n1: another "veer trace" is running on this node; end that one first$/m,
    );
    await Promise.all([lab.c1, lab.c2].map(connect));

    assert.equal((await second.exited).code, 1);
    assert.deepEqual(
      jsonLines(second).map(({ node, source }) => [node, source.address]),
      [['n2', lab.c2.ip[4]]],
    );
    await first.logged(new RegExp(`^n1 +\\S+ +opened +default/web +TCP +${lab.c1.ip[4]}:`, 'm'), PATIENT);
    assert.equal((await first.stop('SIGINT')).code, 0);
    assert.match(first.logs, /^1 shown, 0 lost\.$/m);
    assert.deepEqual(await busyNodes(), []);
  });

  test('a trace ends on the nodes when its reader goes, and the next one runs for its --duration', async (t) => {
    const trace = start(t, 'trace');
    await trace.logged(/^Tracing on n1 and n2\./m, PATIENT);
    trace.child.stdout.destroy();
    await connect(lab.c1);
    assert.equal((await trace.exited).code, 0);
    await allEnded();
    const { code, stderr } = await plugin('trace', '--nodes=n1', '--duration=100ms', '--port=9');
    assert.deepEqual([code, stderr], [0, 'Tracing on n1. Press Ctrl-C to end.\n0 shown, 0 lost.\n']);
  });
}
