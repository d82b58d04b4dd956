// Tracks which devices have a route to a gateway, which is one sign of an uplink.
import { addressText } from '../netlink/links.js';
import { Flag, type Message } from '../netlink/message.js';
import { RouteMessage, type Route } from '../netlink/routes.js';

const SAMPLES_PER_DEVICE = 32;

interface Samples {
  /** The gateway of each route, by the route's key. It is undefined for a default route without a gateway. */
  readonly routes: Map<string, string | undefined>;
  /** The device has had more routes than were kept. */
  partial: boolean;
}

export interface GatewayListener {
  onChange(ifindex: number): void;
  /** Only a new dump can tell whether a device still has a gateway. */
  onUnsure(): void;
}

/**
 * Only a few routes of each device are kept as samples, so a full BGP table costs no memory. Routes to single
 * hosts are ignored, because some CNIs reach a pod through its link-local address.
 */
export class Gateways {
  readonly #devices = new Map<number, Samples>();
  readonly #devicesByRoute = new Map<string, Set<number>>();

  constructor(private readonly listener: GatewayListener) {}

  devices(): Iterable<number> {
    return this.#devices.keys();
  }

  of(ifindex: number): (string | undefined)[] {
    return [...new Set(this.#devices.get(ifindex)?.routes.values())];
  }

  apply({ type, flags }: Message, route: Route): void {
    if (route.reach === 'host') return;
    const ifindexes = [...(this.#devicesByRoute.get(route.key) ?? [])];
    const uses = (ifindex: number): boolean => route.nextHops.some((hop) => hop.ifindex === ifindex);
    if (type === RouteMessage.DELETE) {
      for (const ifindex of ifindexes.filter(uses)) this.#forget(ifindex, route.key);
      return;
    }
    // The route that was replaced gets no notification of its own.
    if (flags & Flag.REPLACE) for (const ifindex of ifindexes) this.#forget(ifindex, route.key);
    this.#add(route);
  }

  #add({ key, reach, nextHops }: Route): void {
    for (const { ifindex, gateway } of nextHops) {
      if (!gateway && reach !== 'default') continue;
      const samples = this.#devices.get(ifindex) ?? { routes: new Map(), partial: false };
      this.#devices.set(ifindex, samples);
      if (samples.routes.size >= SAMPLES_PER_DEVICE) {
        samples.partial = true;
        continue;
      }
      samples.routes.set(key, gateway && addressText(gateway));
      this.#devicesByRoute.set(key, (this.#devicesByRoute.get(key) ?? new Set<number>()).add(ifindex));
      this.listener.onChange(ifindex);
    }
  }

  #forget(ifindex: number, key: string): void {
    const ifindexes = this.#devicesByRoute.get(key);
    ifindexes?.delete(ifindex);
    if (ifindexes?.size === 0) this.#devicesByRoute.delete(key);

    const samples = this.#devices.get(ifindex);
    if (samples?.partial && samples.routes.size === 1) {
      // Keep the last sample until the dump, so that the device is not classified as a pod's meanwhile.
      this.listener.onUnsure();
      return;
    }
    samples?.routes.delete(key);
    if (samples?.routes.size === 0) this.#devices.delete(ifindex);
    this.listener.onChange(ifindex);
  }
}
