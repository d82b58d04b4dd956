import Counter from 'prom-client/lib/counter.js';
import Gauge from 'prom-client/lib/gauge.js';
import Histogram from 'prom-client/lib/histogram.js';
import Registry from 'prom-client/lib/registry.js';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';

export interface MetricSpec<Label extends string = never> {
  readonly name: string;
  readonly help: string;
  readonly labelNames?: readonly Label[];
}

type Sample<Label extends string> = readonly [labels: Record<Label, string>, value: number | bigint];
/** A lone number for a metric without labels; undefined or no samples when there is nothing to tell. */
export type Reading<Label extends string> = number | bigint | undefined | Iterable<Sample<Label>>;

/** Metrics are either kept here and updated as things happen, or read from their source at each scrape. */
export class MetricRegistry {
  readonly #registry = new Registry();
  readonly #log: Logger;
  readonly contentType: string = this.#registry.contentType;

  constructor(log: Logger) {
    this.#log = log;
  }

  counter<Label extends string = never>(spec: MetricSpec<Label>): Counter<Label> {
    return new Counter({ ...spec, registers: [this.#registry] });
  }

  gauge<Label extends string = never>(spec: MetricSpec<Label>): Gauge<Label> {
    return new Gauge({ ...spec, registers: [this.#registry] });
  }

  histogram<Label extends string = never>(spec: MetricSpec<Label>, buckets: number[]): Histogram<Label> {
    return new Histogram({ ...spec, buckets, registers: [this.#registry] });
  }

  /** `read` runs at each scrape and gives the whole value. If it throws, only this metric is left out. */
  collect<Label extends string = never>(
    type: 'counter' | 'gauge',
    spec: MetricSpec<Label>,
    read: () => Reading<Label> | Promise<Reading<Label>>,
  ): void {
    const clear = (): void => {
      metric.reset();
      // A reset leaves a metric without labels at 0, which would pass for a reading.
      if (!spec.labelNames?.length) metric.remove({});
    };
    const collect = async (): Promise<void> => {
      try {
        const reading = (await read()) ?? [];
        clear();
        if (typeof reading !== 'object') metric.inc(Number(reading));
        else for (const [labels, value] of reading) metric.inc(labels, Number(value));
      } catch (error) {
        clear();
        this.#log.warn(`cannot read the metric ${spec.name}: ${messageOf(error)}`);
      }
    };
    const options = { ...spec, registers: [this.#registry], collect };
    const metric: Pick<Counter, 'reset' | 'remove' | 'inc'> =
      type === 'counter' ? new Counter<string>(options) : new Gauge<string>(options);
  }

  scrape(): Promise<string> {
    return this.#registry.metrics();
  }
}
