const UNIT_MS: Readonly<Record<string, number>> = {
  ns: 1e-6,
  us: 1e-3,
  µs: 1e-3,
  μs: 1e-3,
  ms: 1,
  s: 1000,
  m: 60_000,
  h: 3_600_000,
};
const DURATION_PART = new RegExp(`(\\d+(?:\\.\\d*)?|\\.\\d+)(${Object.keys(UNIT_MS).join('|')})`, 'gy');

/** A Go duration such as 1h30m, in milliseconds. Undefined for other text. */
export function parseDuration(text: string): number | undefined {
  if (text === '0') return 0;
  let total = 0;
  let length = 0;
  for (const [part, amount, unit = ''] of text.matchAll(DURATION_PART)) {
    total += Number(amount) * (UNIT_MS[unit] ?? NaN);
    length += part.length;
  }
  return length > 0 && length === text.length ? total : undefined;
}

export const PERIOD_EXPECTED = '0, or a duration from 1s to 24h such as 30s or 5m';

/** Parses a period of the balancing options, in whole seconds. */
export function parsePeriod(text: string): number | undefined {
  const seconds = (parseDuration(text) ?? NaN) / 1000;
  return seconds === 0 || (seconds >= 1 && seconds <= 86_400) ? Math.ceil(seconds) : undefined;
}
