// Tracks the routes of type local, whose addresses belong to the node although no device has them.
import { Flag, type Message } from '../netlink/message.js';
import { parseLocalRoute, RouteMessage } from '../netlink/routes.js';

/**
 * The ranges that are local by a route alone, as `ip route add local` makes them. An IPv4 address on lo adds
 * such a route for its whole subnet.
 */
export class LocalRoutes {
  /** For each range, its routes as "KEY IFINDEX". */
  readonly #routes = new Map<string, Set<string>>();

  constructor(private readonly onChange: (range: string) => void) {}

  /** In CIDR notation. */
  ranges(): Iterable<string> {
    return this.#routes.keys();
  }

  has(range: string): boolean {
    return this.#routes.has(range);
  }

  areOn(ifindex: number): boolean {
    return [...this.#routes.values()].some((routes) => [...routes].some((id) => id.endsWith(` ${ifindex}`)));
  }

  apply({ type, flags, body }: Message): void {
    const route = parseLocalRoute(body);
    if (!route) return;
    const { key, range, ifindex } = route;
    const routes = this.#routes.get(range) ?? new Set<string>();
    // The route that was replaced gets no notification of its own.
    if (flags & Flag.REPLACE) for (const id of routes) if (id.startsWith(`${key} `)) routes.delete(id);
    if (type === RouteMessage.DELETE) routes.delete(`${key} ${ifindex}`);
    else routes.add(`${key} ${ifindex}`);
    if (routes.size > 0) this.#routes.set(range, routes);
    else this.#routes.delete(range);
    this.onChange(range);
  }
}
