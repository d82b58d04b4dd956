// The whole parity suite on the ptp flavour, with native XDP.
import { registerRuns } from './register.js';
import { wholeSuiteOn } from './selection.js';

registerRuns([{ flavour: 'ptp', mode: 'xdp-native', behaviours: wholeSuiteOn('ptp') }]);
