// How the benchmarks present their results.
import { mkdirSync, writeFileSync } from 'node:fs';
import { cpus, release, totalmem } from 'node:os';
import { join } from 'node:path';

/** Three significant digits, or a dash for what was not measured. */
export function formatNumber(value) {
  return value === undefined ? '-' : value.toLocaleString('en-US', { maximumSignificantDigits: 3 });
}

/** An aligned Markdown table. A cell is text, a number or undefined. */
export function markdownTable(header, rows) {
  const cells = [header, ...rows].map((row) =>
    row.map((cell) => (typeof cell === 'string' ? cell : formatNumber(cell))),
  );
  const widths = header.map((_, column) => Math.max(3, ...cells.map((row) => row[column].length)));
  const line = (row) => `| ${row.map((cell, column) => cell.padEnd(widths[column])).join(' | ')} |`;
  const [first, ...rest] = cells;
  return [first, widths.map((width) => '-'.repeat(width)), ...rest].map(line).join('\n');
}

export function describeMachine() {
  const memory = `${Math.round(totalmem() / 2 ** 30)} GB`;
  return `${cpus().length} x ${cpus()[0].model}, ${memory}, Linux ${release()}, Node.js ${process.versions.node}`;
}

/** Writes `{ 'name.svg': text, 'name.json': object }` into a directory. */
export function writeResults(directory, files) {
  mkdirSync(directory, { recursive: true });
  for (const [name, content] of Object.entries(files)) {
    const text = typeof content === 'string' ? content : JSON.stringify(content, undefined, 2);
    writeFileSync(join(directory, name), `${text}\n`);
  }
}

/** The value below which `share` of the values lie. It interpolates between the two nearest. */
export function quantile(values, share) {
  const sorted = values.toSorted((a, b) => a - b);
  const position = (sorted.length - 1) * share;
  const [below, above] = [sorted[Math.floor(position)], sorted[Math.ceil(position)]];
  return below + (above - below) * (position % 1);
}

export const median = (values) => quantile(values, 0.5);
