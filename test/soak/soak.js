// Traffic under seeded random faults. They all hit n1; n2's agent lives through the run, and would show a leak.
import { setTimeout as sleep } from 'node:timers/promises';
import { Command, InvalidArgumentError, Option } from 'commander';
import { readDrops } from '../../dist/dataplane/counters.js';
import { describeMachine } from '../bench/report.js';
import { mapMegabytesOf, memoryOf } from '../bench/scale/usage.js';
import { PATIENT, withFlowTable, withMaps } from '../cluster/agent-helpers.js';
import { FLAVOURS, startLab, until } from '../lab/index.js';
import { audit } from '../packet/flow-table.js';
import { seededRandom } from '../unit/seeded.js';
import { faultsOf } from './faults.js';

function positive(text) {
  if (!(Number(text) > 0)) throw new InvalidArgumentError('It must be a number above 0.');
  return Number(text);
}

const program = new Command('npm run soak --')
  .option('--minutes <number>', 'how long to run', positive, 20)
  .option('--seed <number>', 'chooses the faults', positive, 1)
  .addOption(new Option('--flavour <name>', "the lab's CNI").choices(FLAVOURS).default('ptp'))
  .argument('[flags...]', 'flags for veer run, after --')
  .parse();
const { minutes, seed, flavour } = program.opts();
const flags = program.args;

async function startTraffic({ c1, c2, n1, ext }, { clusterIP, nodePort }) {
  const paths = [
    ['pod', c1, clusterIP, 80],
    ['node', n1, clusterIP, 80],
    ['outside', ext, n1.ip, nodePort],
    ['pod of n2', c2, clusterIP, 80],
  ];
  const loads = new Map();
  for (const [name, host, addresses, port] of paths) {
    for (const [family, address] of Object.entries(addresses)) {
      for (const protocol of ['tcp', 'udp']) {
        const options = { ...PATIENT, protocol, held: 2, interval: 200, duration: Infinity };
        loads.set(`${name}, ${protocol}${family}`, await host.load(address, port, options));
      }
    }
  }
  const each = (action) => Promise.all([...loads.values()].map(action));
  return {
    advance: (connections) => each((load) => load.advance(connections)),
    stop: () => each((load) => load.stop()),
    total: (field) => [...loads.values()].reduce((sum, { report }) => sum + report[field], 0),
    failures: () =>
      [...loads].flatMap(([name, { report }]) =>
        Object.entries(report.failures).map(([kind, count]) => [`${name}: ${kind}`, count]),
      ),
  };
}

function memoryLine({ name, proxy }) {
  return `${name}: agent ${memoryOf(proxy.pid).steadyMb.toFixed(1)} MB, maps ${mapMegabytesOf(proxy.pid).toFixed(1)} MB`;
}

const lab = await startLab({ flavour, proxy: 'none' });
const nodes = [lab.n1, lab.n2];
const backends = [lab.a1, lab.b1, lab.b2, lab.n3];
const web = await lab.service('web', { type: 'NodePort', endpoints: backends });
await lab.useProxy('veer', { nodes, flags });
const traffic = await startTraffic(lab, web);
await traffic.advance(5);
const atStart = nodes.map(memoryLine);

const random = seededRandom(seed);
const faults = faultsOf({ lab, web, backends, flags, random, traffic });
const injected = {};
const failedConnections = () => traffic.failures().reduce((sum, [, count]) => sum + count, 0);
const started = performance.now();
const elapsed = () => (performance.now() - started) / 1000;
while (elapsed() < minutes * 60) {
  const name = random.pick(Object.keys(faults));
  injected[name] = (injected[name] ?? 0) + 1;
  console.log(
    `${elapsed().toFixed(0).padStart(5)} s  ${traffic.total('opened')} connections, ${failedConnections()} failed; next: ${name}`,
  );
  await faults[name]();
  await sleep(1000 + random.int(6000));
}

// With the first sizes again, the maps can be compared.
await lab.n1.restartProxy({ flags });
await traffic.advance(5);
const atEnd = nodes.map(memoryLine);
await traffic.stop();
for (const node of nodes) {
  // The agent's sweeps change the table between the pages that are read.
  await node.proxy.stop();
  await until(
    `the flow table of ${node.name} to agree with its index`,
    () => withFlowTable(node, audit) ?? true,
  );
}

const listed = (pairs) => pairs.map(([name, count]) => `${count} ${name}`).join(', ') || 'none';
const dropsOf = (node) => withMaps(node, (map) => [...readDrops({ map })].filter(([, count]) => count > 0n));
console.log(`
${minutes} minutes on ${[flavour, ...flags].join(' ')}, seed ${seed}. ${describeMachine()}
Faults:           ${listed(Object.entries(injected))}
Connections made: ${traffic.total('opened')}, and ${traffic.total('exchanges')} exchanges on those held throughout
Failures:         ${listed(traffic.failures())}
Drops:            ${nodes.map((node) => `${node.name}: ${listed(dropsOf(node))}`).join('; ')}
                  (the lab's probes of whether an agent has caught up count as no_backend and undefined_port)
Memory at start:  ${atStart.join('; ')}
Memory at end:    ${atEnd.join('; ')}`);
await lab.close();
process.exitCode = failedConnections() > 0 ? 1 : 0;
