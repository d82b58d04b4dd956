// A thin layer over prom-client's registry.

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
/**
 * A number for a metric without labels, or else samples. Undefined, or no samples, leaves the metric without a
 * value.
 */
export type MetricValue<Label extends string> = number | bigint | undefined | Iterable<Sample<Label>>;

/** A metric is either stored here and updated as things happen, or read from its source at each scrape. */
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

  /** `read` runs at each scrape and returns the absolute value. If it throws, only this metric is left out. */
  collect<Label extends string = never>(
    type: 'counter' | 'gauge',
    spec: MetricSpec<Label>,
    read: () => MetricValue<Label> | Promise<MetricValue<Label>>,
  ): void {
    const clear = (): void => {
      metric.reset();
      // A reset sets a metric without labels to 0, which would look like a real value.
      if (!spec.labelNames?.length) metric.remove({});
    };
    const collect = async (): Promise<void> => {
      try {
        const result = (await read()) ?? [];
        clear();
        if (typeof result !== 'object') metric.inc(Number(result));
        else for (const [labels, value] of result) metric.inc(labels, Number(value));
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
