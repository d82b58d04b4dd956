import { printable } from '../support/printable.js';

/** Writes to standard error, which leaves standard output to results. */
export function note(line: string): void {
  process.stderr.write(`${printable(line)}\n`);
}
