// The parity suite on the ptp flavour, with native XDP.
import { IS_LONG_RUN } from '../support/long.js';
import { registerRuns } from './register.js';
import { wholeSuiteOn } from './selection.js';

/** These try which backend is chosen, which XDP does with tc's code. A short run keeps their core. */
const CHOICES = ['policies', 'endpoints', 'services', 'addresses', 'affinity'];
const isKept = ({ tags }) =>
  IS_LONG_RUN ||
  tags.includes('core') ||
  tags.includes('ptp-only') ||
  !tags.some((tag) => CHOICES.includes(tag));

registerRuns([{ flavour: 'ptp', mode: 'xdp-native', behaviours: wholeSuiteOn('ptp').filter(isKept) }]);
