// Generated from bpf/layout/*.h, which explain each field, by scripts/generate-layout.js. Do not edit.
import * as field from './codec.js';

export const DropReason = {
  NONE: 0,
  NO_BACKEND: 1,
  NO_LOCAL_BACKEND: 2,
  SOURCE_RANGE: 3,
  UNDEFINED_PORT: 4,
  UNALLOCATED_ADDRESS: 5,
  UNKNOWN_FLOW: 6,
  TABLE_FULL: 7,
  HALF_OPEN_LIMIT: 8,
  NO_SOURCE_PORT: 9,
  NO_SOURCE_ADDRESS: 10,
  NO_MEMORY: 11,
  NO_ROUTE: 12,
  FORGED_SOURCE: 13,
  STRAY_FRAGMENT: 14,
  SCTP_FRAGMENT: 15,
  TOO_BIG: 16,
  TTL_EXPIRED: 17,
  REWRITE_FAILED: 18,
  UPDATE_RACE: 19,
  DRAIN_DEADLINE: 20,
  NO_LISTENER: 21,
  SOURCE_LIMIT: 22,
  FIREWALL: 23,
  HANDOVER: 24,
  NO_HOOK: 25,
  PROBE_REPLY: 26,
  PROBE_REQUEST: 27,
  TUNNEL_SOURCE: 28,
  TUNNEL_PIECE: 29,
} as const;
export type DropReason = (typeof DropReason)[keyof typeof DropReason];

export const Event = {
  FLOW_OPENED: 0,
  FLOW_EXPIRED: 1,
  FLOW_MOVED: 2,
  PORT_CLASH: 3,
  SOCKET_CONNECTED: 4,
  XDP_FORWARDED: 5,
  BYPASSED: 6,
  DATAGRAM_SPLIT: 7,
  SHORTCUT_GRANTED: 8,
  SHORTCUT_TAKEN: 9,
  SYN_REDIRECTED: 10,
  BACKEND_SIDELINED: 11,
  FLOW_CUT: 12,
  PORT_RETRIED: 13,
  PORTS_SCARCE: 14,
  EVICTED_CLOSED: 15,
  EVICTED_HALF_OPEN: 16,
  EVICTED_UDP: 17,
  SOURCE_CHANGED: 18,
  FRAGMENT_HELD: 19,
  CONNTRACK_FLOW_OPENED: 20,
  HANDED_OVER: 21,
  LEFT_TO_NETFILTER: 22,
  SERVED_WITHOUT_HOOK: 23,
  VERDICT_CACHED: 24,
  UNTRACKED_FLOW_OPENED: 25,
  FLOW_TRACKED: 26,
  YIELDED: 27,
  TUNNEL_OPENED: 28,
  TUNNEL_RESUMED: 29,
  TUNNEL_FALLBACK: 30,
  TUNNEL_ACCEPTED: 31,
  TUNNEL_DECLINED: 32,
  TUNNEL_SPLIT: 33,
} as const;
export type Event = (typeof Event)[keyof typeof Event];

export const Fallback = {
  NONE: 0,
  INSIDE_CLIENT: 1,
  UNKNOWN_NODE: 2,
  SILENT_NODE: 3,
  DECLINED: 4,
  FIREWALL: 5,
} as const;
export type Fallback = (typeof Fallback)[keyof typeof Fallback];

export const Outcome = { PASS: 0, TRANSLATE: 1, REFUSE: 2, DROP: 3 } as const;
export type Outcome = (typeof Outcome)[keyof typeof Outcome];

export const SourceClass = { OUTSIDE: 0, POD: 1, NODE: 2 } as const;
export type SourceClass = (typeof SourceClass)[keyof typeof SourceClass];

export const Arrival = { UPLINK: 0, POD: 1, NODE: 2 } as const;
export type Arrival = (typeof Arrival)[keyof typeof Arrival];

export const Passage = { NONE: 0, TUNNELLED: 1, TO_NODE_PORT: 2, DECLINED: 3, RESUMED: 4 } as const;
export type Passage = (typeof Passage)[keyof typeof Passage];

export interface FlowQuery {
  client: string;
  destination: string;
  clientPort: number;
  port: number;
  protocol: number;
  arrival: number;
  deviceFlags: number;
  avoid: string;
  avoidPort: number;
  byRoot: number;
  passage: number;
  device: number;
}
export const flowQuery = field.struct<FlowQuery>(64, {
  client: [0, field.address],
  destination: [16, field.address],
  clientPort: [32, field.be16],
  port: [34, field.be16],
  protocol: [36, field.u8],
  arrival: [37, field.u8],
  deviceFlags: [38, field.u16],
  avoid: [40, field.address],
  avoidPort: [56, field.be16],
  byRoot: [58, field.u8],
  passage: [59, field.u8],
  device: [60, field.u32],
});

export interface FrontendKey {
  address: string;
  port: number;
  protocol: number;
  lastPort: number;
}
export const frontendKey = field.struct<FrontendKey>(24, {
  address: [0, field.address],
  port: [16, field.be16],
  protocol: [18, field.u8],
  lastPort: [20, field.be16],
});

export interface BackendSet {
  id: bigint;
  count: number;
}
export const backendSet = field.struct<BackendSet>(16, { id: [0, field.u64], count: [8, field.u32] });

export interface Frontend {
  key: FrontendKey;
  serviceId: bigint;
  cluster: BackendSet;
  local: BackendSet;
  rangesId: bigint;
  affinitySeconds: number;
  flags: number;
  kind: number;
  algorithm: number;
  slowStartSeconds: number;
  drainDeadlineSeconds: number;
  forwarding: number;
  outside: number;
  ping: number;
  affinityId: bigint;
  affinityPort: number;
}
export const frontend = field.struct<Frontend>(112, {
  key: [0, frontendKey],
  serviceId: [24, field.u64],
  cluster: [32, backendSet],
  local: [48, backendSet],
  rangesId: [64, field.u64],
  affinitySeconds: [72, field.u32],
  flags: [76, field.u16],
  kind: [78, field.u8],
  algorithm: [79, field.u8],
  slowStartSeconds: [80, field.u32],
  drainDeadlineSeconds: [84, field.u32],
  forwarding: [88, field.u8],
  outside: [89, field.u8],
  ping: [90, field.u8],
  affinityId: [96, field.u64],
  affinityPort: [104, field.be16],
});

export interface BackendKey {
  setId: bigint;
  slot: number;
}
export const backendKey = field.struct<BackendKey>(16, { setId: [0, field.u64], slot: [8, field.u32] });

export interface Backend {
  key: BackendKey;
  address: string;
  port: number;
  flags: number;
  weight: number;
  alias: number;
  aliasThreshold: number;
}
export const backend = field.struct<Backend>(56, {
  key: [0, backendKey],
  address: [16, field.address],
  port: [32, field.be16],
  flags: [34, field.u16],
  weight: [36, field.u16],
  alias: [38, field.u16],
  aliasThreshold: [40, field.u32],
});

export interface Decision {
  query: FlowQuery;
  outcome: number;
  reason: number;
  sourceClass: number;
  usesLocalSet: number;
  masquerades: number;
  sticky: number;
  way: number;
  isUnsure: number;
  requirements: number;
  regions: Buffer;
  connections: bigint;
  forwarding: number;
  fallback: number;
  barredBy: number;
  node: number;
  frontend: Frontend;
  backend: Backend;
}
export const decision = field.struct<Decision>(264, {
  query: [0, flowQuery],
  outcome: [64, field.u8],
  reason: [65, field.u8],
  sourceClass: [66, field.u8],
  usesLocalSet: [67, field.u8],
  masquerades: [68, field.u8],
  sticky: [69, field.u8],
  way: [70, field.u8],
  isUnsure: [71, field.u8],
  requirements: [72, field.u16],
  regions: [74, field.bytes(6)],
  connections: [80, field.u64],
  forwarding: [88, field.u8],
  fallback: [89, field.u8],
  barredBy: [90, field.u8],
  node: [92, field.u32],
  frontend: [96, frontend],
  backend: [208, backend],
});

export const EvidenceSize = {
  BACKENDS: 8192,
  SOCKET_SYNS: 2048,
  RECENT_HANDSHAKES: 20,
  RECENT_SECONDS: 300,
  RESULT_BITS: 2,
} as const;
export type EvidenceSize = (typeof EvidenceSize)[keyof typeof EvidenceSize];

export const Handshake = { NONE: 0, ANSWERED: 1, REFUSED: 2, UNANSWERED: 3 } as const;
export type Handshake = (typeof Handshake)[keyof typeof Handshake];

export interface EvidenceKey {
  serviceId: bigint;
  address: string;
  port: number;
  id: number;
}
export const evidenceKey = field.struct<EvidenceKey>(32, {
  serviceId: [0, field.u64],
  address: [8, field.address],
  port: [24, field.be16],
  id: [28, field.u32],
});

export interface Evidence {
  recent: bigint;
  answered: bigint;
  handshakeMicroseconds: bigint;
  smoothedMicroseconds: number;
  answeredSecond: number;
  failedSecond: number;
  failingSince: number;
  sourceFailures: number;
  source: number;
  answersOthers: number;
  failsAnswered: number;
  answeredSources: bigint;
  client: string;
  refused: bigint;
  unanswered: bigint;
  icmpErrors: bigint;
}
export const evidence = field.struct<Evidence>(96, {
  recent: [0, field.u64],
  answered: [8, field.u64],
  handshakeMicroseconds: [16, field.u64],
  smoothedMicroseconds: [24, field.u32],
  answeredSecond: [28, field.u32],
  failedSecond: [32, field.u32],
  failingSince: [36, field.u32],
  sourceFailures: [40, field.u32],
  source: [44, field.u16],
  answersOthers: [46, field.u8],
  failsAnswered: [47, field.u8],
  answeredSources: [48, field.u64],
  client: [56, field.address],
  refused: [72, field.u64],
  unanswered: [80, field.u64],
  icmpErrors: [88, field.u64],
});

export const Way = { TC: 0, CONNTRACK: 1, NETFILTER: 2, CLOSED: 3 } as const;
export type Way = (typeof Way)[keyof typeof Way];

export const Requirement = {
  DIVERTED: 0,
  UNTRANSLATED: 1,
  CONNTRACK: 2,
  CLOSED: 3,
  NO_SOCKET: 4,
  NO_ENTRY: 5,
  CLOSED_OPEN: 6,
  EVERY_PACKET: 7,
  MASQUERADE: 8,
  MAY_MASQUERADE: 9,
  OWN_ENTRY: 10,
  EVERY_CONNECTION: 11,
} as const;
export type Requirement = (typeof Requirement)[keyof typeof Requirement];

export interface AddressRange {
  first: bigint[];
  last: bigint[];
}
export const addressRange = field.struct<AddressRange>(32, {
  first: [0, field.array(field.u64, 2)],
  last: [16, field.array(field.u64, 2)],
});

export interface NumberRange {
  first: number;
  last: number;
}
export const numberRange = field.struct<NumberRange>(8, { first: [0, field.u32], last: [4, field.u32] });

export const RegionDevice = { NODE: 0, POD: 1 } as const;
export type RegionDevice = (typeof RegionDevice)[keyof typeof RegionDevice];

export const RegionProtocol = { TCP: 1, UDP: 2, SCTP: 4 } as const;
export type RegionProtocol = (typeof RegionProtocol)[keyof typeof RegionProtocol];

export const RegionAnswer = { NO: 1, YES: 2 } as const;
export type RegionAnswer = (typeof RegionAnswer)[keyof typeof RegionAnswer];

export interface Region {
  requirement: number;
  protocols: number;
  frontendIsLocal: number;
  backendIsLocal: number;
  masquerades: number;
  byRoot: number;
  device: NumberRange;
  frontendPort: NumberRange;
  backendPort: NumberRange;
  client: AddressRange;
  frontend: AddressRange;
  backend: AddressRange;
}
export const region = field.struct<Region>(128, {
  requirement: [0, field.u8],
  protocols: [1, field.u8],
  frontendIsLocal: [2, field.u8],
  backendIsLocal: [3, field.u8],
  masquerades: [4, field.u8],
  byRoot: [5, field.u8],
  device: [8, numberRange],
  frontendPort: [16, numberRange],
  backendPort: [24, numberRange],
  client: [32, addressRange],
  frontend: [64, addressRange],
  backend: [96, addressRange],
});

export interface RegionReason {
  text: Buffer;
}
export const regionReason = field.struct<RegionReason>(160, { text: [0, field.bytes(160)] });

export const AnalysisSize = { REGIONS: 256 } as const;
export type AnalysisSize = (typeof AnalysisSize)[keyof typeof AnalysisSize];

export const AnalysisFlag = {
  TRANSLATES_V4: 1,
  TRANSLATES_V6: 2,
  FILTERS: 4,
  FOREIGN_PROGRAMS: 8,
  LABELS: 16,
} as const;
export type AnalysisFlag = (typeof AnalysisFlag)[keyof typeof AnalysisFlag];

export interface Analysis {
  flags: number;
  second: number;
  count: number;
  forwardedRequirements: number;
  nodeRequirements: number;
  regions: Region[];
  reasons: RegionReason[];
}
export const analysis = field.struct<Analysis>(73744, {
  flags: [0, field.u32],
  second: [4, field.u32],
  count: [8, field.u32],
  forwardedRequirements: [12, field.u16],
  nodeRequirements: [14, field.u16],
  regions: [16, field.array(region, 256)],
  reasons: [32784, field.array(regionReason, 256)],
});

export interface FirewallLease {
  generation: number;
  expires: bigint;
}
export const firewallLease = field.struct<FirewallLease>(16, {
  generation: [0, field.u32],
  expires: [8, field.u64],
});

export const Side = { INGRESS: 0, EGRESS: 1 } as const;
export type Side = (typeof Side)[keyof typeof Side];

export interface FlowKey {
  source: string;
  destination: string;
  sourcePort: number;
  destinationPort: number;
  protocol: number;
  side: number;
}
export const flowKey = field.struct<FlowKey>(40, {
  source: [0, field.address],
  destination: [16, field.address],
  sourcePort: [32, field.be16],
  destinationPort: [34, field.be16],
  protocol: [36, field.u8],
  side: [37, field.u8],
});

export const FlowPath = { STACK: 0, BYPASS: 1, HAIRPIN: 2, NODE: 3, ASIDE: 4, TUNNEL: 5 } as const;
export type FlowPath = (typeof FlowPath)[keyof typeof FlowPath];

export const FlowFlag = {
  HAS_ORIGINAL: 1,
  HAS_INNER: 2,
  HAS_MASQUERADE: 4,
  MASQUERADES: 8,
  TO_NODE: 16,
  BOUND: 32,
  COUNTED: 64,
  SIDELINES: 128,
  SECOND_CHOICE: 256,
  HAS_SOCKET: 512,
  BORROWS_SOURCE: 1024,
  VIA_CONNTRACK: 2048,
  HAIRPIN: 4096,
  UNHOOKED: 8192,
  BY_ROOT: 16384,
  MOVING: 32768,
  AWAITS_FIREWALL: 65536,
  MAYBE_UNHOOKED: 131072,
  SAMPLE: 262144,
  REPLAYED: 524288,
  LATER_REQUESTS: 1048576,
  PROBE: 2097152,
  KEEPS_REPLIES: 4194304,
  SETTLED: 16777216,
  TUNNELLED: 33554432,
  DIRECT_RETURN: 67108864,
  MOVABLE: 134217728,
  DECLINED: 268435456,
  BY_NODE_PORT: 536870912,
} as const;
export type FlowFlag = (typeof FlowFlag)[keyof typeof FlowFlag];

export interface Flow {
  client: string;
  frontend: string;
  backend: string;
  masquerade: string;
  clientPort: number;
  frontendPort: number;
  backendPort: number;
  innerPort: number;
  masqueradePort: number;
  protocol: number;
  path: number;
  flags: number;
  serviceId: bigint;
  created: number;
  returnIfindex: number;
}
export const flow = field.struct<Flow>(96, {
  client: [0, field.address],
  frontend: [16, field.address],
  backend: [32, field.address],
  masquerade: [48, field.address],
  clientPort: [64, field.be16],
  frontendPort: [66, field.be16],
  backendPort: [68, field.be16],
  innerPort: [70, field.be16],
  masqueradePort: [72, field.be16],
  protocol: [74, field.u8],
  path: [75, field.u8],
  flags: [76, field.u32],
  serviceId: [80, field.u64],
  created: [88, field.u32],
  returnIfindex: [92, field.u32],
});

export interface NextHop {
  macs: Buffer;
  ifindex: number;
  length: number;
  dscp: number;
  intoPod: number;
  stamp: number;
}
export const nextHop = field.struct<NextHop>(24, {
  macs: [0, field.bytes(12)],
  ifindex: [12, field.u32],
  length: [16, field.u16],
  dscp: [18, field.u8],
  intoPod: [19, field.u8],
  stamp: [20, field.u32],
});

export const Direction = { REQUESTS: 0, REPLIES: 1 } as const;
export type Direction = (typeof Direction)[keyof typeof Direction];

export const ExpectedDevice = { POD: 1073741824 } as const;
export type ExpectedDevice = (typeof ExpectedDevice)[keyof typeof ExpectedDevice];

export interface FlowDirection {
  bytes: bigint;
  bytesReported: number;
  expected: number;
  seq: number;
  ack: number;
  hop: NextHop;
}
export const flowDirection = field.struct<FlowDirection>(48, {
  bytes: [0, field.u64],
  bytesReported: [8, field.u32],
  expected: [12, field.u32],
  seq: [16, field.u32],
  ack: [20, field.u32],
  hop: [24, nextHop],
});

export interface FlowRecord {
  flow: Flow;
  directions: FlowDirection[];
}
export const flowRecord = field.struct<FlowRecord>(192, {
  flow: [0, flow],
  directions: [96, field.array(flowDirection, 2)],
});

export const FlowPhase = {
  FREE: 0,
  RESET: 1,
  CUT: 2,
  TIME_WAIT: 3,
  SYN_SENT: 4,
  SYN_RECEIVED: 5,
  UDP_UNANSWERED: 6,
  UDP_ANSWERED: 7,
  UDP_STREAM: 8,
  ESTABLISHED: 9,
  HALF_CLOSED: 10,
  UNACKNOWLEDGED: 11,
  FIN_WAIT: 12,
  LAST_ACK: 13,
} as const;
export type FlowPhase = (typeof FlowPhase)[keyof typeof FlowPhase];

export const FlowState = {
  LOCKED: 16,
  ANSWERED: 32,
  ESTABLISHED: 64,
  CLIENT_FIN: 128,
  BACKEND_FIN: 256,
  CLIENT_FIN_ACKED: 512,
  BACKEND_FIN_ACKED: 1024,
  MAYBE_RESET: 2048,
  OFFERED: 4096,
  SHORTCUT: 8192,
} as const;
export type FlowState = (typeof FlowState)[keyof typeof FlowState];

export const StatusField = {
  PHASE_MASK: 15,
  VERSION_SHIFT: 14,
  SOURCE_SHIFT: 22,
  SECOND_SHIFT: 38,
  SOURCE_OUTSIDE: 32768,
} as const;
export type StatusField = (typeof StatusField)[keyof typeof StatusField];

export const PageSize = { FLOWS: 16, BUCKETS: 5, BUCKET_ENTRIES: 15 } as const;
export type PageSize = (typeof PageSize)[keyof typeof PageSize];

export interface FlowBucket {
  entries: number[];
  overflow: number;
}
export const flowBucket = field.struct<FlowBucket>(64, {
  entries: [0, field.array(field.u32, 15)],
  overflow: [60, field.u32],
});

export interface FlowPage {
  statuses: bigint[];
  records: FlowRecord[];
  buckets: FlowBucket[];
}
export const flowPage = field.struct<FlowPage>(3520, {
  statuses: [0, field.array(field.u64, 16)],
  records: [128, field.array(flowRecord, 16)],
  buckets: [3200, field.array(flowBucket, 5)],
});

export interface FlowConfig {
  table: number;
  hashKey: bigint[];
  timeouts: number[];
}
export const flowConfig = field.struct<FlowConfig>(160, {
  table: [0, field.u32],
  hashKey: [8, field.array(field.u64, 3)],
  timeouts: [32, field.array(field.u32, 16)],
});

export const FlowTableId = { OWN: 0, PREVIOUS: 1 } as const;
export type FlowTableId = (typeof FlowTableId)[keyof typeof FlowTableId];

export interface FlowTableSizes {
  serial: number;
  pages: number[];
  slotMasks: number[];
  importsLayout1: number;
}
export const flowTableSizes = field.struct<FlowTableSizes>(24, {
  serial: [0, field.u32],
  pages: [4, field.array(field.u32, 2)],
  slotMasks: [12, field.array(field.u32, 2)],
  importsLayout1: [20, field.u32],
});

export interface FlowName {
  original: FlowKey;
  created: number;
}
export const flowName = field.struct<FlowName>(48, { original: [0, flowKey], created: [40, field.u32] });

export interface Handover {
  flow: FlowName;
  tracked: FlowKey;
  original: FlowKey;
  translated: FlowKey;
}
export const handover = field.struct<Handover>(168, {
  flow: [0, flowName],
  tracked: [48, flowKey],
  original: [88, flowKey],
  translated: [128, flowKey],
});

export const SweepTask = { CHECK_PODS: 1, TRACK: 2 } as const;
export type SweepTask = (typeof SweepTask)[keyof typeof SweepTask];

export interface FlowWalk {
  nextPage: number;
  tasks: number;
  open: number;
  halfOpen: number;
  closed: number;
  leftUntracked: number;
}
export const flowWalk = field.struct<FlowWalk>(24, {
  nextPage: [0, field.u32],
  tasks: [4, field.u32],
  open: [8, field.u32],
  halfOpen: [12, field.u32],
  closed: [16, field.u32],
  leftUntracked: [20, field.u32],
});

export interface FragmentKey {
  source: string;
  destination: string;
  id: number;
  ifindex: number;
  protocol: number;
  side: number;
}
export const fragmentKey = field.struct<FragmentKey>(48, {
  source: [0, field.address],
  destination: [16, field.address],
  id: [32, field.u32],
  ifindex: [36, field.u32],
  protocol: [40, field.u8],
  side: [41, field.u8],
});

export const FragmentFate = { UNKNOWN: 0, PASSED: 1, TRANSLATED: 2, DROPPED: 3 } as const;
export type FragmentFate = (typeof FragmentFate)[keyof typeof FragmentFate];

export interface Fragment {
  key: FragmentKey;
  sourcePort: number;
  destinationPort: number;
  protocol: number;
  fate: number;
  second: number;
}
export const fragment = field.struct<Fragment>(56, {
  key: [0, fragmentKey],
  sourcePort: [48, field.be16],
  destinationPort: [50, field.be16],
  protocol: [52, field.u8],
  fate: [53, field.u8],
  second: [54, field.u16],
});

export interface DatagramNotes {
  gaps: bigint;
  lostFrom: FragmentKey;
  lostSecond: number;
  lostStart: number;
}
export const datagramNotes = field.struct<DatagramNotes>(64, {
  gaps: [0, field.u64],
  lostFrom: [8, fragmentKey],
  lostSecond: [56, field.u32],
  lostStart: [60, field.u32],
});

export const HeldSize = { RINGS: 8, EGRESS_RINGS: 2, RING_PIECES: 64, PIECE_BYTES: 1480 } as const;
export type HeldSize = (typeof HeldSize)[keyof typeof HeldSize];

export interface HeldPiece {
  datagram: FragmentKey;
  state: number;
  offset: number;
  length: number;
  protocol: number;
  moreFragments: number;
  replacesFragment: number;
  serial: bigint;
  bytes: Buffer;
}
export const heldPiece = field.struct<HeldPiece>(1552, {
  datagram: [0, fragmentKey],
  state: [48, field.u32],
  offset: [52, field.u16],
  length: [54, field.u16],
  protocol: [56, field.u8],
  moreFragments: [57, field.u8],
  replacesFragment: [58, field.u8],
  serial: [64, field.u64],
  bytes: [72, field.bytes(1480)],
});

export interface HeldRing {
  count: bigint;
  pieces: HeldPiece[];
}
export const heldRing = field.struct<HeldRing>(99336, {
  count: [0, field.u64],
  pieces: [8, field.array(heldPiece, 64)],
});

export interface SocketOrigin {
  frontend: string;
  backend: string;
  frontendPort: number;
  backendPort: number;
  isClaimed: number;
  serviceId: bigint;
}
export const socketOrigin = field.struct<SocketOrigin>(48, {
  frontend: [0, field.address],
  backend: [16, field.address],
  frontendPort: [32, field.be16],
  backendPort: [34, field.be16],
  isClaimed: [36, field.u32],
  serviceId: [40, field.u64],
});

export interface SocketSyn {
  tag: bigint;
  flow: Flow;
  start: number;
  seq: number;
}
export const socketSyn = field.struct<SocketSyn>(112, {
  tag: [0, field.u64],
  flow: [8, flow],
  start: [104, field.u32],
  seq: [108, field.u32],
});

export const ConfigFlag = {
  MASQUERADE_ALL: 1,
  CATCH_ALL: 2,
  DRAINING: 4,
  FAST_FORWARD: 8,
  LOCALHOST_NODE_PORTS: 16,
  SHORTCUTS: 32,
  YIELDED: 64,
} as const;
export type ConfigFlag = (typeof ConfigFlag)[keyof typeof ConfigFlag];

export const PodDetection = { NOTHING: 0, BY_CIDR: 1, BY_DEVICE: 2 } as const;
export type PodDetection = (typeof PodDetection)[keyof typeof PodDetection];

export interface PodRange {
  network: string;
  mask: string;
  detection: number;
}
export const podRange = field.struct<PodRange>(40, {
  network: [0, field.address],
  mask: [16, field.address],
  detection: [32, field.u32],
});

export const Hooks = { NONE: 0, TCX: 1, CLSACT: 2 } as const;
export type Hooks = (typeof Hooks)[keyof typeof Hooks];

export interface Config {
  layoutVersion: number;
  flags: number;
  epoch: number;
  maxFlows: number;
  maxHalfOpen: number;
  tcpIdleSeconds: number;
  udpIdleSeconds: number;
  layout1Hooks: number;
  netnsCookie: bigint;
  podsV4: PodRange;
  podsV6: PodRange;
  nodeV4: string;
  nodeV6: string;
  healthAddress: string;
  healthPort: number;
  yieldSeconds: number;
  tunnelPort: number;
  resumesFlows: number;
  previousTunnelPort: number;
  hasPortRanges: number;
  layout1Ended: number;
  maxFrontends: number;
  maxBackends: number;
  maxAffinity: number;
  hooksInService: number;
}
export const config = field.struct<Config>(248, {
  layoutVersion: [0, field.u32],
  flags: [4, field.u32],
  epoch: [8, field.u32],
  maxFlows: [12, field.u32],
  maxHalfOpen: [16, field.u32],
  tcpIdleSeconds: [20, field.u32],
  udpIdleSeconds: [24, field.u32],
  layout1Hooks: [28, field.u32],
  netnsCookie: [32, field.u64],
  podsV4: [40, podRange],
  podsV6: [80, podRange],
  nodeV4: [120, field.address],
  nodeV6: [136, field.address],
  healthAddress: [152, field.address],
  healthPort: [168, field.be16],
  yieldSeconds: [172, field.u32],
  tunnelPort: [176, field.be16],
  resumesFlows: [178, field.u8],
  previousTunnelPort: [180, field.be16],
  hasPortRanges: [184, field.u8],
  layout1Ended: [228, field.u32],
  maxFrontends: [232, field.u32],
  maxBackends: [236, field.u32],
  maxAffinity: [240, field.u32],
  hooksInService: [244, field.u32],
});

export interface Presence {
  agentPort: number;
  proxyPort: number;
  proxySince: number;
}
export const presence = field.struct<Presence>(8, {
  agentPort: [0, field.be16],
  proxyPort: [2, field.be16],
  proxySince: [4, field.u32],
});

export const DeviceKind = { UPLINK: 0, POD: 1, LOOPBACK: 2, BRIDGE: 3 } as const;
export type DeviceKind = (typeof DeviceKind)[keyof typeof DeviceKind];

export const DeviceFlag = {
  POD_SOURCE: 1,
  VETH: 2,
  XDP_NATIVE: 4,
  XDP_GENERIC: 8,
  XDP_TARGET: 16,
  SHAPED: 32,
  FOREIGN_PROGRAMS: 64,
  HAS_MACVLANS: 128,
  IGNORES_MARKS: 256,
  UNHOOKED: 32768,
} as const;
export type DeviceFlag = (typeof DeviceFlag)[keyof typeof DeviceFlag];

export interface DeviceLink {
  ifindex: number;
  routedIfindex: number;
  peerNetns: number;
  flags: number;
  kind: number;
  headerLength: number;
  mac: Buffer;
}
export const deviceLink = field.struct<DeviceLink>(24, {
  ifindex: [0, field.u32],
  routedIfindex: [4, field.u32],
  peerNetns: [8, field.s32],
  flags: [12, field.u16],
  kind: [14, field.u8],
  headerLength: [15, field.u8],
  mac: [16, field.bytes(6)],
});

export interface Device {
  link: DeviceLink;
  sourceV4: string;
  sourceV6: string;
  borrowsV4: number;
  borrowsV6: number;
  forwarderV4: number;
  forwarderV6: number;
}
export const device = field.struct<Device>(72, {
  link: [0, deviceLink],
  sourceV4: [24, field.address],
  sourceV6: [40, field.address],
  borrowsV4: [56, field.u8],
  borrowsV6: [57, field.u8],
  forwarderV4: [64, field.u32],
  forwarderV6: [68, field.u32],
});

export interface LocalAddressKey {
  address: string;
}
export const localAddressKey = field.struct<LocalAddressKey>(24, { address: [0, field.address] });

export interface LocalRouteKey {
  prefixLength: number;
  isV6: number;
  address: string;
}
export const localRouteKey = field.struct<LocalRouteKey>(24, {
  prefixLength: [0, field.u32],
  isV6: [4, field.u32],
  address: [8, field.address],
});

export interface LocalAddress {
  key: LocalAddressKey;
  servesNodePorts: number;
}
export const localAddress = field.struct<LocalAddress>(32, {
  key: [0, localAddressKey],
  servesNodePorts: [24, field.u32],
});

export const ProbeLimit = { BACKENDS: 32, ATTEMPTS: 4096, MAGIC: 1986356594 } as const;
export type ProbeLimit = (typeof ProbeLimit)[keyof typeof ProbeLimit];

export interface ProbeBackend {
  address: string;
  port: number;
}
export const probeBackend = field.struct<ProbeBackend>(24, {
  address: [0, field.address],
  port: [16, field.be16],
});

export interface ProbeSteering {
  until: number;
  ticket: number;
  client: string;
  frontend: string;
  port: number;
  protocol: number;
  arrival: number;
  backends: ProbeBackend[];
}
export const probeSteering = field.struct<ProbeSteering>(816, {
  until: [0, field.u32],
  ticket: [4, field.u32],
  client: [8, field.address],
  frontend: [24, field.address],
  port: [40, field.be16],
  protocol: [42, field.u8],
  arrival: [43, field.u8],
  backends: [48, field.array(probeBackend, 32)],
});

export interface LastDrop {
  serial: number;
  reason: number;
}
export const lastDrop = field.struct<LastDrop>(8, { serial: [0, field.u32], reason: [4, field.u32] });

export interface ProbeWatch {
  netnsCookie: bigint;
  ticket: number;
}
export const probeWatch = field.struct<ProbeWatch>(16, {
  netnsCookie: [0, field.u64],
  ticket: [8, field.u32],
});

export interface Injection {
  ifindex: number;
  length: number;
  tag: number;
}
export const injection = field.struct<Injection>(16, {
  ifindex: [0, field.u32],
  length: [4, field.u32],
  tag: [8, field.u32],
});

export const ProbeEvent = { RECEIVED: 0, SENT: 1, DROPPED: 2 } as const;
export type ProbeEvent = (typeof ProbeEvent)[keyof typeof ProbeEvent];

export const ProbePacket = { NONE: 0, REQUEST: 1, REPLY: 2, RESET: 3, ERROR: 4 } as const;
export type ProbePacket = (typeof ProbePacket)[keyof typeof ProbePacket];

export const ProbeTunnel = { NONE: 0, VXLAN: 1, GENEVE: 2, IPIP: 3, VEER: 4 } as const;
export type ProbeTunnel = (typeof ProbeTunnel)[keyof typeof ProbeTunnel];

export interface ProbeRecord {
  nanoseconds: bigint;
  attempt: number;
  event: number;
  packet: number;
  tunnel: number;
  isForeign: number;
  key: FlowKey;
  outer: FlowKey;
  ifindex: number;
  transport: Buffer;
  tunnelKind: number;
  inIfindex: number;
  outIfindex: number;
  mark: number;
  conntrack: number;
  veerReason: number;
  hasDevice: number;
  reason: Buffer;
  function: Buffer;
}
export const probeRecord = field.struct<ProbeRecord>(312, {
  nanoseconds: [0, field.u64],
  attempt: [8, field.u32],
  event: [12, field.u8],
  packet: [13, field.u8],
  tunnel: [14, field.u8],
  isForeign: [15, field.u8],
  key: [16, flowKey],
  outer: [56, flowKey],
  ifindex: [96, field.u32],
  transport: [100, field.bytes(60)],
  tunnelKind: [160, field.u8],
  inIfindex: [168, field.u32],
  outIfindex: [172, field.u32],
  mark: [176, field.u32],
  conntrack: [180, field.u8],
  veerReason: [181, field.u8],
  hasDevice: [182, field.u8],
  reason: [184, field.bytes(64)],
  function: [248, field.bytes(64)],
});

export const FrontendKind = { CLUSTER_IP: 0, NODE_PORT: 1, EXTERNAL_IP: 2, LOAD_BALANCER: 3 } as const;
export type FrontendKind = (typeof FrontendKind)[keyof typeof FrontendKind];

export const FrontendFlag = {
  LOCAL_POLICY: 1,
  SIDELINE: 2,
  DRAIN_DEADLINE: 4,
  WEIGHTS: 8,
  ONLY_OUTSIDE_RANGES: 16,
  NODE_ADDRESS: 32,
  OWN_ADDRESS: 64,
} as const;
export type FrontendFlag = (typeof FrontendFlag)[keyof typeof FrontendFlag];

export const Outside = { OPEN: 0, IN_RANGES: 1, CLOSED: 2 } as const;
export type Outside = (typeof Outside)[keyof typeof Outside];

export const Ping = { OFF: 0, ANSWERS: 1, NOT_READY: 2, NODE_ADDRESS: 3 } as const;
export type Ping = (typeof Ping)[keyof typeof Ping];

export const Algorithm = { RANDOM: 0, MAGLEV: 1, LEAST_CONNECTIONS: 2 } as const;
export type Algorithm = (typeof Algorithm)[keyof typeof Algorithm];

export const Forwarding = { MASQUERADE: 0, TUNNEL: 1, DIRECT: 2 } as const;
export type Forwarding = (typeof Forwarding)[keyof typeof Forwarding];

export const PortListSize = { RANGES: 20 } as const;
export type PortListSize = (typeof PortListSize)[keyof typeof PortListSize];

export interface PortList {
  key: FrontendKey;
  first: number[];
  last: number[];
}
export const portList = field.struct<PortList>(112, {
  key: [0, frontendKey],
  first: [32, field.array(field.u16, 20)],
  last: [72, field.array(field.u16, 20)],
});

export const BackendFlag = { ON_NODE: 1, IN_CLUSTER_SET: 2, IN_LOCAL_SET: 4 } as const;
export type BackendFlag = (typeof BackendFlag)[keyof typeof BackendFlag];

export const Maglev = { POSITIONS: 16381, ROW_POSITIONS: 20, FIRST_SLOT: 65536 } as const;
export type Maglev = (typeof Maglev)[keyof typeof Maglev];

export interface MaglevRow {
  key: BackendKey;
  slots: number[];
}
export const maglevRow = field.struct<MaglevRow>(56, {
  key: [0, backendKey],
  slots: [16, field.array(field.u16, 20)],
});

export interface MemberKey {
  serviceId: bigint;
  address: string;
  port: number;
}
export const memberKey = field.struct<MemberKey>(32, {
  serviceId: [0, field.u64],
  address: [8, field.address],
  port: [24, field.be16],
});

export interface BackendStats {
  since: number;
  connections: number;
  sidelinedUntil: number;
  backOff: number;
  failures: number;
}
export const backendStats = field.struct<BackendStats>(16, {
  since: [0, field.u32],
  connections: [4, field.s32],
  sidelinedUntil: [8, field.u32],
  backOff: [12, field.u16],
  failures: [14, field.u16],
});

export const MemberField = { NODE_SHIFT: 3 } as const;
export type MemberField = (typeof MemberField)[keyof typeof MemberField];

export interface Member {
  key: MemberKey;
  flags: number;
  evidenceId: number;
  stats: BackendStats;
}
export const member = field.struct<Member>(56, {
  key: [0, memberKey],
  flags: [32, field.u32],
  evidenceId: [36, field.u32],
  stats: [40, backendStats],
});

export interface FirstAttempt {
  flowId: bigint;
  backend: MemberKey;
}
export const firstAttempt = field.struct<FirstAttempt>(40, {
  flowId: [0, field.u64],
  backend: [8, memberKey],
});

export const RangesId = { SERVICE_CIDRS: 1 } as const;
export type RangesId = (typeof RangesId)[keyof typeof RangesId];

export const RangeScope = { ALL: 0, OUTSIDE: 1 } as const;
export type RangeScope = (typeof RangeScope)[keyof typeof RangeScope];

export interface RangeKey {
  prefixLength: number;
  scope: number;
  rangesId: bigint;
  address: string;
}
export const rangeKey = field.struct<RangeKey>(32, {
  prefixLength: [0, field.u32],
  scope: [4, field.u32],
  rangesId: [8, field.u64],
  address: [16, field.address],
});

export interface Service {
  name: Buffer;
  port: number;
  protocol: number;
  isV6: number;
  connections: bigint;
  bytesToBackends: bigint;
  bytesFromBackends: bigint;
  unanswered: bigint;
  turnedAway: bigint;
  refused: bigint;
  icmpErrors: bigint;
}
export const service = field.struct<Service>(192, {
  name: [0, field.bytes(128)],
  port: [128, field.be16],
  protocol: [130, field.u8],
  isV6: [131, field.u8],
  connections: [136, field.u64],
  bytesToBackends: [144, field.u64],
  bytesFromBackends: [152, field.u64],
  unanswered: [160, field.u64],
  turnedAway: [168, field.u64],
  refused: [176, field.u64],
  icmpErrors: [184, field.u64],
});

export interface AffinityKey {
  serviceId: bigint;
  client: string;
}
export const affinityKey = field.struct<AffinityKey>(32, {
  serviceId: [0, field.u64],
  client: [8, field.address],
});

export interface Affinity {
  key: AffinityKey;
  address: string;
  port: number;
  lastUsed: number;
}
export const affinity = field.struct<Affinity>(56, {
  key: [0, affinityKey],
  address: [32, field.address],
  port: [48, field.be16],
  lastUsed: [52, field.u32],
});

export const VerdictLimit = { FIRST_PORT: 32768, MILLISECONDS: 80, SETS: 2048, SET_SIZE: 2 } as const;
export type VerdictLimit = (typeof VerdictLimit)[keyof typeof VerdictLimit];

export interface VerdictKey {
  client: string;
  backend: string;
  ifindex: number;
  backendPort: number;
  protocol: number;
  masquerades: number;
}
export const verdictKey = field.struct<VerdictKey>(40, {
  client: [0, field.address],
  backend: [16, field.address],
  ifindex: [32, field.u32],
  backendPort: [36, field.be16],
  protocol: [38, field.u8],
  masquerades: [39, field.u8],
});

export const VerdictStage = { FIRST_REQUEST: 0, FIRST_REPLY: 1, LATER_REQUEST: 2, ACCEPTED: 3 } as const;
export type VerdictStage = (typeof VerdictStage)[keyof typeof VerdictStage];

export interface Verdict {
  version: number;
  generation: number;
  expires: bigint;
  key: VerdictKey;
  samplePort: number;
  stage: number;
  mark: number;
  hops: NextHop[];
}
export const verdict = field.struct<Verdict>(128, {
  version: [0, field.u32],
  generation: [4, field.u32],
  expires: [8, field.u64],
  key: [16, verdictKey],
  samplePort: [56, field.be16],
  stage: [58, field.u8],
  mark: [60, field.u32],
  hops: [64, field.array(nextHop, 2)],
});

export interface VerdictSet {
  entries: Verdict[];
}
export const verdictSet = field.struct<VerdictSet>(256, { entries: [0, field.array(verdict, 2)] });

export interface VerdictLease {
  expires: bigint;
  routeMtu: number;
}
export const verdictLease = field.struct<VerdictLease>(16, {
  expires: [0, field.u64],
  routeMtu: [8, field.u32],
});

export interface ShortcutTurns {
  offer: bigint;
  lease: bigint;
}
export const shortcutTurns = field.struct<ShortcutTurns>(16, {
  offer: [0, field.u64],
  lease: [8, field.u64],
});

export interface ShortcutOffer {
  flow: FlowName;
  tracked: FlowKey;
  granted: number;
}
export const shortcutOffer = field.struct<ShortcutOffer>(96, {
  flow: [0, flowName],
  tracked: [48, flowKey],
  granted: [88, field.u32],
});

export const Tag = {
  NONE: 0,
  SENT: 60928,
  RECEIVED: 60929,
  UNMATCHED: 60930,
  TRANSLATED: 60931,
  SAMPLE: 60932,
  REPLAY: 60933,
  REPLAY_END: 60934,
  ROUTED_END: 60935,
  WAITED: 60936,
  RELAY: 60937,
  TRIM: 60938,
  COPY: 60939,
  REROUTED: 60940,
  DECLINED: 60941,
  CHECKED: 60960,
  OVERLAP: 60991,
  FIRST_HELD: 60992,
  FIRST_PIECE: 61056,
} as const;
export type Tag = (typeof Tag)[keyof typeof Tag];

export const TraceVerdict = { OPENED: 1, REFUSED: 2, DROPPED: 4 } as const;
export type TraceVerdict = (typeof TraceVerdict)[keyof typeof TraceVerdict];

export const TraceFlag = { AT_CONNECT: 1, SNAT_LATER: 2, TUNNELLED: 4, DIRECT_RETURN: 8 } as const;
export type TraceFlag = (typeof TraceFlag)[keyof typeof TraceFlag];

export interface TraceFilter {
  leaseUntil: number;
  listener: number;
  recordsPerSecond: number;
  port: number;
  verdicts: number;
  network: string;
  mask: string;
  name: Buffer;
  nameMask: Buffer;
}
export const traceFilter = field.struct<TraceFilter>(336, {
  leaseUntil: [0, field.u32],
  listener: [4, field.u32],
  recordsPerSecond: [8, field.u32],
  port: [12, field.be16],
  verdicts: [14, field.u8],
  network: [16, field.address],
  mask: [32, field.address],
  name: [48, field.bytes(128)],
  nameMask: [176, field.bytes(128)],
});

export interface TraceTally {
  second: number;
  records: number;
  overRate: bigint;
  overflowed: bigint;
}
export const traceTally = field.struct<TraceTally>(32, {
  second: [0, field.u32],
  records: [4, field.u32],
  overRate: [8, field.u64],
  overflowed: [16, field.u64],
});

export interface TraceRecord {
  nanoseconds: bigint;
  listener: number;
  verdict: number;
  reason: number;
  path: number;
  flags: number;
  packet: FlowKey;
  to: FlowKey;
  name: Buffer;
}
export const traceRecord = field.struct<TraceRecord>(224, {
  nanoseconds: [0, field.u64],
  listener: [8, field.u32],
  verdict: [12, field.u8],
  reason: [13, field.u8],
  path: [14, field.u8],
  flags: [15, field.u8],
  packet: [16, flowKey],
  to: [56, flowKey],
  name: [96, field.bytes(128)],
});

export const TunnelLimit = { MAGIC: 30209, PEERS: 16384, FRONT_BYTES: 512, FRONTS: 256 } as const;
export type TunnelLimit = (typeof TunnelLimit)[keyof typeof TunnelLimit];

export const TunnelKind = {
  NONE: 0,
  REQUEST: 1,
  REPLY: 2,
  NOTICE: 3,
  DECLINED: 4,
  FRONT: 5,
  HELLO: 6,
  ANSWER: 7,
  ECHO: 8,
} as const;
export type TunnelKind = (typeof TunnelKind)[keyof typeof TunnelKind];

export const TunnelFlag = {
  HAS_FRONT: 1,
  DIRECT_RETURN: 2,
  MOVABLE: 4,
  PROBE: 8,
  WANTS_NOTICE: 16,
  NODE_PORT: 32,
  ESTABLISHED: 64,
  CLIENT_CLOSED: 128,
} as const;
export type TunnelFlag = (typeof TunnelFlag)[keyof typeof TunnelFlag];

export interface TunnelHeader {
  magic: number;
  kind: number;
  flags: number;
  backendPort: number;
  id: number;
  token: Buffer;
}
export const tunnelHeader = field.struct<TunnelHeader>(16, {
  magic: [0, field.be16],
  kind: [2, field.u8],
  flags: [3, field.u8],
  backendPort: [4, field.be16],
  id: [6, field.be16],
  token: [8, field.bytes(8)],
});

export interface PeerKey {
  address: string;
}
export const peerKey = field.struct<PeerKey>(24, { address: [0, field.address] });

export interface Peer {
  key: PeerKey;
  token: Buffer;
  usableUntil: number;
  mtu: number;
  port: number;
}
export const peer = field.struct<Peer>(40, {
  key: [0, peerKey],
  token: [24, field.bytes(8)],
  usableUntil: [32, field.u32],
  mtu: [36, field.u16],
  port: [38, field.be16],
});

export interface PeerName {
  prefixLength: number;
  node: number;
  isV6: number;
}
export const peerName = field.struct<PeerName>(16, {
  prefixLength: [0, field.u32],
  node: [8, field.u32],
  isV6: [12, field.u32],
});

export interface PeerAddress {
  key: PeerName;
  address: string;
}
export const peerAddress = field.struct<PeerAddress>(32, {
  key: [0, peerName],
  address: [16, field.address],
});

export interface TunnelFront {
  owner: bigint;
  second: number;
  length: number;
  bytes: Buffer;
}
export const tunnelFront = field.struct<TunnelFront>(528, {
  owner: [0, field.u64],
  second: [8, field.u32],
  length: [12, field.u32],
  bytes: [16, field.bytes(512)],
});
