// Records which balancing options each Service has in force, for the metrics.

import { optionsInForce } from '../model/balancing.js';
import type { ServicePlan } from '../model/plan.js';

export class BalancedServices {
  readonly #options = new Map<string, readonly string[]>();

  follow(fullName: string, plan: ServicePlan | undefined): void {
    const options = plan?.ports.flatMap(({ balancing }) => optionsInForce(balancing)) ?? [];
    if (options.length > 0) this.#options.set(fullName, [...new Set(options)]);
    else this.#options.delete(fullName);
  }

  /** Returns each option once for every Service that uses it. */
  options(): string[] {
    return [...this.#options.values()].flat();
  }
}
