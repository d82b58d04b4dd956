// What `veer explain` and `veer doctor` ask of a running agent. None of it changes anything.

import { TABLE_NAMES } from '../compile/rows.js';
import type { Agent } from './agent.js';
import { auditPage, surplusOf } from './audit.js';
import type { Handlers } from '../control/socket.js';

export function controlHandlers(agent: Agent): Handlers {
  const { reconciler } = agent;
  return {
    records({ service: name }) {
      const { service, slices } = reconciler.inputsOf(String(name)) ?? {};
      return service && reconciler.context && { service, slices, context: reconciler.context };
    },
    nodes: () => agent.cluster.listNodes(),
    audit: ({ from }) => auditPage(reconciler, agent.tables, Number(from) || 0),
    surplus: ({ table }) =>
      surplusOf(
        reconciler,
        agent.tables,
        TABLE_NAMES.find((name) => name === table)!,
      ),
  };
}
