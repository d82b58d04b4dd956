import type { Definition } from './definition.js';
import * as types from './values.js';

const { boolean, duration } = types;
const string = types.text('text');
const scalar = types.text('value', 'scalar');

type Entry = readonly [flag: string | undefined, field: string | undefined, type: Definition['type']];

function because(help: string, ...entries: Entry[]): Definition[] {
  return entries.map(([flag, field, type]) => ({ flag, field, type, help }));
}

/** The flags and fields of kube-proxy that veer accepts and does not use. Each reason ends a sentence. */
export const INAPPLICABLE: readonly Definition[] = [
  ...because(
    'veer applies each change at once, with no sync period',
    ['iptables-sync-period', 'iptables.syncPeriod', duration],
    ['iptables-min-sync-period', 'iptables.minSyncPeriod', duration],
    ['ipvs-sync-period', 'ipvs.syncPeriod', duration],
    ['ipvs-min-sync-period', 'ipvs.minSyncPeriod', duration],
    [undefined, 'nftables.syncPeriod', duration],
    [undefined, 'nftables.minSyncPeriod', duration],
    ['config-sync-period', 'configSyncPeriod', duration],
  ),
  ...because(
    'veer uses no bit of the packet mark',
    ['iptables-masquerade-bit', 'iptables.masqueradeBit', types.integer(0, 31)],
    [undefined, 'nftables.masqueradeBit', types.integer(0, 31)],
  ),
  ...because('--algorithm chooses how veer picks a backend: random, maglev or least-connections', [
    'ipvs-scheduler',
    'ipvs.scheduler',
    string,
  ]),
  ...because('veer never touches IPVS', ['ipvs-exclude-cidrs', 'ipvs.excludeCIDRs', types.cidrs]),
  ...because('veer puts no Service address on a device, so the node never answers ARP for one', [
    'ipvs-strict-arp',
    'ipvs.strictARP',
    boolean,
  ]),
  ...because(
    "veer's flows expire by --tcp-idle-timeout and --udp-idle-timeout",
    ['ipvs-tcp-timeout', 'ipvs.tcpTimeout', duration],
    ['ipvs-tcpfin-timeout', 'ipvs.tcpFinTimeout', duration],
    ['ipvs-udp-timeout', 'ipvs.udpTimeout', duration],
  ),
  ...because(
    'veer keeps a few watches open and paces its own retries and Events',
    ['kube-api-qps', 'clientConnection.qps', types.decimal],
    ['kube-api-burst', 'clientConnection.burst', types.integer(0)],
  ),
  ...because(
    'veer always lists and watches in protobuf',
    ['kube-api-content-type', 'clientConnection.contentType', string],
    [undefined, 'clientConnection.acceptContentTypes', string],
  ),
  ...because(
    'veer writes unbuffered JSON lines to standard error',
    ['logging-format', 'logging.format', string],
    ['log-flush-frequency', 'logging.flushFrequency', scalar],
    ['log-json-split-stream', 'logging.options.json.splitStream', boolean],
    ['log-json-info-buffer-size', 'logging.options.json.infoBufferSize', scalar],
    ['log-text-split-stream', 'logging.options.text.splitStream', boolean],
    ['log-text-info-buffer-size', 'logging.options.text.infoBufferSize', scalar],
  ),
  ...because('veer has one log level, --log-level', ['vmodule', 'logging.vmodule', string]),
  ...because("it serves Go's profiler, and veer runs on Node.js", ['profiling', 'enableProfiling', boolean]),
  ...because('veer hides no metric', [
    'show-hidden-metrics-for-version',
    'showHiddenMetricsForVersion',
    scalar,
  ]),
  ...because(
    'it is deprecated, and the port is part of the bind address',
    ['healthz-port', undefined, types.port],
    ['metrics-port', undefined, types.port],
  ),
  ...because(
    "veer does not read the machine's identifiers",
    ['boot-id-file', undefined, string],
    ['machine-id-file', undefined, string],
  ),
  ...because('it belonged to the userspace mode, which kube-proxy no longer has', [
    undefined,
    'portRange',
    scalar,
  ]),
  ...because(
    'it is for Windows',
    [undefined, 'windowsRunAsService', boolean],
    [undefined, 'winkernel.networkName', string],
    [undefined, 'winkernel.sourceVip', string],
    [undefined, 'winkernel.enableDSR', boolean],
    [undefined, 'winkernel.rootHnsEndpointName', string],
    [undefined, 'winkernel.forwardHealthCheckVip', boolean],
  ),
];
