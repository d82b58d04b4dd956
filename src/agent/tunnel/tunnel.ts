// The tunnel's control plane. It does nothing until some Service asks for a tunnel.

import { updateConfig } from '../../dataplane/config-map.js';
import type { ServicePlan } from '../../model/plan.js';
import type { Budget } from '../budget.js';
import { Demand } from './demand.js';
import { Session, type SessionOptions } from './session.js';

export interface TunnelOptions extends Omit<SessionOptions, 'hasBackends'> {
  readonly budget: Pick<Budget, 'addHeap'>;
}

export class Tunnel {
  readonly #demand = new Demand((name, family) => this.#session?.peers?.backendsChanged(name, family));
  #session: Session | undefined;
  /** True at first, to correct what an earlier agent left in the config. */
  #hasChanged = true;
  #bytes = 0;

  constructor(private readonly options: TunnelOptions) {}

  follow(fullName: string, plan: ServicePlan | undefined): void {
    if (this.#demand.follow(fullName, plan)) this.#hasChanged = true;
  }

  /** Acts on the plans of a whole batch, so that a start never sees only some of the Services. */
  batchDone(): void {
    if (!this.#hasChanged) return;
    this.#hasChanged = false;
    const demand = this.#demand;
    updateConfig(this.options.dataplane.map('config'), { resumesFlows: Number(demand.usesMaglev) });
    if (demand.requests.size > 0) {
      const hasBackends: SessionOptions['hasBackends'] = (name, family) => demand.hosts[family].has(name);
      this.#session ??= new Session({ ...this.options, hasBackends });
    } else {
      void this.#session?.stop();
      this.#session = undefined;
    }
    this.#account();
  }

  ownNodeChanged(): void {
    this.#session?.nodesChanged();
  }

  #account(): void {
    const bytes = this.#demand.bytes + (this.#session?.bytes ?? 0);
    this.options.budget.addHeap(bytes - this.#bytes);
    this.#bytes = bytes;
  }
}
