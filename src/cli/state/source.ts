// A source that holds flows, and its name in a sentence.

export interface Source {
  /** The client address of one of the source's flows. */
  readonly address: string;
  /** `outside` is all outside clients together. */
  readonly kind: 'pod' | 'node' | 'outside address' | 'outside';
  /** Open flows, and how many of them cannot be evicted. Beyond a few thousand, both are estimates. */
  flows: number;
  established: number;
}

export function describeSource({ address, kind }: Source): string {
  if (kind === 'outside') return `outside clients such as ${address}`;
  return kind === 'outside address' ? `the outside client ${address}` : `the ${kind} ${address}`;
}
