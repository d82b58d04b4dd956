// `kubectl veer explain`: which node it asks, and what it takes names for. test/unit/plugin-names.test.js has more names.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { SCRATCH } from '../../lab/index.js';
import { nameOf } from '../../lab/kubelet-lab.js';
import { WEB } from '../../support/workloads.js';
import { cluster, lab, plugin, pluginJson, web } from './cluster.js';

export function explainCases() {
  test("a pod's name picks its node and address, and a DNS name the Service", async () => {
    const [, pod] = await cluster.pods(WEB);
    const { json } = await pluginJson('explain', '--from', nameOf(pod), 'web.default.svc.cluster.local.:80');
    assert.deepEqual(
      [json.node, json.source.address, json.destination.address, json.outcome, json.backendCount],
      [pod.spec.nodeName, pod.status.podIP, web.spec.clusterIP, 'translate', 2],
    );
  });

  test("a pod's address picks its node, and a Deployment stands for its Service", async () => {
    const [pod] = await cluster.pods(WEB);
    const { code, stdout, stderr } = await plugin('explain', '--from', pod.status.podIP, 'deploy/web');
    assert.equal(
      stderr,
      `From the pod default/${nameOf(pod)}, on ${pod.spec.nodeName}.\n` +
        'The Service default/web selects the deployment default/web.\n',
    );
    assert.match(stdout, /^Forwarded.*default\/web/);
    assert.equal(code, 0);
  });

  test("a pod's address of the second family picks its node too", async () => {
    const [pod] = await cluster.pods(WEB);
    const { json, stderr } = await pluginJson(
      'explain',
      '--from',
      pod.status.podIPs[1].ip,
      `[${lab.n1.ip[6]}]:9`,
    );
    assert.equal(stderr, `From the pod default/${nameOf(pod)}, on ${pod.spec.nodeName}.\n`);
    assert.deepEqual([json.node, json.outcome], [pod.spec.nodeName, 'pass']);
  });

  test("an outside client's packet is explained by the node that has the destination", async () => {
    const to = `${lab.n2.ip[4]}:${web.spec.ports[0].nodePort}`;
    const { json } = await pluginJson('explain', '--from', lab.ext.ip[4], to);
    assert.deepEqual([json.node, json.source.class, json.frontend.kind], ['n2', 'outside', 'nodePort']);
  });

  test("names are in the context's namespace, and a host-network pod stands for its node", async () => {
    const kubeconfig = join(SCRATCH, 'system-context');
    writeFileSync(
      kubeconfig,
      await cluster.kubectl(['config', 'view', '--raw', '--flatten', '--output=json']).then((text) => {
        const config = JSON.parse(text);
        config.contexts[0].context.namespace = 'kube-system';
        return JSON.stringify(config);
      }),
    );
    const query = ['--from=ds/veer', '--node=n2', 'web.default', `--kubeconfig=${kubeconfig}`];
    const { json, stderr } = await pluginJson('explain', ...query);
    assert.match(stderr, /^From the pod kube-system\/veer-\w+, which uses the network of n2\.$/m);
    assert.deepEqual([json.node, json.source.class], ['n2', 'node']);
  });

  test("the node's own error comes back with its name", async () => {
    const { code, stderr } = await plugin('explain', '--from=node/n1', 'web:81');
    assert.equal(
      stderr,
      'veer: n1: default/web has no such port; name one of 80/tcp, as in default/web:80/tcp\n',
    );
    assert.equal(code, 1);
  });
}
