// The core of the parity suite in the dual-stack modes that do not get all of it.
import { registerRuns } from './register.js';
import { core } from './selection.js';

registerRuns([
  { flavour: 'ptp', mode: 'fast-forward', behaviours: core() },
  { flavour: 'bridge', mode: 'conntrack', behaviours: core() },
  { flavour: 'vxlan', mode: 'no-conntrack', behaviours: core() },
]);
