// When the agent withholds the verdict lease because its sweeps are behind. test/shortcuts shows that new flows
// then take the stack.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { leaseVerdicts } from '../../dist/agent/shortcuts/verdict-lease.js';
import { Sweeper } from '../../dist/agent/sweeper.js';
import { frameOf } from '../../dist/dataplane/flow-walk.js';
import { Event, flowWalk, SweepTask, verdictLease } from '../../dist/layout/layout.generated.js';
import { addon } from '../../dist/native/addon.js';

/** A sweeper and a lease over made-up maps, with a clock that moves only when it is told to. */
function startNode(t) {
  const node = { now: 0, untracked: 0n, conntrackIsFull: false, sweepTakes: 0, sweeps: 0 };
  let hasEnded = false;
  let onLease, requestLease;
  t.mock.method(performance, 'now', () => node.now);
  t.mock.method(addon(), 'consumeRingBuffer', (_, listener) => (requestLease = listener));
  t.after(() => (hasEnded = true));

  const maps = {
    events: {
      lookup(key) {
        if (hasEnded) throw new Error('the test has ended');
        const value = Buffer.alloc(8);
        if ([Event.FLOW_OPENED, Event.UNTRACKED_FLOW_OPENED].includes(key.readUInt32LE()))
          value.writeBigUInt64LE(node.untracked);
        return value;
      },
    },
    verdict_lease: { update: (_, value) => onLease?.(verdictLease.read(value, 0)) },
  };
  const sweepFlows = {
    testRun({ data }) {
      assert.ok(flowWalk.read(data, data.length - flowWalk.size).tasks & SweepTask.TRACK);
      node.sweeps++;
      node.now += node.sweepTakes;
      node.duringSweep?.();
      return { data: frameOf(flowWalk.encode({ open: 1, leftUntracked: Number(node.conntrackIsFull) })) };
    },
  };
  const dataplane = { map: (name) => maps[name], program: () => sweepFlows };
  const sweeper = new Sweeper(dataplane);
  const onFailure = (error) => assert.ok(hasEnded, error);
  leaseVerdicts({ dataplane, isSafe: () => !sweeper.isBehind(), smallestRouteMtu: () => 1500, onFailure });

  return Object.assign(node, {
    async start() {
      sweeper.run().catch(onFailure);
      await sleep(1);
    },
    /** Advances the clock, and then lets the sweeper run. */
    async after(ms) {
      node.now += ms;
      sweeper.hurry();
      await nextTurn();
      await nextTurn();
    },
    /** Whether the next lease lets a flow use a verdict. */
    async leases() {
      const { expires } = await new Promise((resolve) => {
        onLease = resolve;
        requestLease();
      });
      return expires > 0n;
    },
  });
}

test('an agent that has just started leases no verdict until it has swept', async (t) => {
  const node = startNode(t);
  node.untracked++;
  assert.equal(await node.leases(), false);
  await node.start();
  assert.equal(await node.leases(), true);
});

test('the agent leases verdicts while sweeps keep up, and after any time without an untracked flow', async (t) => {
  const node = startNode(t);
  await node.start();
  for (let second = 0; second < 5; second++) {
    node.untracked++;
    await node.after(1000);
    node.untracked++;
    assert.equal(await node.leases(), true);
  }
  await node.after(1000);
  await node.after(60_000);
  assert.equal(await node.leases(), true);
  node.untracked++;
  assert.equal(await node.leases(), true);
});

test('leases stop once conntrack has been full for 2 s, and resume when every flow has its entry', async (t) => {
  const node = startNode(t);
  await node.start();
  node.conntrackIsFull = true;
  node.untracked++;
  await node.after(2000);
  assert.equal(await node.leases(), true);
  await node.after(1);
  assert.equal(await node.leases(), false);
  await node.after(1000);
  assert.equal(await node.leases(), false);
  node.conntrackIsFull = false;
  await node.after(1000);
  assert.equal(await node.leases(), true);
});

test('leases stop when slow sweeps leave a flow waiting for 2 s, and resume after the next sweep', async (t) => {
  const node = startNode(t);
  node.sweepTakes = 400;
  // This flow opens during a sweep, which may have passed its slot already.
  node.duringSweep = () => node.untracked++;
  await node.start();
  node.duringSweep = undefined;
  await node.after(1500);
  assert.equal(await node.leases(), true);
  await node.after(200);
  assert.deepEqual([await node.leases(), node.sweeps], [false, 1]);
  await node.after(2300);
  assert.deepEqual([await node.leases(), node.sweeps], [true, 2]);
});
