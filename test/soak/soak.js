// Runs traffic under seeded random faults. Only n1's agent is ever restarted, so n2's would show a memory leak.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { Command, InvalidArgumentError, Option } from 'commander';
import { readDrops } from '../../dist/dataplane/counters.js';
import { describeMachine } from '../support/report.js';
import { mapMegabytesOf, memoryOf } from '../support/usage.js';
import { withFlowTable, withMaps } from '../support/agent/pins.js';
import { PATIENT } from '../support/agent/traffic.js';
import { FLAVOURS, SERVICE_CIDR, startLab, until } from '../lab/index.js';
import { audit } from '../support/packet/flow-table.js';
import { forFamilies } from '../support/parity/rules.js';
import { bothProtocols } from '../support/parity/targets.js';
import { denyByDefault } from '../support/firewall/strict.js';
import { seededRandom } from '../support/seeded.js';
import { faultsOf } from './faults.js';
import { OWN_PORT, startUntracked } from './untracked.js';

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
const cachesVerdicts = !flags.some((flag) => /^--(shortcuts=false|fast-forward(=true)?)$/.test(flag));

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
for (const backend of backends) await backend.serve(OWN_PORT);
const ports = bothProtocols(80, OWN_PORT);
const cached = await lab.service('cached', { type: 'NodePort', ports, endpoints: backends });
await lab.useProxy('veer', { nodes, flags });
// Only a default-deny firewall breaks a connection whose conntrack entry is missing or wrong.
await denyByDefault(lab.n1);
// The first packet of a pod that has no hook yet reaches those rules untranslated, so they must accept
// frontends too; see docs/firewall.md.
const toFrontends = forFamilies(
  lab,
  (ip, family) => `add rule inet strict forward ${ip} daddr ${SERVICE_CIDR[family]} accept`,
);
await lab.n1.exec(['nft', '-f', '-'], { input: toFrontends.join('\n') });
await lab.n1.rulesRead();
const traffic = await startTraffic(lab, web);
await traffic.advance(5);
const atStart = nodes.map(memoryLine);

const random = seededRandom(seed);
const faults = faultsOf({ lab, web, cached, backends, flags, random, traffic });
const injected = {};
// These flows get their own generator: the order of their draws depends on timing, and would change the faults.
const untracked = startUntracked(lab, cached, seededRandom(~seed));
const { report } = untracked;
const failures = () => [...traffic.failures(), ...Object.entries(report.failures)];
const connections = () => traffic.total('opened') + report.opened;
const failedConnections = () => failures().reduce((sum, [, count]) => sum + count, 0);
const started = performance.now();
const elapsed = () => (performance.now() - started) / 1000;
while (elapsed() < minutes * 60) {
  const name = random.pick(Object.keys(faults));
  injected[name] = (injected[name] ?? 0) + 1;
  console.log(
    `${elapsed().toFixed(0).padStart(5)} s  ${connections()} connections, ${failedConnections()} failed; next: ${name}`,
  );
  await (cachesVerdicts ? untracked.during(name, faults[name]) : faults[name]());
  await sleep(1000 + random.int(6000));
}

// Restore the first table sizes, so that the maps' memory can be compared with that at the start.
await lab.n1.restartProxy({ flags });
await traffic.advance(5);
const atEnd = nodes.map(memoryLine);
await Promise.all([traffic.stop(), untracked.stop()]);
for (const node of nodes) {
  // Stop the agent, or its sweeps would change the table while the audit reads it.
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
Connections made: ${connections()}, and ${traffic.total('exchanges')} exchanges on those held throughout
Begun untracked:  ${report.untracked}, of which ${report.throughFault} stayed open through a fault and ${report.toTheEnd} to the end
                  (by their first fault: ${listed(Object.entries(report.byFault))})
Failures:         ${listed(failures())}
Drops:            ${nodes.map((node) => `${node.name}: ${listed(dropsOf(node))}`).join('; ')}
                  (the lab's probes of whether an agent has caught up count as no_backend and undefined_port)
Memory at start:  ${atStart.join('; ')}
Memory at end:    ${atEnd.join('; ')}`);
await lab.close();
assert.equal(failedConnections(), 0, 'connections failed');
for (const [name, times] of cachesVerdicts ? Object.entries(injected) : [])
  assert.ok(
    report.byFault[name] >= times,
    `too few flows that began untracked stayed open through "${name}"`,
  );
