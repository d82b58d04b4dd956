/** A failure that the operator can mend. The CLI prints it as one line, with no stack. */
export class OperatorError extends Error {
  constructor(
    readonly problem: string,
    readonly fix: string,
    options?: ErrorOptions,
  ) {
    super(`${problem}; ${fix}`, options);
    this.name = 'OperatorError';
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The errno name, such as ENOENT, of a Node.js or addon error. */
export function codeOf(error: unknown): string | undefined {
  return error instanceof Error && 'code' in error && typeof error.code === 'string' ? error.code : undefined;
}
