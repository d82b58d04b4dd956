// Encodes and writes the entries of the `devices`, `local_addresses` and `local_routes` maps.
import {
  device,
  DeviceFlag,
  DeviceKind,
  deviceLink,
  localAddress,
  localAddressKey,
  localRouteKey,
} from '../../layout/layout.generated.js';
import type { BpfMap, XdpMode } from '../../native/addon.js';
import { scanMap } from '../../native/scan.js';
import { familyOf, formatCidr, parseCidr } from '../../support/address.js';
import { headerLengthOf, isPair } from './classify.js';
import type { HookConfig } from './hook-config.js';

const KINDS = {
  uplink: DeviceKind.UPLINK,
  stacked: DeviceKind.UPLINK,
  pod: DeviceKind.POD,
  loopback: DeviceKind.LOOPBACK,
  bridge: DeviceKind.BRIDGE,
} as const;

/** The bits of a local_route_key that come before the prefix. */
const BITS_BEFORE_PREFIX = { IPv4: 32 + 96, IPv6: 32 } as const;

/** The part of a device's entry that depends on what is attached to it now, not on its hook config. */
export interface AttachedState {
  readonly xdp: XdpMode | undefined;
  readonly foreignPrograms: boolean;
  /** A tc filter shapes the device's traffic. */
  readonly shaped: boolean;
}

/** Undefined for a device that gets no entry. */
export function encodeDevice(config: HookConfig, attached: AttachedState): Buffer | undefined {
  if (config.kind === 'ignored') return undefined;
  const { link, routed, sources } = config;
  const headerLength = headerLengthOf(link);
  return device.encode({
    link: {
      ifindex: link.ifindex,
      routedIfindex: routed.ifindex,
      peerNetns: config.kind === 'pod' ? link.peerNetns : -1,
      kind: KINDS[config.kind],
      headerLength,
      mac: headerLength > 0 ? Buffer.from(routed.mac, 'hex') : undefined,
      flags:
        (config.podSource ? DeviceFlag.POD_SOURCE : 0) |
        (config.hasMacvlans ? DeviceFlag.HAS_MACVLANS : 0) |
        (isPair(link) ? DeviceFlag.VETH : 0) |
        (isPair(link) || link.kind === '' ? DeviceFlag.IGNORES_MARKS : 0) |
        (attached.xdp === 'native' ? DeviceFlag.XDP_NATIVE : 0) |
        (attached.xdp === 'generic' ? DeviceFlag.XDP_GENERIC : 0) |
        (config.xdpTarget ? DeviceFlag.XDP_TARGET : 0) |
        (config.shaped || attached.shaped || attached.foreignPrograms ? DeviceFlag.SHAPED : 0) |
        (attached.foreignPrograms ? DeviceFlag.FOREIGN_PROGRAMS : 0),
    },
    sourceV4: sources.IPv4,
    sourceV6: sources.IPv6,
    borrowsV4: Number(config.borrows.includes('IPv4')),
    borrowsV6: Number(config.borrows.includes('IPv6')),
    forwarderV4: config.forwarders?.IPv4,
    forwarderV6: config.forwarders?.IPv6,
  });
}

function keysOf<Key>(map: BpfMap, size: number, read: (keys: Buffer, offset: number) => Key): Key[] {
  const found: Key[] = [];
  for (const { count, keys } of scanMap(map)) {
    for (let index = 0; index < count; index++) found.push(read(keys, index * size));
  }
  return found;
}

/** Compares with the map itself, so that there is no copy to go stale. */
function store(map: BpfMap, key: Buffer, value: Buffer | undefined): void {
  const stored = map.lookup(key);
  if (value && !stored?.equals(value)) map.update(key, value);
  else if (!value && stored) map.delete(key);
}

export class Entries {
  constructor(
    private readonly devicesMap: BpfMap,
    private readonly addressesMap: BpfMap,
    private readonly routesMap: BpfMap,
  ) {}

  devices(): number[] {
    return keysOf(this.devicesMap, 4, (keys, offset) => keys.readUInt32LE(offset));
  }

  anyDeviceHas(flag: DeviceFlag): boolean {
    for (const { count, values } of scanMap(this.devicesMap)) {
      for (let index = 0; index < count; index++)
        if (values.readUInt16LE(index * device.size + deviceLink.offsets.flags) & flag) return true;
    }
    return false;
  }

  addresses(): string[] {
    return keysOf(
      this.addressesMap,
      localAddressKey.size,
      (keys, offset) => localAddressKey.read(keys, offset).address,
    );
  }

  /** In CIDR notation. */
  localRanges(): string[] {
    const ranges = [];
    // A trie has no batch lookup on every kernel.
    for (let key = this.routesMap.nextKey(); key; key = this.routesMap.nextKey(key)) {
      const { address, prefixLength } = localRouteKey.read(key, 0);
      ranges.push(
        formatCidr({ address, prefixLength: prefixLength - BITS_BEFORE_PREFIX[familyOf(address)] }),
      );
    }
    return ranges;
  }

  setLocalRange(range: string, use: { servesNodePorts: boolean } | undefined): void {
    const cidr = parseCidr(range);
    // parseCidr refuses an IPv6 route to v4-mapped addresses.
    // The kernel allows such a route, but no packet matches it.
    if (!cidr) return;
    const family = familyOf(cidr.address);
    const key = localRouteKey.encode({
      prefixLength: BITS_BEFORE_PREFIX[family] + cidr.prefixLength,
      isV6: Number(family === 'IPv6'),
      address: cidr.address,
    });
    // A lookup would find a wider range too, so there is nothing to compare with.
    if (use) this.routesMap.update(key, Buffer.from(Uint32Array.of(Number(use.servesNodePorts)).buffer));
    else this.routesMap.delete(key);
  }

  setDevice(ifindex: number, value: Buffer | undefined): void {
    store(this.devicesMap, Buffer.from(Uint32Array.of(ifindex).buffer), value);
  }

  /** While `servesNodePorts` is not known, an entry that is there stays as it is. */
  setAddress(address: string, use: { servesNodePorts: boolean | undefined } | undefined): void {
    const key = localAddressKey.encode({ address });
    if (use && use.servesNodePorts === undefined && this.addressesMap.lookup(key)) return;
    const value =
      use && localAddress.encode({ key: { address }, servesNodePorts: use.servesNodePorts ? 1 : 0 });
    store(this.addressesMap, key, value);
  }
}
