// What a check of `veer doctor` can report.
import { messageOf, OperatorError } from '../../support/errors.js';

export interface Finding {
  /** An error breaks Services. A warning may break them, or will later. */
  readonly severity: 'error' | 'warning';
  readonly problem: string;
  readonly fix: string;
}

/** Thrown by a check that lacks something it needs. The message says what is missing. */
export class CannotCheck extends Error {}

export const error = (problem: string, fix: string): Finding => ({ severity: 'error', problem, fix });
export const warning = (problem: string, fix: string): Finding => ({ severity: 'warning', problem, fix });

/** Turns an error that would stop the agent from starting into a finding. */
export function findingFrom(thrown: unknown): Finding {
  if (thrown instanceof OperatorError) return error(thrown.problem, thrown.fix);
  throw new CannotCheck(messageOf(thrown));
}

export function* findingsFrom(requirement: () => unknown): Generator<Finding> {
  try {
    requirement();
  } catch (thrown) {
    yield findingFrom(thrown);
  }
}
