// Watches for another node's probe on this node, for `kubectl veer probe`. It sends nothing.
import { finished } from 'node:stream/promises';
import { openPinned } from '../../dataplane/dataplane.js';
import { requireOwnNamespace } from '../../dataplane/load.js';
import { toJson } from '../output/output.js';
import { Observer } from './observer.js';
import type { Heard } from './report.js';

const LONGEST_MS = 20_000;
const RULES_TIMEOUT_MS = 2000;

/** Prints a line once it listens, and what it has heard once its input ends. */
export async function listen(pinDir: string, ticket: number): Promise<void> {
  const dataplane = openPinned(pinDir);
  requireOwnNamespace(pinDir, dataplane.map('config'));
  const observer = await Observer.start(dataplane, ticket);
  process.stdout.write(`${toJson({ listening: true }, 0)}\n`);
  await finished(process.stdin.resume(), { signal: AbortSignal.timeout(LONGEST_MS) }).catch(() => {});
  process.stdin.destroy();
  observer.close();
  const heard: Heard = { observations: observer.all().map(await observer.ruleNamer(RULES_TIMEOUT_MS)) };
  process.stdout.write(`${toJson(heard, 0)}\n`);
}
