import { OperatorError } from '../support/errors.js';
import type { Definition, Table } from './definition.js';
import { INAPPLICABLE } from './inapplicable.js';
import { KUBE_PROXY_FLAGS } from './kube-proxy-flags.js';
import type { ValueType } from './values.js';
import { VEER_FLAGS } from './veer-flags.js';

export const API_GROUP = 'kubeproxy.config.k8s.io';
export const API_VERSION = `${API_GROUP}/v1alpha1`;
export const KIND = 'KubeProxyConfiguration';

export const HONOURED: Table = { ...VEER_FLAGS, ...KUBE_PROXY_FLAGS };
export const ALL_DEFINITIONS: readonly Definition[] = [...Object.values(HONOURED), ...INAPPLICABLE];

/** Values as text, by flag name or by field path. */
export type Texts = ReadonlyMap<string, string>;

/** A line for the log, kept until the log level is known. */
export interface Notice {
  readonly level: 'info' | 'warn';
  readonly message: string;
}

export function quote(text: string): string {
  return JSON.stringify(text.length > 100 ? `${text.slice(0, 100)}...` : text);
}

/** `source` names the flag or field in the error. */
export function parseValue<T>(type: ValueType<T>, text: string, source: string): T {
  const value = type.parse(text.trim());
  if (value === undefined) {
    throw new OperatorError(`${source} cannot be ${quote(text)}`, `give ${type.expected}`);
  }
  return value;
}
