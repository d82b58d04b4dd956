import type { ValueType } from './values.js';

/** One flag, one KubeProxyConfiguration field, or both. Parsing, help and the manual all come from these. */
export interface Definition<T = unknown> {
  readonly flag?: string;
  readonly shortFlag?: string;
  /** A dotted path. */
  readonly field?: string;
  /** Read in place of `field` when the file's mode is nftables. */
  readonly nftablesField?: string;
  /** The flag applies even with --config, although the file has a field for it. */
  readonly flagWins?: boolean;
  readonly type: ValueType<T>;
  /** The default, spelt as on the command line. */
  readonly default?: string;
  /** What the flag does or, if veer ignores it, why. */
  readonly help: string;
}

export type Table = Readonly<Record<string, Definition>>;

/** The parsed values of a table. Only an entry with no default can be undefined. */
export type ValuesOf<T extends Table> = {
  readonly [K in keyof T]: T[K] extends Definition<infer V>
    ? T[K] extends { default: string }
      ? V
      : V | undefined
    : never;
};
