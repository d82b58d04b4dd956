// The options that `veer probe` shares with the plugin's, so nothing here may load the addon.
import type { Option } from 'commander';
import { address, integer, listOf } from '../../config/values.js';
import { OperatorError } from '../../support/errors.js';
import { DEFAULT_SAMPLE, MAX_SAMPLE } from '../probe/report.js';
import { typedOption } from './filters.js';

export const sampleOption = (): Option =>
  typedOption(
    '--sample <count>',
    'The most backends to try.',
    integer(1, MAX_SAMPLE),
    String(DEFAULT_SAMPLE),
  );

export const backendOption = (): Option =>
  typedOption('--backend <addresses>', 'Only these backends, with commas between them.', listOf(address));

export function requireBackendCount(addresses: readonly string[] | undefined): void {
  if (addresses && (addresses.length === 0 || addresses.length > MAX_SAMPLE))
    throw new OperatorError(`--backend has ${addresses.length} addresses`, `give 1 to ${MAX_SAMPLE}`);
}
