// The whole parity suite on the vxlan flavour, with socket hooks.
import { registerRuns } from './register.js';
import { wholeSuiteOn } from './selection.js';

registerRuns([{ flavour: 'vxlan', mode: 'sockets', behaviours: wholeSuiteOn('vxlan') }]);
