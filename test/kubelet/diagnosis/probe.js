// `kubectl veer probe`: what the backend's node and the API server add to a node's own probe.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { nameOf } from '../../lab/kubelet-lab.js';
import { WEB } from '../../support/workloads.js';
import { cluster, lab, plugin, pluginJson } from './cluster.js';
import { addRules, dropOnTheWire } from './probe-faults.js';

export function probeCases() {
  let pair;
  before(async () => {
    pair = await lab.service('pair', { endpoints: [lab.a1, lab.b1] });
    for (const ip of Object.values(pair.clusterIP))
      await cluster.until('n1 to serve it', async () => (await lab.c1.probe(ip, 80)).backend);
  });
  after(() => pair?.delete());

  /** Probes from a pod on n1, expects only the backend on n2 to fail, and gives its result. */
  async function farBackend(family = 4) {
    const { code, json } = await pluginJson('probe', '--from', lab.c1.ip[family], 'pair:80/tcp');
    const on = (node) => json.backends.find((backend) => backend.node === node);
    assert.deepEqual([code, json.ok, on('n1').cause], [1, false, 'none'], JSON.stringify(json));
    return { ...on('n2'), notes: json.notes };
  }

  test('every backend of a healthy Service answers a Deployment', async () => {
    const { code, json } = await pluginJson('probe', '--from', 'deploy/web', 'web');
    const addresses = (await cluster.pods(WEB)).map(({ status }) => status.podIP);
    assert.deepEqual([code, json.ok, json.notes], [0, true, []], JSON.stringify(json));
    assert.deepEqual(
      json.backends.map(({ address, result }) => [address, result]).sort(),
      addresses.map((address) => [address, 'answered']).sort(),
    );
  });

  test("a request never arrives if the overlay's port is blocked between the nodes", async (t) => {
    await dropOnTheWire(t, [lab.n1, lab.n2]);
    const { cause, message, fix } = await farBackend();
    assert.equal(cause, 'never_arrived');
    assert.match(message, /never arrived on n2/);
    assert.match(`${message} ${fix}`, /8472/);
  });

  test('a drop on the far node is named with its chain', async (t) => {
    const rule = `ip6 daddr ${lab.b1.ip[6]} tcp dport 8080 drop`;
    await addRules(t, lab.n2, 'inet', `chain guard { type filter hook forward priority 0; ${rule}; }`);
    const { cause, on, message } = await farBackend(6);
    assert.deepEqual([cause, on], ['dropped', 'n2']);
    assert.match(message, /guard/);
  });

  test('a reply is lost if the overlay is blocked on the way back', async (t) => {
    await dropOnTheWire(t, [lab.n2]);
    assert.equal((await farBackend()).cause, 'reply_lost');
  });

  test('a backend whose kubelet cannot be reached only costs the detail', async (t) => {
    await dropOnTheWire(t, [lab.n1]);
    await addRules(
      t,
      lab.n2,
      'inet',
      'chain kubelet { type filter hook input priority 0; tcp dport 10250 drop; }',
    );
    const { cause, fix, notes } = await farBackend();
    assert.equal(cause, 'left_unanswered');
    assert.match(fix, /^check that n2 is up, .*; otherwise allow UDP port 8472/);
    assert.match(notes.join('\n'), /Could not listen on n2: no answer in/);
  });

  test('--backend picks a backend, and one on a node without an agent gets a note', async (t) => {
    const ports = [{ port: 80, targetPort: 9 }];
    const closed = await lab.service('closed', { ipFamilies: ['IPv4'], ports, endpoints: [lab.n1, lab.n3] });
    t.after(() => closed.delete());
    const args = ['probe', '--from=node/n2', `--backend=${lab.n3.ip[4]}`, 'closed', '--output=json'];
    const { backends, notes } = await cluster.until('n2 to have the backends', async () => {
      const json = JSON.parse((await plugin(...args)).stdout);
      return json.backends.length > 0 && json;
    });
    assert.deepEqual(
      backends.map(({ node, result }) => [node, result]),
      [['n3', 'refused']],
    );
    assert.deepEqual(notes, ['Could not listen on n3: the Node is gone.']);
  });

  test('a wrong target port is shown with the pods behind it', async (t) => {
    const wrong = await cluster.api.create({
      ...{ apiVersion: 'v1', kind: 'Service', metadata: { name: 'wrong', namespace: 'default' } },
      spec: { selector: { app: 'web' }, ports: [{ port: 80, targetPort: 9090 }] },
    });
    t.after(() => cluster.api.delete(wrong));
    const { stdout } = await cluster.until(
      'n1 to have the backends',
      async () => {
        const result = await plugin('probe', '--from', 'node/n1', 'wrong');
        return /is the pod[^]*is the pod/.test(result.stdout) && result.code === 1 && result;
      },
      { interval: 1000 },
    );
    assert.match(stdout, /Port 80 of default\/wrong has the targetPort 9090\./);
    for (const pod of await cluster.pods(WEB))
      assert.ok(
        stdout.includes(
          `${pod.status.podIP} is the pod default/${nameOf(pod)}, which declares 8080/TCP (http).`,
        ),
        stdout,
      );

    await cluster.api.patch(wrong, { spec: { ports: [{ port: 80, targetPort: 'htp' }] } });
    const { stdout: misnamed } = await cluster.until(
      'n1 to have no backend',
      async () => {
        const result = await plugin('probe', '--from', 'node/n1', 'wrong');
        return /^Refused[^]*is the pod/.test(result.stdout) && result;
      },
      { interval: 1000 },
    );
    assert.match(
      misnamed,
      /Fix: set the Service's targetPort [^]*has the targetPort htp\.[^]*declares 8080\/TCP \(http\)/,
    );
  });
}
