// Which backends a probe tries, and what the plugin makes of the ports that their pods declare.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { sampleBackends } from '../../dist/cli/probe/sample.js';
import { withPorts } from '../../dist/plugin/probe/ports.js';

const on = (node, count, failing) =>
  Array.from({ length: count }, (_, index) => ({ address: `${node}-${index}`, node, evidence: { failing } }));

test('a sample has every node, and failing backends in up to half of its places', () => {
  const healthy = [...on('n1', 100), ...on('n2', 1), ...on('n3', 1)];
  const nodesIn = (backends, count) => sampleBackends(backends, count).map(({ node }) => node);
  assert.deepEqual(nodesIn(healthy, 3), ['n1', 'n2', 'n3']);
  assert.deepEqual(nodesIn([...healthy, ...on('n4', 50, 'refused')], 6).slice(0, 3), ['n1', 'n2', 'n3']);
  const one = { address: 'bad', node: 'n1', evidence: { failing: 'refused' } };
  assert.ok(sampleBackends([...healthy, one], 2).includes(one));
});

test('the target port is not blamed if the pods declare it', async () => {
  const causeWith = async (declared) => {
    const api = {
      find: async (path) =>
        path.includes('/pods/') ? { spec: { containers: [{ ports: [declared] }] } } : {},
      list: async () => [
        { endpoints: [{ addresses: ['10.0.0.1'], targetRef: { kind: 'Pod', name: 'web' } }] },
      ],
    };
    const backends = [{ address: '10.0.0.1', port: 8080, cause: 'target_port' }];
    const probe = {
      service: 'shop/web',
      destination: { protocol: 'TCP' },
      backends,
      notes: [],
      fix: 'targetPort',
    };
    const {
      backends: [{ cause }],
      fix,
    } = await withPorts(api, probe);
    return [cause, /localhost|targetPort/.exec(fix)[0]];
  };
  assert.deepEqual(await causeWith({ containerPort: 8080, protocol: 'TCP' }), ['not_listening', 'localhost']);
  assert.deepEqual(await causeWith({ containerPort: 8080, protocol: 'UDP' }), ['target_port', 'targetPort']);
  assert.deepEqual(await causeWith({ containerPort: 80, protocol: 'TCP' }), ['target_port', 'targetPort']);
});
