// Formats addresses, sizes and ages for tables.
import { formatHostPort, type AddressPort } from '../../support/address.js';
import type { Cell } from './output.js';

export const NONE = '<none>';

export function formatEnd(end: AddressPort | undefined): string {
  return end ? formatHostPort(end.address, end.port) : NONE;
}

export function formatBytes(bytes: number): string {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)}${units[power]}`;
}

/** Uses the largest unit that fits at least twice, as kubectl shows an age. */
export function formatAge(seconds: number): string {
  const units = [
    ['d', 86_400],
    ['h', 3600],
    ['m', 60],
  ] as const;
  const [unit, length] = units.find(([, each]) => seconds >= 2 * each) ?? ['s', 1];
  return `${Math.floor(seconds / length)}${unit}`;
}

export function redUnlessZero(count: number, text = String(count)): Cell {
  return count > 0 ? { text, style: 'red' } : text;
}
