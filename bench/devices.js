// usage: node bench/devices.js [VETHS] [ROUTES]
// Measures what it costs the agent to watch and hook a node with many devices and routes. The programs are
// stubs, since only the agent is measured.
import { join } from 'node:path';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { loadSettings } from '../dist/config/load.js';
import { addon } from '../dist/native/addon.js';
import { NodeNetwork } from '../dist/node/network.js';
import { createLogger } from '../dist/support/log.js';
import { loadForeignPrograms, nodeMaps } from '../test/support/foreign-program.js';
import { median } from '../test/support/report.js';
import { Host } from '../test/lab/host.js';
import { BPFFS } from '../test/lab/sandbox.js';
import { until } from '../test/lab/wait.js';

const [veths = 5000, routes = 100_000] = process.argv.slice(2).map(Number);
const IDLE_SECONDS = 20;
const FIRST_INDEX = 100;
const NEW_PODS = 21;

const times = (count, make) => Array.from({ length: count }, (_, n) => make(n));
const veth = (n) => `link add v${n} index ${FIRST_INDEX + n} type veth peer name v${n} netns pods`;

async function measure(what, action) {
  const stalls = monitorEventLoopDelay();
  const [started, cpu] = [performance.now(), process.cpuUsage()];
  stalls.enable();
  const result = await action();
  stalls.disable();
  const { user, system } = process.cpuUsage(cpu);
  const figures = [performance.now() - started, (user + system) / 1000, stalls.max / 1e6].map(Math.round);
  console.log('%s: %d ms, %d ms of CPU, longest stall %d ms', what, ...figures);
  return result;
}

const [node] = await Promise.all([new Host('node').create({ existing: true }), new Host('pods').create()]);
await node.configure(
  times(veths, veth),
  ['address add 192.168.7.2/24 dev v0', 'link set v0 up'],
  times(routes, (n) => `route add ${100 + (n >> 16)}.${(n >> 8) & 255}.${n & 255}.0/24 via 192.168.7.1`),
);
const { settings } = await loadSettings(new Map([['pin-dir', join(BPFFS, 'bench')]]));
const [maps, stub] = [nodeMaps(), await loadForeignPrograms()];
const attachment = {
  map: (name) => maps[name] ?? stub.map(name),
  program: stub.program,
  putInService() {},
};
const follow = () =>
  NodeNetwork.start({ settings, log: createLogger('warn'), onAddresses() {}, onHooks() {} });

const first = await measure(`reading ${veths} veths and ${routes} routes`, follow);
await measure('first attach', () => first.attach(attachment));
first.close();
const network = await follow();
await measure('adopting after a restart', () => network.attach(attachment));

const delays = [];
for (let n = veths; n < veths + NEW_PODS; n++) {
  await node.configure(veth(n));
  const started = performance.now();
  await until('the hook', () => addon().queryTcx(FIRST_INDEX + n, 'ingress').length > 0, { interval: 1 });
  delays.push(Math.round(performance.now() - started));
}
console.log(`a new veth is hooked ${median(delays)} ms after ip returns, at most ${Math.max(...delays)} ms`);

await sleep(IDLE_SECONDS * 1000); // For the garbage collector to settle.
const cpu = process.cpuUsage();
await sleep(IDLE_SECONDS * 1000);
const { user, system } = process.cpuUsage(cpu);
console.log(`idle: ${((user + system) / IDLE_SECONDS / 1e4).toFixed(2)} % of a core`);
network.close();
