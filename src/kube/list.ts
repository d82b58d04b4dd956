import type { ApiClient } from './client.js';
import type { Resource } from './resources.js';
import { Watch } from './watch.js';

/** Lists a resource once. Unlike a watch, it does not retry when the server is unreachable or refuses. */
export async function listOnce<T>(client: ApiClient, resource: Resource<T>, timeoutMs: number): Promise<T[]> {
  const signal = AbortSignal.timeout(timeoutMs);
  const { body } = await client.request({ path: resource.path, query: { limit: '1' }, signal });
  body.on('error', () => {}).resume();
  signal.throwIfAborted();
  let watch!: Watch<T>;
  try {
    await new Promise<void>((synced, reject) => {
      watch = new Watch(client, resource, { upsert() {}, remove() {}, synced });
      signal.addEventListener('abort', () => reject(new Error(`listing ${resource.name} timed out`)));
    });
    return [...watch.records()];
  } finally {
    watch.stop();
  }
}
