import { ADDON_URL, freshPin, PROBE } from '../support/native/probe.js';
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { exec } from '../lab/process.js';
import { CGROUP } from '../lab/sandbox.js';

/** Runs in a process of its own. */
async function loadAttachAndAdopt({ addonUrl, probe, pin, cgroup }) {
  const native = (await import(addonUrl)).addon();
  const object = native.openObject(probe);
  await object.load();
  const program = object.program('count_one');
  program.testRun({ data: Buffer.alloc(64) });
  native.attachXdp(object.program('xdp_pass'), 1, 'generic');
  native.attachCgroup(object.program('refuse_connect'), cgroup, 'cgroup_inet4_connect');
  native.attachTcx(program, 1, 'ingress').pin(pin);
  native.openPinnedLink(pin).update(program);
  const slot = { ifindex: 1, direction: 'egress', handle: 1, priority: 1 };
  native.ensureClsact(1);
  native.attachFilter(program, slot);
  const { id } = program.info();
  return [native.queryTcx(1, 'ingress')[0] === id, native.queryFilter(slot) === id].join();
}

async function outcomeWith(capabilities) {
  const places = JSON.stringify({ addonUrl: ADDON_URL, probe: PROBE, pin: freshPin(), cgroup: CGROUP });
  const script = `(${loadAttachAndAdopt})(${places}).then(console.log, ({ code }) => console.log(code))`;
  const limit = ['setpriv', '--inh-caps=-all', `--bounding-set=-all${capabilities}`];
  return (await exec([...limit, process.execPath, '--eval', script])).stdout.trim();
}

test('CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON are enough', async () => {
  assert.equal(await outcomeWith(',+bpf,+net_admin,+perfmon'), 'true,true');
});

test('without them, loading fails with EPERM', async () => {
  assert.equal(await outcomeWith(''), 'EPERM');
});
