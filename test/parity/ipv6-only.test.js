// The core of the parity suite in an IPv6-only cluster, with generic XDP.
import { registerRuns } from './register.js';
import { core } from './selection.js';

registerRuns([{ flavour: 'ptp', mode: 'xdp-generic', behaviours: core() }], { families: [6] });
