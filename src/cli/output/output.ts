// How the commands that read a node print: JSON for programs, and aligned text for people. Both escape
// control characters, so that names from the cluster cannot send commands to the terminal.
import { printable } from '../../support/printable.js';

export type Format = 'text' | 'json';

const STYLES = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33 } as const;
export type Style = keyof typeof STYLES;
export type Cell = string | number | bigint | { readonly text: string; readonly style: Style };

const COLUMN_GAP = 3;

function usesColour(): boolean {
  return process.stdout.isTTY && !process.env.NO_COLOR && process.env.TERM !== 'dumb';
}

/** Makes the text printable, and colours it on a terminal. */
export function paint(text: string, style?: Style): string {
  return style && usesColour() ? `\x1b[${STYLES[style]}m${printable(text)}\x1b[0m` : printable(text);
}

/**
 * The lines of a table in kubectl's manner. The first row is the heading, if there is to be one.
 * A table that is printed in parts passes the same `widths` each time, and they grow as needed.
 */
export function table(rows: readonly (readonly Cell[])[], widths: number[] = []): string[] {
  const cells = rows.map((row) =>
    row.map((cell) =>
      typeof cell === 'object' ? { ...cell, text: printable(cell.text) } : { text: printable(String(cell)) },
    ),
  );
  for (const row of cells) {
    row.forEach(({ text }, column) => (widths[column] = Math.max(widths[column] ?? 0, text.length)));
  }
  const pad = (cell: { text: string; style?: Style }, column: number) =>
    paint(cell.text, cell.style) + ' '.repeat(widths[column]! - cell.text.length + COLUMN_GAP);
  return cells.map((row) => row.map(pad).join('').trimEnd());
}

/** Big integers become numbers. An `indent` of 0 gives one line, for streams. */
export function toJson(value: unknown, indent = 2): string {
  const text = JSON.stringify(
    value,
    (_, each: unknown) => (typeof each === 'bigint' ? Number(each) : each),
    indent,
  );
  // JSON leaves C1 controls and bidirectional marks unescaped. The escapes that `printable` gives them are
  // valid JSON.
  return text.split('\n').map(printable).join('\n');
}

/** Prints the value, or the lines that `render` makes of it with `paint` and `table`. */
export function print<T>(format: Format, value: T, render: (value: T) => readonly string[]): void {
  process.stdout.write(`${format === 'json' ? toJson(value) : render(value).join('\n')}\n`);
}
