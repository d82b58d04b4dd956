import { messageOf, OperatorError } from '../../support/errors.js';

export interface Finding {
  /** An error breaks Services. A warning may, or will later. */
  readonly severity: 'error' | 'warning';
  readonly problem: string;
  readonly fix: string;
}

/** A check lacks what it needs. The message says what. */
export class CannotCheck extends Error {}

export const error = (problem: string, fix: string): Finding => ({ severity: 'error', problem, fix });
export const warning = (problem: string, fix: string): Finding => ({ severity: 'warning', problem, fix });

/** The refusal that the agent would start with, as a finding. */
export function refusal(thrown: unknown): Finding {
  if (thrown instanceof OperatorError) return error(thrown.problem, thrown.fix);
  throw new CannotCheck(messageOf(thrown));
}

export function* refusalsOf(requirement: () => unknown): Generator<Finding> {
  try {
    requirement();
  } catch (thrown) {
    yield refusal(thrown);
  }
}
