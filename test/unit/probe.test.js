// Which backends a probe tries, how it reached them, and what the plugin makes of the ports that their pods declare.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { forwardingOf } from '../../dist/cli/probe/forwarding.js';
import { sampleBackends } from '../../dist/cli/probe/sample.js';
import { probeWithListeners } from '../../dist/plugin/probe/listeners.js';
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

const [CLIENT, PEER] = ['203.0.113.2', '192.168.0.2'];
const IN_TUNNEL = { tunnel: { kind: 'veer', destination: PEER } };
const seen = (event, packet, address, more) => ({ attempt: 0, event, packet, source: { address }, ...more });

test('the way that a request took overrules the one that was predicted', () => {
  const sent = (more) => [seen('sent', 'request', CLIENT, more)];
  assert.deepEqual(forwardingOf('direct', { fallback: 'silent_node' }, sent(IN_TUNNEL)), {
    by: 'direct',
    peer: PEER,
  });
  assert.deepEqual(forwardingOf('direct', { tunnel: { peer: PEER } }, sent()), {
    by: 'masquerade',
    fallback: 'silent_node',
  });
  assert.equal(forwardingOf('masquerade', {}, sent()), undefined);
});

test("the plugin takes a tunnelled request's source from the backend's node", async () => {
  const backend = {
    ...{ address: '10.0.2.5', node: 'n2', attempt: 0, cause: 'none', exit: { to: 'network' } },
    forwarding: { by: 'tunnel', peer: PEER, sees: CLIENT },
    observations: [
      seen('sent', 'request', CLIENT, IN_TUNNEL),
      seen('dropped', 'reply', '192.0.2.1', { drop: { by: 'veer', reason: 'probe_reply' } }),
    ],
  };
  const probe = {
    source: { arrival: 'uplink' },
    destination: { address: '192.0.2.1' },
    backends: [backend],
    backendCount: 1,
    notes: [],
  };
  // A rule there masquerades it after all.
  const heard = { observations: [seen('sent', 'request', '10.0.2.1')] };
  const lines = ['{}', JSON.stringify(heard)].values();
  const agents = {
    json: async () => probe,
    start: async () => ({ lines, expectWithin() {}, closeInput() {}, stop() {} }),
  };
  const { ok, backends } = await probeWithListeners(agents, { node: 'n1' }, [backend], 1000);
  assert.deepEqual([ok, backends[0].forwarding.sees], [true, '10.0.2.1']);
});
