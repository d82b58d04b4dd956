import type { ApiObject } from './encoding.js';
import type { Metadata } from './metadata.js';
import type { Resource } from './resources.js';

export interface RecordHandler<T> {
  /** Called for every event. An object that is ignored is not decoded, and counts as absent. */
  ignores?(metadata: Metadata, isDeleted: boolean): boolean;
  upsert(record: T, previous: T | undefined): void;
  /** Gets the record of the last `upsert`. */
  remove(record: T): void;
}

interface Entry<T> {
  record: T;
  version: string;
  /** The number of the last list that held the object. */
  list: number;
}

/** The records of one resource. It tells its handler of real changes only. */
export class Store<T> {
  /** Keyed by namespace and then name, so that no combined key string has to be built or kept. */
  private readonly namespaces = new Map<string, Map<string, Entry<T>>>();
  private list = 0;

  constructor(
    private readonly resource: Resource<T>,
    private readonly handler: RecordHandler<T>,
  ) {}

  get isEmpty(): boolean {
    return this.namespaces.size === 0;
  }

  *records(): Generator<T> {
    for (const entries of this.namespaces.values()) for (const { record } of entries.values()) yield record;
  }

  /** When the object cannot be decoded this throws, and its last good record stays. */
  put(object: ApiObject, metadata: Metadata): void {
    const { namespace, name, version } = metadata;
    if (name === '') throw new Error('the object has no name');
    const entries = this.namespaces.get(namespace) ?? new Map<string, Entry<T>>();
    const known = entries.get(name);
    if (known) known.list = this.list;
    if (known?.version === version) return;
    const record = object.record(this.resource, metadata);
    if (entries.size === 0) this.namespaces.set(namespace, entries);
    entries.set(name, { record, version, list: this.list });
    this.handler.upsert(record, known?.record);
  }

  delete(namespace: string, name: string): void {
    const entries = this.namespaces.get(namespace);
    const known = entries?.get(name);
    if (!entries || !known) return;
    entries.delete(name);
    if (entries.size === 0) this.namespaces.delete(namespace);
    this.handler.remove(known.record);
  }

  beginList(): void {
    this.list++;
  }

  /** The namespace and name of each object that has not been put since `beginList`. */
  *unlisted(): Generator<[string, string]> {
    if (this.list === 1) return; // Nothing is older than the first list.
    for (const [namespace, entries] of this.namespaces) {
      for (const [name, entry] of entries) if (entry.list !== this.list) yield [namespace, name];
    }
  }
}
