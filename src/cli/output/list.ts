// Prints long lists as they are read, because a command often runs in the agent's container, under its memory
// limit.
import { once } from 'node:events';
import { table, toJson, type Cell } from './output.js';

type Batches<T> = Iterable<readonly T[]> | AsyncIterable<readonly T[]>;

/** Waits for a slow reader, so that output never piles up in memory. */
export async function writeLines(lines: readonly string[]): Promise<void> {
  if (lines.length > 0 && !process.stdout.write(`${lines.join('\n')}\n`)) await once(process.stdout, 'drain');
}

/** Returns false if there were no rows. The heading is then not printed either. */
export async function writeTable<T>(
  batches: Batches<T>,
  heading: Cell[],
  rowsOf: (item: T) => Cell[][],
): Promise<boolean> {
  const widths: number[] = [];
  for await (const batch of batches) {
    const rows = batch.flatMap(rowsOf);
    if (rows.length > 0) await writeLines(table(widths.length === 0 ? [heading, ...rows] : rows, widths));
  }
  return widths.length > 0;
}

/** Writes one JSON array, with an item on each line. */
export async function writeJson(batches: Batches<unknown>): Promise<void> {
  let last: string | undefined;
  await writeLines(['[']);
  for await (const batch of batches) {
    const lines = [...(last === undefined ? [] : [last]), ...batch.map((item) => toJson(item, 0))];
    last = lines.pop();
    await writeLines(lines.map((line) => `${line},`));
  }
  await writeLines(last === undefined ? [']'] : [last, ']']);
}
