// The source ports that the tests choose themselves. A host's own choices lie between `low` and `lower`.

export const SOURCE_PORTS = {
  /** No verdict is cached for these. */
  low: { first: 11_000, last: 29_999 },
  /** Two halves that share their verdicts, unless a rule tells them apart. */
  lower: { first: 53_000, last: 59_267 },
  upper: { first: 59_268, last: 65_535 },
};
export const HALVES = ['lower', 'upper'];

export const otherHalf = (half) => HALVES.find((other) => other !== half);

/** Hands out one host's ports in turn. A reused one would continue an old UDP flow. */
export class SourcePorts {
  #taken = { low: 0, lower: 0, upper: 0 };

  constructor(host) {
    // Reserving the ports instead would make the kernel choose the few ports just above them again and again.
    host.sysctl('net.ipv4.ip_local_port_range', `32768 ${SOURCE_PORTS.lower.first - 1}`);
  }

  /** By default from the half that has been used less. */
  take(range = this.#taken.lower <= this.#taken.upper ? 'lower' : 'upper') {
    const { first, last } = SOURCE_PORTS[range];
    return first + (this.#taken[range]++ % (last - first + 1));
  }
}
