// The forwarding of a Service: its annotation, its map entries, the peers, and `veer explain -f`.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { describe as sentences } from '../../dist/cli/explain/sentences.js';
import { parseSnapshot } from '../../dist/cli/explain/snapshot.js';
import { compileService } from '../../dist/compile/compile.js';
import { nodeIdOf } from '../../dist/compile/ids.js';
import { compilePeers } from '../../dist/compile/peers.js';
import { readRow } from '../../dist/compile/rows.js';
import { loadSettings } from '../../dist/config/load.js';
import { serviceFromJson, sliceFromJson } from '../../dist/kube/json.js';
import { BackendFlag, Forwarding, frontend, member } from '../../dist/layout/layout.generated.js';
import { planService } from '../../dist/model/service.js';
import * as objects from '../lab/objects.js';

const CONTEXT = { nodeName: 'here', zone: '', nodeAddresses: [], apiServers: [], serviceCidrs: [] };
const names = (count) => Array.from({ length: count }, (_, at) => `node-${at}`);

function objectsOf(annotation, { endpoints = [], protocol = 'TCP', ...spec } = {}) {
  const ports = [{ port: 80, targetPort: 8080, nodePort: 30080, protocol }];
  const annotations = annotation === undefined ? {} : { 'veer.io/forwarding': annotation };
  return [
    objects.service('web', { type: 'NodePort', clusterIP: '10.96.0.10', ports, annotations, ...spec }),
    objects.endpointSlice('web', { endpoints, family: 4, ports: objects.slicePorts(ports) }),
  ];
}

function plan(annotation, { flag, ...options } = {}) {
  const [service, slice] = objectsOf(annotation, options);
  return planService(serviceFromJson(service), [sliceFromJson(slice)], { ...CONTEXT, forwarding: flag });
}

describe('the forwarding of a port', () => {
  const table = [
    [undefined, {}, 'masquerade'],
    [undefined, { flag: 'direct' }, 'direct'],
    [' Tunnel\n', {}, 'tunnel'],
    ['masquerade', { flag: 'tunnel' }, 'masquerade'],
    ['direct', { protocol: 'UDP' }, 'direct'],
    ['direct', { protocol: 'SCTP' }, 'masquerade'],
    ['direct', { externalTrafficPolicy: 'Local' }, 'masquerade'],
    ['direct', { internalTrafficPolicy: 'Local' }, 'direct'],
    ['direct', { type: 'ClusterIP', ports: [80] }, 'masquerade'],
    ['direct', { type: 'ClusterIP', ports: [80], externalIPs: ['198.51.100.1'] }, 'direct'],
  ];
  for (const [annotation, options, expected] of table) {
    test(`${JSON.stringify([annotation, options])} is ${expected}`, () => {
      const { ports, problems } = plan(annotation, options);
      assert.deepEqual([ports[0].forwarding, problems], [expected, []]);
    });
  }

  test('a bad value is reported, and leaves the flag in force', () => {
    const { ports, problems } = plan('dsr', { flag: 'tunnel' });
    assert.equal(ports[0].forwarding, 'tunnel');
    assert.match(problems[0].message, /"dsr" is ignored; give masquerade, tunnel, direct/);
  });
});

describe('the map entries', () => {
  const remote = names(20).map((nodeName, at) => ({ address: `10.0.1.${10 + at}`, nodeName }));
  const endpoints = [{ address: '10.0.0.1', nodeName: 'here' }, '10.0.0.2', ...remote];
  const compile = (annotation) =>
    compileService('default/web', plan(annotation, { endpoints, externalIPs: ['198.51.100.1'] }));
  const flagsOf = ({ members }) => members.map((row) => readRow(member, row).flags);

  test('only external frontends have the forwarding', () => {
    const { MASQUERADE, DIRECT } = Forwarding;
    assert.deepEqual(
      compile('direct').frontends.map((row) => readRow(frontend, row).forwarding),
      [MASQUERADE, DIRECT, DIRECT, MASQUERADE],
    );
  });

  test("a member on a named, other node has that node's id above its flags", () => {
    const [plain, tunnelled] = [flagsOf(compile()), flagsOf(compile('tunnel'))];
    assert.ok(tunnelled.some((flags) => flags >= 2 ** 31));
    assert.deepEqual(
      tunnelled.map((flags) => flags >>> 3),
      [0, 0, ...names(20).map(nodeIdOf)],
    );
    assert.deepEqual(
      tunnelled.map((flags) => flags & 7),
      plain,
    );
    assert.equal(plain.at(-1), BackendFlag.IN_CLUSTER_SET);
  });
});

describe('the peers', () => {
  const node = (name, IPv4, fields) => ({ name, uid: `uid-${name}`, createdAt: 1, IPv4, ...fields });
  const self = node('here', '192.0.2.1');

  test('both ends of a pair get the same token, and other pairs another', () => {
    const all = [self, node('a', '192.0.2.2', { IPv6: 'fd00::2' }), node('b', '192.0.2.3')];
    const [a4, a6, b] = compilePeers(self, all).peers;
    const here = compilePeers(all[1], all).peers.find(({ name }) => name === 'here');
    assert.deepEqual([a6.address, a6.token, here.token], ['fd00::2', a4.token, a4.token]);
    assert.notEqual(b.token, a4.token);
  });

  test('an address of two Nodes goes to the newer, and never to another than this node', () => {
    const others = [node('old', '192.0.2.2'), node('young', '192.0.2.2', { createdAt: 2 })];
    const { peers, whyUnreachable } = compilePeers(self, [...others, node('copy', self.IPv4)]);
    assert.deepEqual(
      peers.map(({ name }) => name),
      ['young'],
    );
    assert.equal(whyUnreachable('young', 'IPv4'), undefined);
    assert.match(whyUnreachable('young', 'IPv6'), /no IPv6 address/);
    assert.match(whyUnreachable('old', 'IPv4'), /Node young has its address/);
    assert.match(whyUnreachable('copy', 'IPv4'), /Node here has its address/);
    assert.match(whyUnreachable('gone', 'IPv4'), /no such Node/);
  });

  test('two names with one id stay peers, but no member names either', () => {
    const [one, other] = ['node-19686', 'node-50440'];
    assert.equal(nodeIdOf(one), nodeIdOf(other));
    const { peers, whyUnreachable } = compilePeers(self, [node(one, '192.0.2.2'), node(other, '192.0.2.3')]);
    assert.deepEqual(
      peers.map(({ id }) => id),
      [undefined, undefined],
    );
    assert.match(whyUnreachable(one, 'IPv4'), new RegExp(`same hash as Node ${other}`));
  });

  test('Nodes beyond the size of the map are left out, and say so', () => {
    const { peers, whyUnreachable } = compilePeers(self, [node('a', '192.0.2.2'), node('b', '192.0.2.3')], 1);
    assert.equal(peers.length, 1);
    assert.match(whyUnreachable('b', 'IPv4'), /at most 1 addresses/);
  });
});

describe('explain -f', () => {
  async function ask(from, annotation, flags = {}) {
    const endpoints = ['n1', 'n2', undefined].map((nodeName, at) => ({
      address: `10.244.${at + 1}.10`,
      nodeName,
    }));
    const nodes = [1, 2].map((at) =>
      objects.node(`n${at}`, { addresses: [`192.0.2.${at}`], podCIDRs: [`10.244.${at}.0/24`] }),
    );
    const snapshot = parseSnapshot(JSON.stringify([...objectsOf(annotation, { endpoints }), ...nodes]), 'f');
    const { settings } = await loadSettings(new Map(Object.entries(flags)));
    const query = parseQuery(from, '192.0.2.1:30080');
    return explain(query, new OfflineSource(snapshot, { settings, guessesClusterCidr: true }, query));
  }
  const fates = ({ backends }) =>
    backends.map(({ sees, tunnel, fallback }) => [sees.address, tunnel, fallback]);

  test('an outside client keeps its address, except to an endpoint without a node', async () => {
    const answer = await ask('203.0.113.2', 'direct');
    assert.deepEqual(fates(answer), [
      ['203.0.113.2', undefined, undefined],
      ['203.0.113.2', { forwarding: 'direct', peer: '192.0.2.2' }, undefined],
      [undefined, undefined, 'unknown_node'],
    ]);
    const text = sentences(answer).join('\n');
    assert.match(text, /To 10\.244\.2\.10, the flow is carried in UDP .* straight to the client/);
    assert.match(text, /To 10\.244\.3\.10, the flow is masqueraded, because the endpoint names no Node/);
  });

  test('--forwarding applies without an annotation, and not to a pod', async () => {
    assert.equal(
      (await ask('203.0.113.2', undefined, { forwarding: 'tunnel' })).backends[1].tunnel.forwarding,
      'tunnel',
    );
    assert.deepEqual(fates(await ask('10.244.1.20', 'tunnel'))[1], [undefined, undefined, 'inside_client']);
    assert.doesNotMatch(sentences(await ask('203.0.113.2')).join('\n'), /tunnel/i);
  });
});
