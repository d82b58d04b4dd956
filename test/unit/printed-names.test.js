// Commands, their JSON and metric labels print the names of some enumerators in bpf/layout. Renaming one
// still compiles, but breaks users' scripts and dashboards, so the printed names are pinned here.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { keyOf, nameOf } from '../../dist/cli/state/enums.js';
import { ALGORITHM_NUMBERS, FRONTEND_KINDS, PROTOCOL_NUMBERS } from '../../dist/compile/compile.js';
import * as layout from '../../dist/layout/layout.generated.js';

const ENUMERATORS = {
  DropReason: `
    none no_backend no_local_backend source_range undefined_port unallocated_address
    unknown_flow table_full half_open_limit no_source_port no_source_address no_memory
    no_route forged_source stray_fragment sctp_fragment too_big ttl_expired rewrite_failed
    update_race drain_deadline no_listener source_limit firewall handover no_hook probe_reply
    probe_request tunnel_source tunnel_piece`,
  Event: `
    flow_opened flow_expired flow_moved port_clash socket_connected xdp_forwarded bypassed
    datagram_split shortcut_granted shortcut_taken syn_redirected backend_sidelined flow_cut
    port_retried ports_scarce evicted_closed evicted_half_open evicted_udp source_changed
    fragment_held conntrack_flow_opened handed_over left_to_netfilter served_without_hook
    verdict_cached untracked_flow_opened flow_tracked yielded tunnel_opened tunnel_resumed
    tunnel_fallback tunnel_accepted tunnel_declined tunnel_split`,
  Fallback: 'none inside_client unknown_node silent_node declined firewall',
  Outcome: 'pass translate refuse drop',
  SourceClass: 'outside pod node',
  Way: 'tc conntrack netfilter closed',
  FlowPath: 'stack bypass hairpin node aside tunnel',
  Algorithm: 'random maglev least_connections',
  ConfigFlag: 'masquerade_all catch_all draining fast_forward localhost_node_ports shortcuts yielded',
  TraceVerdict: 'opened refused dropped',
};

/** These tables are keyed by the model's names, which are printed as they are. */
const KEYS = {
  'frontend kinds': [FRONTEND_KINDS, 'clusterIP nodePort externalIP loadBalancer'],
  protocols: [PROTOCOL_NUMBERS, 'TCP UDP SCTP'],
  algorithms: [ALGORITHM_NUMBERS, 'random maglev least-connections'],
};

function assertNames(numbers, print, expected) {
  const printed = Object.values(numbers).map((number) => print(numbers, number));
  assert.deepEqual(printed.sort(), expected.trim().split(/\s+/).sort());
}

for (const [name, expected] of Object.entries(ENUMERATORS))
  test(`${name} keeps its printed names`, () => assertNames(layout[name], nameOf, expected));

for (const [name, [numbers, expected]] of Object.entries(KEYS))
  test(`${name} keep their printed names`, () => assertNames(numbers, keyOf, expected));

test('a number that only a newer veer knows is printed as a number', () =>
  assert.equal(nameOf(layout.DropReason, 200), '200'));
