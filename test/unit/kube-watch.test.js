import assert from 'node:assert/strict';
import { Readable } from 'node:stream';
import { test } from 'node:test';
import { StatusError } from '../../dist/kube/client.js';
import { serviceCidrs } from '../../dist/kube/resources.js';
import { Watch } from '../../dist/kube/watch.js';

const LIST = [
  { type: 'ADDED', object: { metadata: { name: 'first', resourceVersion: '1' }, spec: { cidrs: [] } } },
  {
    type: 'BOOKMARK',
    object: { metadata: { resourceVersion: '2', annotations: { 'k8s.io/initial-events-end': 'true' } } },
  },
];

/** Lists one ServiceCIDR, meets one refusal, and counts its records at its next request. */
function recordsAfter(code) {
  const body = Readable.from(LIST.map((event) => Buffer.from(`${JSON.stringify(event)}\n`)));
  Object.assign(body, { headers: { 'content-type': 'application/json' }, complete: true });
  return new Promise((resolve) => {
    const replies = [
      () => ({ body }),
      () => Promise.reject(new StatusError({ code, message: 'refused', retryAfterSeconds: 0 })),
      () => {
        resolve([...watch.records()].length);
        watch.stop();
        throw new Error('stopped');
      },
    ];
    const client = {
      timing: { minBackoffMs: 1, maxBackoffMs: 1, absentRetryMs: 1, watchSeconds: 1 },
      servers: { all: ['only'] },
      log: { debug() {} },
      request: async () => replies.shift()(),
    };
    const watch = new Watch(client, serviceCidrs(), { upsert() {}, remove() {}, synced() {} });
  });
}

test('ServiceCIDRs outlast a 403, and go with their API', async () => {
  assert.deepEqual([await recordsAfter(403), await recordsAfter(404)], [1, 0]);
});
