// `veer status`: the node at a glance.
import { TABLE_NAMES } from '../../compile/rows.js';
import { readConfig, wasProgrammed } from '../../dataplane/config-map.js';
import { readDrops, readEvents } from '../../dataplane/counters.js';
import { readFlowUsage } from '../../dataplane/flow-walk.js';
import { openPinned, tableLimit, type Dataplane } from '../../dataplane/dataplane.js';
import {
  ConfigFlag,
  device,
  DeviceFlag,
  DeviceKind,
  Hooks as HookMode,
} from '../../layout/layout.generated.js';
import { countEntries } from '../../dataplane/row-map.js';
import { countSidelined } from '../../dataplane/service-counters.js';
import { PinDirectory } from '../../dataplane/pins.js';
import { readOtherProxy } from '../../dataplane/presence-map.js';
import { nameOf } from '../state/enums.js';
import { readFirewallStatus } from '../state/firewall-ways.js';
import { serviceNamesIn, valuesIn } from '../state/pinned.js';
import { viewAgent } from '../state/agent-view.js';
import type { Hooks, NodeStatus, Usage } from './status-view.js';

function readHooks(pinDir: string, dataplane: Dataplane): Hooks {
  const links = [...valuesIn(dataplane.map('devices'), device)].map(({ link }) => link);
  const ofKind = (wanted: number) => links.filter(({ kind }) => kind === wanted).length;
  const flagged = (flag: number) => links.filter(({ flags }) => flags & flag).length;
  return {
    tc: readConfig(dataplane.map('config')).hooksInService === HookMode.CLSACT ? 'clsact' : 'tcx',
    uplinks: ofKind(DeviceKind.UPLINK),
    pods: ofKind(DeviceKind.POD),
    xdpNative: flagged(DeviceFlag.XDP_NATIVE),
    xdpGeneric: flagged(DeviceFlag.XDP_GENERIC),
    socket: new PinDirectory(pinDir).linkNames().some((name) => name.startsWith('cgroup-')),
  };
}

export async function readStatus(pinDir: string): Promise<NodeStatus> {
  const dataplane = openPinned(pinDir);
  const config = readConfig(dataplane.map('config'));
  const { flows, halfOpen } = await readFlowUsage(dataplane);
  const tables: Record<string, Usage> = {
    flows: { used: flows, size: config.maxFlows },
    halfOpenFlows: { used: halfOpen, size: config.maxHalfOpen },
  };
  for (const name of [...TABLE_NAMES, 'affinities'] as const)
    tables[name] = { used: await countEntries(dataplane.map(name)), size: tableLimit(dataplane, name) };
  return {
    programmed: wasProgrammed(dataplane.map('config')),
    layoutVersion: config.layoutVersion,
    features: Object.values(ConfigFlag).flatMap((flag) =>
      config.flags & flag ? [nameOf(ConfigFlag, flag)] : [],
    ),
    otherProxy: readOtherProxy(dataplane),
    services: new Set(serviceNamesIn(dataplane).values()).size,
    sidelinedBackends: await countSidelined(dataplane),
    hooks: readHooks(pinDir, dataplane),
    firewall: readFirewallStatus(dataplane),
    tables,
    drops: Object.fromEntries(readDrops(dataplane)),
    events: Object.fromEntries(readEvents(dataplane)),
    agent: await viewAgent(pinDir),
  };
}
