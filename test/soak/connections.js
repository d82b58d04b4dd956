// 50,000 real connections from outside, open at once, through one node to one backend on another.
import assert from 'node:assert/strict';
import { fileURLToPath } from 'node:url';
import { startLabWithOneAgent } from '../support/agent/one-agent.js';

const HELPER = [process.execPath, fileURLToPath(new URL('helper.js', import.meta.url))];
/** The connections are spread over processes, so that none needs more than 16,384 descriptors. */
const [PROCESSES, EACH] = [5, 10_000];
const PORT = 9000;
const SLOW = { timeout: 600_000, interval: 200 };

const lab = await startLabWithOneAgent({});
const { n1, b1, ext } = lab;
const { nodePort } = await lab.service('one', { type: 'NodePort', ports: [PORT], endpoints: [b1] });
await lab.settled();
const dropsBefore = await n1.metric('veer_drops_total');

const each = (action) => Promise.all(Array.from({ length: PROCESSES }, (_, index) => action(index)));
await each(() => b1.spawn([...HELPER, 'echo', b1.ip[4], PORT]).logged(/listening/, SLOW));
// Two addresses use the same ports, so that masquerading has conflicts to resolve.
const clients = await each((index) => {
  const [source, firstPort] = [[ext.ip, ext.otherIp][index % 2][4], 33_000 + (index >> 1) * EACH];
  return ext.spawn([...HELPER, 'hold', source, firstPort, EACH, n1.ip[4], nodePort]);
});
await each((index) => clients[index].logged(/holding/, SLOW));
for (const { child } of clients) child.kill('SIGUSR2');
await each((index) => clients[index].logged(/used/, SLOW));

const { stdout } = await b1.exec(['ss', '-Htn', 'state', 'established', 'dst', n1.ip[4]]);
const seen = stdout.trim().split('\n').length;
const drops = (await n1.metric('veer_drops_total')) - dropsBefore;
console.log(`${seen} connections open at the backend, each used once after all were open; ${drops} drops`);
await lab.close();
assert.deepEqual({ seen, drops }, { seen: PROCESSES * EACH, drops: 0 });
