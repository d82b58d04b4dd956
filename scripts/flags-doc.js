#!/usr/bin/env node
// Writes docs/flags.md from the definitions in src/config. With --check, only fails if the page differs.
import { readFileSync, writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { format, resolveConfig } from 'prettier';
import { INAPPLICABLE } from '../dist/config/inapplicable.js';
import { KUBE_PROXY_FLAGS } from '../dist/config/kube-proxy-flags.js';
import { VEER_FLAGS } from '../dist/config/veer-flags.js';

const PAGE = fileURLToPath(new URL('../docs/flags.md', import.meta.url));

const code = (text) => (text ? `\`${text}\`` : '');
const prose = (text) => text.replaceAll('*', '\\*').replace(/(?<=^| )--?[a-z][\w-]*/g, code);
const flagCell = ({ flag, type }) =>
  code(`--${flag}${type.shape === 'boolean' ? '' : `=<${type.placeholder}>`}`);
const fieldCell = ({ field, nftablesField }) => [field, nftablesField].filter(Boolean).map(code).join(', ');

function table(headings, rows) {
  const line = (cells) => `| ${cells.map((cell) => cell.replaceAll('|', '\\|')).join(' | ')} |`;
  return [headings, headings.map(() => '---'), ...rows].map(line).join('\n');
}

const ownRows = Object.values(VEER_FLAGS).map((entry) => [
  flagCell(entry),
  code(entry.default),
  prose(entry.help),
]);
const honouredRows = Object.values(KUBE_PROXY_FLAGS).map((entry) => [
  flagCell(entry),
  fieldCell(entry),
  code(entry.default),
  prose(entry.help),
]);
const inapplicableRows = INAPPLICABLE.map((entry) => [
  code(entry.flag && `--${entry.flag}`),
  fieldCell(entry),
  prose(entry.help),
]);

const markdown = `<!-- Generated from src/config by "npm run docs:flags". -->

# Flags of \`veer run\`

Flags are written as for kube-proxy: \`--name=value\` or \`--name value\`, \`--switch\` or \`--switch=false\`, and \`-v=2\`.
Lists are comma-separated, and a repeated list flag adds to its list. Durations need a unit: \`90s\`, \`1h30m\`.
A misspelt flag or a bad value stops veer with one line that names it.

## veer's own

These have no field in the configuration file, and count with or without \`--config\`.

${table(['Flag', 'Default', 'Meaning'], ownRows)}

## From kube-proxy

${table(['Flag', 'Field', 'Default', 'Meaning'], honouredRows)}

## Accepted, with no effect

veer logs the reason at start for each such flag that is given, and for each such field that is not empty, zero or false.

${table(['Flag', 'Field', 'Reason'], inapplicableRows)}

## The configuration file

- \`--config\` takes up to 2 MiB of YAML or JSON, in UTF-8 or UTF-16. The \`KubeProxyConfiguration\` may stand alone,
  among other documents such as kubeadm's, or inside its ConfigMap as \`kubectl get\` prints it.
- The file overrides every flag that has a field, even where it leaves that field out. veer warns of each flag that
  loses. \`--hostname-override\` and \`-v\` win over the file.
- \`null\` and \`""\` mean the default. An unknown field is ignored, with a warning that names the nearest known one.
- When the file changes and asks for other settings, the agent exits with status 1, to be started again. Services keep
  working meanwhile. If the changed file does not load, the agent warns and keeps its settings.
`;

const page = await format(markdown, { ...(await resolveConfig(PAGE)), filepath: PAGE });
if (!process.argv.includes('--check')) {
  writeFileSync(PAGE, page);
} else if (readFileSync(PAGE, 'utf8') !== page) {
  console.error('docs/flags.md is out of date; run "npm run docs:flags"');
  process.exitCode = 1;
}
