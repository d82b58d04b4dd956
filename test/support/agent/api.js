// What the tests of the API client share.
import { pino } from 'pino';
import { ApiClient } from '../../../dist/kube/client.js';
import { Watch } from '../../../dist/kube/watch.js';
import { startRelay } from '../../lab/relay.js';
import { until } from '../../lab/wait.js';

/** The watch cache refuses streaming lists on an etcd older than 3.4.31. Without it, any etcd will do. */
export const STREAMING_LISTS = { flags: ['--watch-cache=false'] };

/** A relay that stops with the test. */
export async function openRelay(t, controlPlane, options) {
  const relay = await startRelay(controlPlane, options);
  t.after(() => relay.stop());
  return relay;
}

/** A client that closes with the test. Its `logged` and `samples` fill as it works. */
export async function openClient(t, options) {
  const logged = [];
  const samples = [];
  const client = await ApiClient.connect({
    log: pino({ level: 'info' }, { write: (line) => logged.push(JSON.parse(line)) }),
    onRequest: (sample) => samples.push(sample),
    ...options,
    timing: { minBackoffMs: 20, maxBackoffMs: 200, ...options.timing },
  });
  t.after(() => client.close());
  return Object.assign(client, { logged, samples });
}

/** A watch that stops with the test, and what its handler received: `held` by name, and `changes` in order. */
export function observe(t, client, resource) {
  const held = new Map();
  const changes = [];
  const watch = new Watch(client, resource, {
    upsert(record, previous) {
      held.set(record.name, record);
      changes.push(`${previous ? 'update' : 'add'} ${record.name}`);
    },
    remove(record) {
      held.delete(record.name);
      changes.push(`remove ${record.name}`);
    },
    synced: () => changes.push('synced'),
  });
  t.after(() => watch.stop());
  return {
    watch,
    held,
    changes,
    synced: () => until(`${resource.name} to sync`, () => watch.synced),
    saw: (change) => until(`"${change}"`, () => changes.includes(change)),
  };
}
