#!/usr/bin/env node
// Checks that the includes in bpf/ point one way: a file includes only from its own folder and from those before it,
// and never in a circle.
import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const ROOT = join(import.meta.dirname, '../bpf');
const FOLDERS = [
  'layout', // The bytes of every map, shared with the agent.
  'lib', // The maps, and small tools that every step uses.
  'packet', // Parsing and rewriting one packet.
  'report', // Counters and trace records.
  'service', // The decision for a new flow: frontend, policy, backend and way.
  'table', // The flow table as a data structure.
  'conntrack', // Calls into the kernel's conntrack.
  'send', // Routing, redirecting and answering packets.
  'flow', // Opening, tracking and forwarding a flow that tc translates.
  'via_conntrack', // Flows that the kernel translates.
  'shortcut', // Sending a flow's packets round the stack.
  'tunnel', // Carrying a flow to the backend's node with its source unchanged.
  'steps', // What the hooks share: handling a packet that has a flow, or has none.
  'hooks', // The programs that are attached.
  'commands', // The programs that the agent and the commands run on demand.
  'probe', // The programs that `veer probe` loads for as long as it runs.
  '.', // The objects.
];

const includes = new Map(
  readdirSync(ROOT, { recursive: true })
    .filter((file) => /\.[ch]$/.test(file))
    .map((file) => {
      const lines = readFileSync(join(ROOT, file), 'utf8').matchAll(/^\s*#\s*include\s*"(.+?)"/gm);
      return [file, [...lines].map(([, path]) => join(dirname(file), path))];
    }),
);
const rank = (file) => FOLDERS.indexOf(dirname(file));
const problems = [];
const visited = new Set();

function visit(file, chain) {
  if (chain.includes(file))
    problems.push(`circle: ${[...chain.slice(chain.indexOf(file)), file].join(' -> ')}`);
  if (visited.has(file)) return;
  visited.add(file);
  if (rank(file) < 0) problems.push(`${file}: add its folder to the list in scripts/check-includes.js`);
  for (const target of includes.get(file)) {
    if (!includes.has(target)) {
      problems.push(
        `${file} includes ${target}, which is not in bpf/; give the path from the including file`,
      );
      continue;
    }
    if (rank(file) >= 0 && rank(target) > rank(file))
      problems.push(`${file} includes ${target}, from a later folder`);
    visit(target, [...chain, file]);
  }
}

for (const file of includes.keys()) visit(file, []);
for (const problem of problems) console.error(problem);
process.exitCode = problems.length > 0 ? 1 : 0;
