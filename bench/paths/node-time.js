// The CPU time that a node spends on forwarding, although it shares its kernel with the rest of the lab.
import { join } from 'node:path';
import { addon } from '../../dist/native/addon.js';
import { REPOSITORY } from '../../test/lab/tools.js';

const FIRST_ENTRY = Buffer.alloc(4);
/** Each program has its tracepoint's name. */
const TRACEPOINTS = ['softirq_exit', 'netif_receive_skb'];

/** Runs `action`, and gives its `result` and the `milliseconds` that the node spent on received packets meanwhile. */
export async function timeOn(node, action) {
  const object = addon().openObject(join(REPOSITORY, 'out/bench-bpf/node-time.bpf.o'));
  const handles = [object];
  const keep = (handle) => (handles.push(handle), handle);
  try {
    await object.load();
    const netns = Buffer.alloc(8);
    netns.writeBigUInt64LE(node.within(() => addon().netnsCookie()));
    keep(object.map('watched_netns')).update(FIRST_ENTRY, netns);
    for (const name of TRACEPOINTS) keep(addon().attachTracepoint(keep(object.program(name)), name));
    const result = await action();
    const nanoseconds = keep(object.map('nanoseconds')).lookup(FIRST_ENTRY).readBigUInt64LE();
    return { result, milliseconds: Number(nanoseconds) / 1e6 };
  } finally {
    for (const handle of handles.toReversed()) handle.close();
  }
}
