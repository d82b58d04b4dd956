// Builds as much of the lab as the cases need, and takes their samples.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { join } from 'node:path';
import { exec, REPOSITORY, SCRATCH, startLab } from '../../test/lab/index.js';
import { events } from '../../test/support/agent/tunnel.js';
import { reusePorts } from './client.js';
import { CONTENDERS } from './contenders.js';
import { crowd } from './crowd.js';
import { MEASURES } from './measures.js';
import { BARE_WIRE } from './packets.js';
import { endsOf, PATHS } from './paths.js';
import { SCENARIOS } from './scenarios.js';
import { Site } from './site.js';

function progress(text) {
  const line = `${Math.round(process.uptime())} s: ${text}`;
  if (process.stderr.isTTY) process.stderr.write(`\r\x1b[K${line}`);
  else if (!/round (?!1 )/.test(text)) console.error(line);
}

function shuffled(items) {
  const left = [...items];
  return items.map(() => left.splice(randomInt(left.length), 1)[0]);
}

async function buildTools(lab) {
  const tools = { connections: join(SCRATCH, 'connections'), flood: join(SCRATCH, 'flood') };
  await exec(['cc', '-O2', '-o', tools.connections, join(REPOSITORY, 'bench/cluster/connections.c')]);
  await exec(['cc', '-O2', '-o', tools.flood, join(import.meta.dirname, 'flood.c'), '-lbpf']);
  await lab.switch.configure(
    `link add ${BARE_WIRE[0]} type veth peer name ${BARE_WIRE[1]}`,
    BARE_WIRE.map((end) => `link set ${end} up`),
  );
  return tools;
}

/** For each contender that takes part, the servers of its near and far backends. */
function needsOf(cases) {
  return Object.keys(CONTENDERS).flatMap((name) => {
    const own = cases.filter(({ rounds }) => rounds[name]);
    if (own.length === 0) return [];
    const serversOf = (target) => [
      ...new Set(
        own
          .filter(({ path }) => PATHS[path].target === target)
          .flatMap(({ measure }) => MEASURES[measure].servers ?? []),
      ),
    ];
    const servers = { near: serversOf('near'), far: serversOf('far') };
    return [{ name, servers, nodeCount: servers.far.length > 0 ? 2 : 1 }];
  });
}

/** Applies `setUp` to each site, runs `action`, and then undoes the set-up. */
async function withSetUp(setUp, sites, action) {
  const undo = [];
  for (const site of sites) undo.push(await setUp?.(site));
  await action();
  for (const step of undo) await step?.();
}

async function takeRounds({ measure, path, rounds }, sites, { lab, tools, samples }) {
  const last = Math.max(...Object.values(rounds));
  // Round 0 warms up.
  for (let round = 0; round <= last; round++) {
    progress(`${measure}, ${PATHS[path].label}: round ${round} of ${last}`);
    for (const contender of shuffled(sites.filter(({ name }) => round <= rounds[name]))) {
      const sample = await MEASURES[measure].take({
        lab,
        tools,
        contender,
        path,
        ...endsOf(path, contender),
      });
      if (round === 0) continue;
      for (const [figure, value] of Object.entries(sample)) {
        const byContender = ((samples[figure] ??= {})[path] ??= {});
        (byContender[contender.name] ??= []).push(value);
      }
    }
  }
}

async function runScenario(scenario, cases, sites, bench) {
  const participantsOf = (some) => sites.filter(({ name }) => some.some(({ rounds }) => rounds[name]));
  const participants = participantsOf(cases);
  progress(`setting up the ${scenario} cases`);
  await withSetUp(SCENARIOS[scenario], participants, async () => {
    for (const site of participants) await site.settled();
    // crowd() replaces maps without the agent's knowledge, so it must come after the last change to a Service.
    for (const site of participants) if (site.crowded) await crowd(site);
    for (const each of cases) {
      const own = participantsOf([each]);
      await withSetUp(MEASURES[each.measure].prepare, own, () => takeRounds(each, own, bench));
    }
    // A crowded site's agent would otherwise write the later scenarios' Services to the maps that were replaced.
    for (const site of participants) if (site.crowded) await site.entry.proxy.stop();
  });
}

/** Gives `samples[figure][path][contender]`, with a value for each round. */
export async function runCases(cases, otherMain) {
  // The lab, the API server and the proxies keep off the core that is measured.
  execFileSync('taskset', ['-a', '-p', '-c', '0', String(process.pid)]);
  progress('starting the lab');
  const needs = needsOf(cases);
  const total = needs.reduce((sum, { nodeCount }) => sum + nodeCount, 0);
  const lab = await startLab({ families: [4], proxy: 'none', nodeCount: Math.max(3, total) });
  const bench = { lab, tools: await buildTools(lab), samples: {} };
  reusePorts(lab.ext);

  const freeNodes = [...lab.nodes];
  const sites = [];
  for (const { name, servers, nodeCount } of needs) {
    const site = new Site(name, freeNodes.splice(0, nodeCount), bench.tools);
    progress(`setting up ${site.label}`);
    await site.start(servers, name === 'other' ? [process.execPath, otherMain] : undefined);
    sites.push(site);
  }
  for (const scenario of Object.keys(SCENARIOS)) {
    const own = cases.filter((each) => each.scenario === scenario);
    if (own.length > 0) await runScenario(scenario, own, sites, bench);
  }
  for (const { tunnels, entry, label } of sites)
    if (tunnels) assert.equal(events(entry, 'tunnel_fallback'), 0, `${label} masqueraded some flows`);
  progress('done\n');
  await lab.close();
  return bench.samples;
}
