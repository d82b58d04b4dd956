// The API client's watches, against the real API server behind a relay that injects faults.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { after, before, describe, test } from 'node:test';
import { nodes, serviceCidrs, services } from '../../dist/kube/resources.js';
import { startControlPlane } from '../lab/control-plane.js';
import * as objects from '../lab/objects.js';
import { faults, isPagedList, isResumedWatch, isStreamingList } from '../lab/relay.js';
import { until } from '../lab/wait.js';
import { observe, openClient, openRelay, STREAMING_LISTS } from '../support/agent/api.js';

const PROXY_NAME = 'service.kubernetes.io/service-proxy-name';
let plane;
let scenes = 0;

before(async () => (plane = await startControlPlane(STREAMING_LISTS)));
after(() => plane.close());

/** A relay, and Services that only this test's watch sees: they carry a proxy name of their own. */
async function scene(t, names = ['a', 'b']) {
  const id = `scene-${++scenes}`;
  const relay = await openRelay(t, plane);
  const service = (name) => objects.service(name, { namespace: id, labels: { [PROXY_NAME]: id } });
  const create = (name) => plane.api.create(service(name));
  for (const name of names) await create(name);
  async function start(options) {
    const client = await openClient(t, { kubeconfig: plane.kubeconfig({ server: relay.url }), ...options });
    return { client, ...observe(t, client, services(id)) };
  }
  return { relay, service, create, start };
}

describe('a watch', { concurrency: 4 }, () => {
  test('delivers the list, then each change, over one request', async (t) => {
    const { relay, service, create, start } = await scene(t);
    const seen = await start();
    await seen.synced();
    await create('c');
    await plane.api.patch(service('a'), { spec: { internalTrafficPolicy: 'Local' } });
    await plane.api.patch(service('b'), { metadata: { labels: { [PROXY_NAME]: 'other' } } });
    await seen.saw('remove b');
    assert.deepEqual(seen.changes.slice(2), ['synced', 'add c', 'update a', 'remove b']);
    assert.equal(seen.held.get('a').internalLocal, true);
    assert.equal(seen.watch.stalenessSeconds(), 0);
    assert.deepEqual(relay.requests.map(isStreamingList), [true]);
  });

  const atStart = {
    'streaming lists refused': [faults.status(422), { when: isStreamingList }],
    'a streaming list that fails inside': [faults.errorEvent(500), { when: isStreamingList }],
    'a streaming list that never starts': [faults.headersOnly, { when: isStreamingList }],
    'a streaming list cut off': [faults.cutAfter(900), { times: 1 }],
    'a streaming list ended early': [faults.cutAfter(900, { cleanly: true }), { times: 1 }],
    'JSON in place of protobuf': [faults.json],
    'frames split into 3 bytes': [faults.trickle(3)],
    'no answer': [faults.silence, { times: 1 }],
    'an error page': [faults.errorPage, { times: 3 }],
    401: [faults.status(401), { times: 3 }],
    403: [faults.status(403), { times: 3 }],
    503: [faults.status(503), { times: 3 }],
  };
  for (const [name, injection] of Object.entries(atStart)) {
    test(`starts despite ${name}`, async (t) => {
      const { relay, create, start } = await scene(t);
      relay.inject(...injection);
      const seen = await start({ timing: { replyMs: 1500 } });
      await seen.synced();
      await create('c');
      await seen.saw('add c');
      assert.deepEqual(seen.changes.slice(0, 2).sort(), ['add a', 'add b']);
      assert.deepEqual(seen.changes.slice(2), ['synced', 'add c']);
    });
  }

  const later = {
    'a reset': { lists: 1 },
    'a cut in mid-frame': { fault: faults.cutAfter(100), lists: 1 },
    'a clean end in mid-frame': { fault: faults.cutAfter(100, { cleanly: true }), lists: 1 },
    'a 500 inside the watch': { fault: faults.errorEvent(500), lists: 1 },
    '410 as a status': { fault: faults.status(410), lists: 2 },
    '410 as an event': { fault: faults.errorEvent(410), lists: 2 },
    'a version from the future': { fault: faults.errorEvent(504, 'Too large resource version'), lists: 2 },
  };
  for (const [name, { fault, lists }] of Object.entries(later)) {
    test(`catches up after ${name}, and repeats nothing`, async (t) => {
      const { relay, service, create, start } = await scene(t);
      const seen = await start();
      await seen.synced();
      relay.stall();
      await create('c');
      await plane.api.delete(service('a'));
      if (fault) relay.inject(fault, { when: isResumedWatch, times: 1 });
      relay.disconnect();
      await seen.saw('remove a');
      assert.deepEqual(seen.changes.slice(2), ['synced', 'add c', 'remove a']);
      assert.equal(relay.requests.filter((each) => !isResumedWatch(each)).length, lists);
    });
  }

  test('removes nothing because of a list that was cut off', async (t) => {
    const { relay, create, start } = await scene(t, ['a', 'b', 'c', 'd']);
    const seen = await start();
    await seen.synced();
    relay.inject(faults.status(410), { times: 1 });
    relay.inject(faults.cutAfter(900, { cleanly: true }), { times: 2 });
    relay.disconnect();
    await create('e');
    await seen.saw('add e');
    await until('a current watch', () => seen.watch.stalenessSeconds() === 0);
    assert.deepEqual(seen.changes.slice(4), ['synced', 'add e']);
  });

  test('resumes after a silent stall, and is stale until data flows again', async (t) => {
    const { relay, create, start } = await scene(t);
    const seen = await start({ timing: { silenceMs: 500, replyMs: 1500 } });
    await seen.synced();
    relay.inject(faults.headersOnly);
    relay.stall();
    await create('c');
    await until('staleness', () => seen.watch.stalenessSeconds() > 1);
    relay.heal();
    await seen.saw('add c');
    await until('a current watch', () => seen.watch.stalenessSeconds() === 0);
    assert.ok(relay.requests.slice(1).every(isResumedWatch));
  });

  test('is not stale when a working server has no changes to send', async (t) => {
    const { relay, start } = await scene(t);
    const seen = await start({ timing: { silenceMs: 300, probeSeconds: 1 } });
    await seen.synced();
    let stalest = 0;
    await until('a probe and the next watch', () => {
      stalest = Math.max(stalest, seen.watch.stalenessSeconds());
      return relay.requests.length >= 3;
    });
    assert.equal(relay.requests[1].query.timeoutSeconds, '1');
    assert.equal(stalest, 0);
  });

  test('outlasts the reply timeout when idle, and resumes where the server ends it', async (t) => {
    const { relay, start } = await scene(t);
    const seen = await start({ timing: { watchSeconds: 3, replyMs: 1500 } });
    await until('a second watch', () => relay.requests.length === 2);
    const [first, second] = relay.requests;
    assert.ok(second.at - first.at > 2900);
    assert.ok(isResumedWatch(second));
    assert.equal(seen.watch.stalenessSeconds(), 0);
  });

  test('waits as long as Retry-After asks', async (t) => {
    const { relay, start } = await scene(t);
    relay.inject(faults.status(429, { 'retry-after': '1' }), { times: 1 });
    const seen = await start();
    await seen.synced();
    assert.ok(relay.requests[1].at - relay.requests[0].at >= 990);
    assert.deepEqual(
      seen.client.samples.map(({ method, code }) => `${method} ${code}`),
      ['GET 429', 'GET 200'],
    );
  });

  test('backs off while the server is down at the start, warns once, and syncs when it is up', async (t) => {
    const { relay, start } = await scene(t);
    relay.stop();
    const seen = await start();
    await until('a second of staleness', () => seen.watch.stalenessSeconds() > 1);
    assert.deepEqual(seen.changes, []);
    assert.ok(seen.client.samples.length < 20);
    await relay.start();
    await seen.synced();
    assert.deepEqual(
      seen.client.logged.map(({ msg }) => msg),
      ['the watch failed; retrying', 'the watch is current again'],
    );
    assert.match(seen.client.logged[0].error, /cannot reach 127.0.0.1:\d+: .*ECONNREFUSED/);
  });

  test('fails over past servers that hang, fail or die', async (t) => {
    const { relay, create, start } = await scene(t);
    const hanging = createServer((socket) => socket.on('error', () => {}).resume());
    await once(hanging.listen(0, '127.0.0.1'), 'listening');
    const failing = await openRelay(t, plane);
    failing.inject(faults.status(503));
    t.after(() => hanging.close());
    const servers = [`127.0.0.1:${hanging.address().port}`, failing.url, relay.url, plane.server];
    const seen = await start({ servers, timing: { connectMs: 1500 } });
    await seen.synced();
    assert.equal(relay.requests.length, 1);
    relay.stop();
    await create('c');
    await seen.saw('add c');
    assert.deepEqual(
      seen.client.samples.map(({ code }) => code),
      ['<error>', '503', '200', '200'],
    );
    assert.deepEqual(seen.client.addresses.at(-1), { address: '127.0.0.1', port: plane.port });
  });

  test('keeps the last good record of an object that cannot be decoded, also through a new list', async (t) => {
    const { relay, service, create, start } = await scene(t);
    // Changes the protobuf tag of externalIPs, a string of length 9, into the tag of a number.
    const spoil = (chunk) => {
      const at = chunk.indexOf('\x2a\x09192.0.2.9');
      if (at >= 0) chunk[at] = 0x28;
    };
    relay.inject(faults.status(410), { when: isResumedWatch });
    relay.inject(faults.edit(spoil));
    const seen = await start();
    await seen.synced();
    await plane.api.patch(service('a'), { spec: { externalIPs: ['192.0.2.9'] } });
    await create('c');
    await seen.saw('add c');
    relay.disconnect();
    await until('the new list', () => seen.watch.skipped === 2 && seen.watch.stalenessSeconds() === 0);
    assert.deepEqual(seen.changes.slice(2), ['synced', 'add c']);
    assert.equal(seen.client.logged.find(({ msg }) => msg === 'skipped an object').name, 'a');
  });

  for (const code of [403, 404]) {
    test(`counts ServiceCIDRs as empty while they answer ${code}`, async (t) => {
      const { relay } = await scene(t, []);
      relay.inject(faults.status(code), { times: 1 });
      const kubeconfig = plane.kubeconfig({ server: relay.url });
      const client = await openClient(t, { kubeconfig, timing: { absentRetryMs: 100 } });
      const seen = observe(t, client, serviceCidrs());
      await seen.saw('add kubernetes');
      assert.deepEqual(seen.changes, ['synced', 'add kubernetes']);
    });
  }

  test('reads a list of several pages, and starts over when its continuation expires', async (t) => {
    const { relay } = await scene(t, []);
    const names = Array.from({ length: 510 }, (_, index) => `paged-${index}`);
    await Promise.all(names.map((name) => plane.api.create(objects.node(name))));
    relay.inject(faults.status(422), { when: isStreamingList });
    relay.inject(faults.status(410), { when: ({ query }) => 'continue' in query, times: 1 });
    const client = await openClient(t, { kubeconfig: plane.kubeconfig({ server: relay.url }) });
    const seen = observe(t, client, nodes());
    await seen.synced();
    assert.deepEqual(
      seen.changes.filter((change) => change.includes('paged-')).sort(),
      names.map((name) => `add ${name}`).sort(),
    );
    assert.equal(relay.requests.filter(isPagedList).length, 4);
  });
});
