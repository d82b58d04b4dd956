// Preloads faults.js into an agent.

/** The environment of an agent that runs with these variables, which faults.js lists. */
export function withFaults(variables) {
  return { NODE_OPTIONS: `--import=${new URL('faults.js', import.meta.url)}`, ...variables };
}
