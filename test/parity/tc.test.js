// The whole parity suite on the bridge flavour, with tc hooks alone.
import { registerRuns } from './register.js';
import { wholeSuiteOn } from './selection.js';

registerRuns([{ flavour: 'bridge', mode: 'tc', behaviours: wholeSuiteOn('bridge') }]);
