import { ALGORITHMS } from '../model/balancing.js';
import { FORWARDINGS } from '../model/forwarding.js';
import type { Table } from './definition.js';
import * as types from './values.js';

export const DEFAULT_YIELD_TIMEOUT_MS = 300_000;

const tableSize = types.integer(1, 2 ** 27);

/** veer's own flags. Each entry becomes a flag of `veer run`, a row of the manual and a key of Settings. */
export const VEER_FLAGS = {
  pinDir: {
    flag: 'pin-dir',
    type: types.path('dir'),
    default: '/sys/fs/bpf/veer',
    help: 'Directory on a bpffs that keeps the programs and maps while the agent is down. Created if missing.',
  },
  preferFlags: {
    flag: 'prefer-flags',
    type: types.boolean,
    default: 'false',
    help: 'Let each flag that is given override its field in the --config file, which then supplies the rest.',
  },
  devices: {
    flag: 'devices',
    type: types.listOf(types.matching('name', /^[^\s/:]+$/, 'a device name such as eth0 or ens*')),
    default: '',
    help: 'Devices that face other machines, in place of those that veer detects. * matches any text.',
  },
  xdp: {
    flag: 'xdp',
    type: types.oneOf('off', 'auto', 'native', 'generic'),
    default: 'off',
    help: 'Forward outside traffic for backends on other nodes in XDP. What XDP cannot handle goes to tc.',
  },
  tcAttach: {
    flag: 'tc-attach',
    type: types.oneOf('auto', 'tcx', 'clsact'),
    default: 'auto',
    help: 'How tc hooks attach. auto takes tcx where the kernel has it (6.6 and later).',
  },
  cgroupRoot: {
    flag: 'cgroup-root',
    type: types.path('dir'),
    help: "cgroup v2 directory for socket hooks, which translate the node's own TCP at connect, or a host's /sys/fs/cgroup in any layout. Without it, or with cgroup v1 alone, that traffic goes through tc, like the node's UDP.",
  },
  fastForward: {
    flag: 'fast-forward',
    type: types.boolean,
    default: 'false',
    help: "Hand Service packets straight to the next device. This skips a netfilter NetworkPolicy and the CNI's traffic shaping.",
  },
  shortcuts: {
    flag: 'shortcuts',
    type: types.boolean,
    default: 'true',
    help: "Send TCP and UDP round the stack where netfilter's verdict is known: new flows like one that it has just admitted, and busy flows.",
  },
  forwarding: {
    flag: 'forwarding',
    type: types.oneOf(...FORWARDINGS),
    default: 'masquerade',
    help: "How an outside client reaches a backend on another node. tunnel and direct keep the client's address, and with direct the replies skip the entry node. Annotation: veer.io/forwarding.",
  },
  tunnelPort: {
    flag: 'tunnel-port',
    type: types.integer(1, 65_535),
    default: '8337',
    help: 'UDP port of the tunnel between nodes. It must be the same on every node, and open between them.',
  },
  algorithm: {
    flag: 'algorithm',
    type: types.oneOf(...ALGORITHMS),
    default: 'random',
    help: 'How a new flow gets its backend. The annotation veer.io/algorithm overrides it for a Service.',
  },
  sideline: {
    flag: 'sideline',
    type: types.boolean,
    default: 'false',
    help: 'Send an unanswered SYN to another backend, and rest one that stays silent. Annotation: veer.io/sideline.',
  },
  weights: {
    flag: 'weights',
    type: types.boolean,
    default: 'false',
    help: "Honour the weights in EndpointSlices' annotations. Annotation: veer.io/weights.",
  },
  slowStartSeconds: {
    flag: 'slow-start',
    type: types.balancingPeriod,
    default: '0',
    help: 'Time over which a new backend works up to its full share. Annotation: veer.io/slow-start.',
  },
  drainDeadlineSeconds: {
    flag: 'drain-deadline',
    type: types.balancingPeriod,
    default: '0',
    help: "Reset a removed endpoint's TCP connections after this long; 0 never does. Annotation: veer.io/drain-deadline.",
  },
  answerPing: {
    flag: 'answer-ping',
    type: types.boolean,
    default: 'false',
    help: "Answer pings to a Service's addresses while it has a ready backend. Annotation: veer.io/answer-ping.",
  },
  apiServers: {
    flag: 'api-servers',
    type: types.listOf(types.serverUrl),
    default: '',
    help: "API servers to try in turn, in place of --master and the kubeconfig's server.",
  },
  serviceProxyName: {
    flag: 'service-proxy-name',
    type: types.matching(
      'name',
      /^[a-z0-9]([-\w.]{0,61}[a-z0-9])?$/i,
      'a label value: at most 63 letters, digits, dashes, dots and underscores',
    ),
    help: 'Serve only the Services whose service.kubernetes.io/service-proxy-name label has this value.',
  },
  allowedExternalIps: {
    flag: 'allowed-external-ips',
    type: types.cidrsOr('none'),
    help: 'Serve external and load-balancer IPs only inside these ranges. Without it, all are served.',
  },
  maxFlows: {
    flag: 'max-flows',
    type: tableSize,
    help: "Size of the flow table, at 220 bytes a flow. One pod, the node, or all outside clients get three quarters of it at most. Defaults to 262144, or what fits the agent's memory limit.",
  },
  maxFrontends: {
    flag: 'max-frontends',
    type: tableSize,
    help: 'Size of the frontend table, of which an eighth stays free for changes. Defaults to 262144.',
  },
  maxBackends: {
    flag: 'max-backends',
    type: tableSize,
    help: 'Size of the backend table, of which an eighth stays free for changes. Defaults to 524288.',
  },
  maxAffinity: {
    flag: 'max-affinity',
    type: tableSize,
    help: 'Size of the table of clients remembered for session affinity. Defaults to 65536.',
  },
  maxServiceMetrics: {
    flag: 'max-service-metrics',
    type: types.integer(0, 10_000),
    default: '250',
    help: 'How many Service ports get metrics of their own, at seven series each, and how many backends, at six. 0 turns them off.',
  },
  tcpIdleTimeoutMs: {
    flag: 'tcp-idle-timeout',
    type: types.idleTimeout,
    default: '24h',
    help: 'How long an established TCP flow may be silent before veer forgets it.',
  },
  udpIdleTimeoutMs: {
    flag: 'udp-idle-timeout',
    type: types.idleTimeout,
    default: '120s',
    help: 'How long an answered UDP flow may be silent before veer forgets it.',
  },
  drain: {
    flag: 'drain',
    type: types.boolean,
    default: 'false',
    help: 'Leave new flows and the health-check node ports to another proxy, and serve the flows that exist.',
  },
  drainTimeoutMs: {
    flag: 'drain-timeout',
    type: types.duration,
    default: '10m',
    help: 'How long --drain waits for the last flow before it reports that the time is up.',
  },
  yieldTimeoutMs: {
    flag: 'yield-timeout',
    type: types.duration,
    help: 'How long another proxy must run while no agent does before the pinned programs leave new flows to it; 0 never does. Defaults to 5m, or to 0 with --service-proxy-name.',
  },
  logLevel: {
    flag: 'log-level',
    type: types.oneOf('error', 'warn', 'info', 'debug', 'trace'),
    help: 'Least severe level to log. Defaults to info, or to what -v asks for.',
  },
} as const satisfies Table;
