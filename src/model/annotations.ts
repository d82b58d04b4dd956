// Reading a Service's veer.io annotations.

import { ANNOTATION_PREFIX, type Annotations } from '../kube/records.js';
import { nearestName } from '../support/nearest.js';
import { quoted, type Report } from './problems.js';

const NAMES = [
  'algorithm',
  'sideline',
  'weights',
  'slow-start',
  'drain-deadline',
  'forwarding',
  'port-ranges',
  'source-ranges',
  'answer-ping',
] as const;
const KEYS = NAMES.map((name) => ANNOTATION_PREFIX + name);

export type AnnotationName = (typeof NAMES)[number];

export interface Syntax<T> {
  /** Completes the advice "give …". */
  readonly expected: string;
  /** Gets the text trimmed and in lower case, and returns undefined for a bad value. */
  parse(text: string): T | undefined;
}

export const SWITCH: Syntax<boolean> = {
  expected: 'true or false',
  parse: (text) => (text === 'true' || text === 'false' ? text === 'true' : undefined),
};

export function oneOf<T extends string>(values: readonly T[]): Syntax<T> {
  return { expected: values.join(', '), parse: (text) => values.find((value) => value === text) };
}

export function hasAny(annotations: Annotations): boolean {
  for (const key in annotations) return key !== '';
  return false;
}

/** Undefined if the annotation is absent, or is bad. A bad one is reported. */
export function readAnnotation<T>(
  annotations: Annotations,
  name: AnnotationName,
  syntax: Syntax<T>,
  report: Report,
): T | undefined {
  const key = ANNOTATION_PREFIX + name;
  const text = annotations[key];
  if (text === undefined) return undefined;
  const value = syntax.parse(text.trim().toLowerCase());
  if (value === undefined)
    report('InvalidAnnotation', `${key}: ${quoted(text)} is ignored; give ${syntax.expected}`);
  return value;
}

export function reportUnknownAnnotations(annotations: Annotations, report: Report): void {
  for (const key in annotations) {
    if (KEYS.includes(key)) continue;
    const nearest = nearestName(key, KEYS);
    report(
      'InvalidAnnotation',
      `${quoted(key)} is no annotation of a Service${nearest ? `; did you mean ${nearest}?` : ''}`,
    );
  }
}
