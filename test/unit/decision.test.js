// What a node decides for a new flow: from whom, to what, under which policy, reaches which backends, seen as
// whom.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { decideFlow } from '../../dist/model/decision.js';
import { parseCidr } from '../../dist/support/address.js';

const CLUSTER_IP = '10.96.0.10';
const HERE = { address: '10.244.1.11', port: 8080, local: true };
const THERE = { address: '10.244.2.11', port: 8080, local: false };
const CLIENTS = {
  'a local pod': { address: '10.244.1.10', arrival: 'pod' },
  'a remote pod': { address: '10.244.2.10', arrival: 'uplink' },
  'the node': { address: '192.168.50.11', arrival: 'node' },
  'an outside client': { address: '203.0.113.2', arrival: 'uplink' },
  'the local backend': { address: HERE.address, arrival: 'pod' },
};
const NODE = {
  pods: { by: 'cidr', cidrs: ['10.244.0.0/16'] },
  masqueradeAll: false,
  rejectsUnmatched: true,
  clusterIPs: new Set([CLUSTER_IP]),
  serviceCidrs: [parseCidr('10.96.0.0/12')],
};
const EXTERNAL_KINDS = ['nodePort', 'externalIP', 'loadBalancer'];

function decide(from, kind, policy, { backends = [HERE, THERE], ranges = [], ...node } = {}) {
  const address = kind === 'clusterIP' ? CLUSTER_IP : '198.51.100.1';
  const frontend = {
    kind,
    address,
    port: 80,
    local: policy === 'Local',
    sourceRanges: ranges.map(parseCidr),
  };
  const sets = { cluster: backends, local: backends.filter(({ local }) => local) };
  const flow = { client: CLIENTS[from], destination: address, match: { frontend, sets } };
  return decideFlow(flow, { ...NODE, ...node });
}

/** Each backend that the flow may get, and what becomes of the client's address there. */
const reached = ({ backends, masquerades }) =>
  backends
    .map((each) => `${each.local ? 'here' : 'there'} ${masquerades(each) ? 'SNAT' : 'kept'}`)
    .join(', ');

describe('source classes', () => {
  // The classes of a local pod, a remote pod, the node and an outside client.
  const table = {
    'by the cluster CIDR': [NODE.pods, 'pod pod node outside'],
    "by this node's CIDR": [{ by: 'cidr', cidrs: ['10.244.1.0/24'] }, 'pod outside node outside'],
    'by several CIDRs': [{ by: 'cidr', cidrs: ['10.244.1.0/24', '10.244.2.0/24'] }, 'pod pod node outside'],
    'by a CIDR that holds the node': [{ by: 'cidr', cidrs: ['0.0.0.0/0'] }, 'pod pod node pod'],
    'by device': [{ by: 'device' }, 'pod outside node outside'],
    'by nothing': [{ by: 'nothing' }, 'outside outside node outside'],
  };
  const clients = ['a local pod', 'a remote pod', 'the node', 'an outside client'];
  for (const [name, [pods, expected]] of Object.entries(table)) {
    test(name, () => {
      const classes = clients.map((from) => decide(from, 'clusterIP', 'Cluster', { pods }).sourceClass);
      assert.equal(classes.join(' '), expected);
    });
  }
});

describe('backends and masquerading', () => {
  const ALL = { masqueradeAll: true };
  const UNDETECTED = { pods: { by: 'nothing' } };
  const table = [
    ['a local pod', 'cluster IP', 'Cluster', 'here kept, there kept'],
    ['a remote pod', 'cluster IP', 'Cluster', 'here kept, there SNAT'],
    ['the node', 'cluster IP', 'Cluster', 'here SNAT, there SNAT'],
    ['an outside client', 'cluster IP', 'Cluster', 'here SNAT, there SNAT'],
    ['the local backend', 'cluster IP', 'Cluster', 'here SNAT, there kept'],
    ['a local pod', 'cluster IP', 'Local', 'here kept'],
    ['a remote pod', 'cluster IP', 'Local', 'here kept'],
    ['the node', 'cluster IP', 'Local', 'here SNAT'],
    ['an outside client', 'cluster IP', 'Local', 'here SNAT'],
    ['a local pod', 'external frontend', 'Cluster', 'here SNAT, there SNAT'],
    ['a remote pod', 'external frontend', 'Cluster', 'here SNAT, there SNAT'],
    ['the node', 'external frontend', 'Cluster', 'here SNAT, there SNAT'],
    ['an outside client', 'external frontend', 'Cluster', 'here SNAT, there SNAT'],
    ['a local pod', 'external frontend', 'Local', 'here kept, there kept'],
    ['a remote pod', 'external frontend', 'Local', 'here kept, there SNAT'],
    ['the node', 'external frontend', 'Local', 'here SNAT, there SNAT'],
    ['an outside client', 'external frontend', 'Local', 'here kept'],
    ['the local backend', 'external frontend', 'Local', 'here SNAT, there kept'],
    ['a local pod', 'cluster IP', 'Cluster', 'here SNAT, there SNAT', ALL],
    ['a local pod', 'external frontend', 'Local', 'here kept, there kept', ALL],
    ['a local pod', 'cluster IP', 'Cluster', 'here kept, there kept', UNDETECTED],
    ['the node', 'cluster IP', 'Cluster', 'here SNAT, there SNAT', UNDETECTED],
    ['an outside client', 'cluster IP', 'Cluster', 'here kept, there SNAT', UNDETECTED],
    ['a local pod', 'external frontend', 'Local', 'here kept', UNDETECTED],
  ];
  for (const [from, to, policy, expected, node] of table) {
    test(`${from}, ${to}, ${policy}${node ? `, ${JSON.stringify(node)}` : ''}: ${expected}`, () => {
      for (const kind of to === 'cluster IP' ? ['clusterIP'] : EXTERNAL_KINDS) {
        const decision = decide(from, kind, policy, node);
        assert.deepEqual(
          [decision.outcome, decision.reason, decision.usesLocalSet, reached(decision)],
          ['translate', 'none', !expected.includes('there'), expected],
          kind,
        );
      }
    });
  }
});

describe('refusals and drops', () => {
  const OTHERS = ['192.0.2.0/24'];
  const table = [
    ['a local pod', 'clusterIP', 'Cluster', { backends: [] }, 'refuse no_backend'],
    ['a local pod', 'clusterIP', 'Local', { backends: [] }, 'refuse no_backend'],
    ['a local pod', 'clusterIP', 'Local', { backends: [THERE] }, 'drop no_local_backend'],
    ['an outside client', 'nodePort', 'Local', { backends: [] }, 'refuse no_backend'],
    ['an outside client', 'nodePort', 'Local', { backends: [THERE] }, 'drop no_local_backend'],
    ['a local pod', 'nodePort', 'Local', { backends: [THERE] }, 'translate none'],
    ['an outside client', 'loadBalancer', 'Cluster', { ranges: OTHERS }, 'drop source_range'],
    ['the node', 'loadBalancer', 'Cluster', { ranges: OTHERS }, 'drop source_range'],
    ['an outside client', 'loadBalancer', 'Cluster', { ranges: OTHERS, backends: [] }, 'drop source_range'],
    [
      'an outside client',
      'loadBalancer',
      'Cluster',
      { ranges: [...OTHERS, '203.0.113.0/24'] },
      'translate none',
    ],
  ];
  for (const [from, kind, policy, options, expected] of table) {
    const { backends = [HERE, THERE], ranges = ['any source'] } = options;
    test(`${from}, ${kind}, ${policy}, ${backends.length} backends, for ${ranges.join()}: ${expected}`, () => {
      const { outcome, reason, backends: eligible } = decide(from, kind, policy, options);
      assert.equal(`${outcome} ${reason}`, expected);
      assert.equal(eligible.length > 0, outcome === 'translate');
    });
  }
});

describe('a flow that matches no frontend', () => {
  const table = [
    [CLUSTER_IP, true, 'refuse undefined_port'],
    ['10.96.0.7', true, 'drop unallocated_address'],
    ['192.0.2.1', true, 'pass none'],
    [CLUSTER_IP, false, 'pass none'],
    ['10.96.0.7', false, 'pass none'],
  ];
  for (const [destination, rejectsUnmatched, expected] of table) {
    test(`to ${destination}${rejectsUnmatched ? '' : ', beside another proxy'}: ${expected}`, () => {
      const flow = { client: CLIENTS['a local pod'], destination, match: undefined };
      const { outcome, reason, backends } = decideFlow(flow, { ...NODE, rejectsUnmatched });
      assert.deepEqual([`${outcome} ${reason}`, backends], [expected, []]);
    });
  }
});
