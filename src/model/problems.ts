// The mistakes in a Service or its slices that planning finds and reports to the user.

export interface Problem {
  /** Used as an Event's reason and as a metric's label. */
  readonly reason:
    | 'InvalidAddress'
    | 'ForbiddenAddress'
    | 'InvalidSourceRange'
    | 'InvalidPort'
    | 'InvalidAnnotation'
    | 'TooManyForMaglev';
  readonly message: string;
}

export type Report = (reason: Problem['reason'], message: string) => void;

/** Each problem becomes a log line and an Event, and one object can have many thousands of problems. */
export const MAX_PROBLEMS_PER_REASON = 10;

/** The last problem of a reason, which says that further problems were left out. */
export function moreProblems<Reason extends string>(reason: Reason): { reason: Reason; message: string } {
  return { reason, message: `only the first ${MAX_PROBLEMS_PER_REASON} ${reason} problems are listed` };
}

/** Adds a problem to those of one Service, unless it is a duplicate or its reason has reached the limit. */
export function addProblem(problems: Problem[], reason: Problem['reason'], message: string): void {
  const alike = problems.filter((problem) => problem.reason === reason);
  if (alike.length > MAX_PROBLEMS_PER_REASON || alike.some((problem) => problem.message === message)) return;
  problems.push(alike.length < MAX_PROBLEMS_PER_REASON ? { reason, message } : moreProblems(reason));
}

/** Quotes a user's text, cut short enough for an Event. */
export function quoted(text: string): string {
  return JSON.stringify(text.length > 64 ? `${text.slice(0, 64)}...` : text);
}
