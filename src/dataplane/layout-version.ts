import { OperatorError } from '../support/errors.js';

export interface Entry {
  readonly key: Buffer;
  readonly value: Buffer;
}

export type Conversion = (entry: Entry) => Entry;

export interface Layout {
  readonly version: number;
  /**
   * Under each older version, the conversion to the next one of every map that changed, by name.
   * Such a map is made anew and filled before the hooks switch; all others are kept.
   */
  readonly migrations: Readonly<Record<number, Readonly<Record<string, Conversion>>>>;
}

/** Giving a meaning to a spare field, where zero is the old behaviour, needs no new version. */
export const LAYOUT: Layout = { version: 1, migrations: {} };

function versionsFrom(stored: number, { version }: Layout): number[] {
  return Array.from({ length: version - stored }, (_, step) => stored + step);
}

export function requireKnownVersion(pinDir: string, stored: number, layout: Layout): void {
  const isNewer = stored > layout.version;
  if (!isNewer && versionsFrom(stored, layout).every((version) => version in layout.migrations)) return;
  throw new OperatorError(
    `${pinDir} holds state of layout ${stored} from ${isNewer ? 'a newer' : 'an older'} veer, and this one` +
      ` has layout ${layout.version}`,
    'run that version, or "veer cleanup", which breaks open connections',
  );
}

/** Undefined when the map's layout is the same as in the stored version. */
export function conversionOf(map: string, stored: number, layout: Layout): Conversion | undefined {
  const steps = versionsFrom(stored, layout).flatMap((version) => layout.migrations[version]?.[map] ?? []);
  return steps.length === 0 ? undefined : (entry) => steps.reduce((result, step) => step(result), entry);
}
