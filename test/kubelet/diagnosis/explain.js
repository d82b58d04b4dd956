// `kubectl veer explain`: which node it asks, and what it takes names for.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { nameOf } from '../../lab/kubelet-lab.js';
import { WEB } from '../../support/workloads.js';
import { cluster, pluginJson, web } from './cluster.js';

export function explainCases() {
  test("a pod's name picks its node and address, and a DNS name the Service", async () => {
    const [, pod] = await cluster.pods(WEB);
    const { json } = await pluginJson('explain', '--from', nameOf(pod), 'web.default.svc.cluster.local.:80');
    assert.deepEqual(
      [json.node, json.source.address, json.destination.address, json.outcome, json.backendCount],
      [pod.spec.nodeName, pod.status.podIP, web.spec.clusterIP, 'translate', 2],
    );
  });
}
