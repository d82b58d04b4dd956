import { optionsInForce } from '../model/balancing.js';
import type { ServicePlan } from '../model/plan.js';

/** Which Services have which balancing options in force. */
export class BalancedServices {
  readonly #options = new Map<string, readonly string[]>();

  follow(fullName: string, plan: ServicePlan | undefined): void {
    const options = plan?.ports.flatMap(({ balancing }) => optionsInForce(balancing)) ?? [];
    if (options.length > 0) this.#options.set(fullName, [...new Set(options)]);
    else this.#options.delete(fullName);
  }

  /** One for each option of each Service. */
  options(): string[] {
    return [...this.#options.values()].flat();
  }
}
