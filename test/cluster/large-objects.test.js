// The API server accepts objects that are small for etcd and huge for a proxy. Other Services must not notice.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { after, before, test } from 'node:test';
import { objects, until } from '../lab/index.js';
import { eventsAbout, startLabWithOneAgent } from '../support/agent/one-agent.js';

const times = (length, make) => Array.from({ length }, (_, index) => make(index));

let lab;
let other;

before(async () => {
  lab = await startLabWithOneAgent({});
  other = await lab.service('other', { endpoints: [lab.a1] });
  await lab.settled();
});

after(() => lab?.close());

async function assertOtherMovesTo(pod) {
  await other.setEndpoints([pod]);
  await lab.settled();
  assert.deepEqual(await lab.c1.reach(other.clusterIP[4], 80), [pod.name]);
}

/** CPU time, unlike the wait for a change, does not depend on how busy the machine is. */
const cpuSeconds = () => lab.n1.metric('process_cpu_seconds_total');

test('a Service with 15,000 annotations is served, and holds up no other', async () => {
  const annotations = Object.fromEntries(times(15_000, (index) => [`veer.io/a${index}`, '']));
  const before = await cpuSeconds();
  const annotated = await lab.service('annotated', { annotations, endpoints: [lab.b1] });
  await assertOtherMovesTo(lab.b2);
  assert.deepEqual(await lab.c1.reach(annotated.clusterIP[4], 80), ['b1']);
  const spent = (await cpuSeconds()) - before;
  assert.ok(spent < 10, `${spent} s of CPU time`);
  assert.equal(await lab.n1.metric('veer_service_problems', { reason: 'InvalidAnnotation' }), 11);
});

test('a Service with 3,000 ports and 3,000 external IPs is refused before it takes memory', async () => {
  const peakMebibytes = () =>
    Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${lab.n1.proxy.pid}/status`, 'utf8'))[1]) / 1024;
  const before = peakMebibytes();
  await lab.api.create(
    objects.service('grid', {
      ports: times(3000, (index) => index + 1),
      externalIPs: times(3000, (index) => `198.18.${index >> 8}.${index & 255}`),
    }),
  );
  await assertOtherMovesTo(lab.a2);
  const growth = peakMebibytes() - before;
  assert.ok(growth < 50, `${growth} MiB more`);
  const { reason, message } = await until('the Event', async () => (await eventsAbout(lab, 'grid'))[0]);
  assert.equal(reason, 'TooLarge');
  assert.match(message, /spec\.ports \(3000\) .* 9003000 frontends, .* 32768/);
});
