#!/usr/bin/env node
// Bundles the kubectl plugin, its libraries and the chart into dist/kubectl-veer.js, which needs only Node.js.
import { buildSync } from 'esbuild';
import { readdirSync, readFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import { fileURLToPath } from 'node:url';
import { replaceFile } from './lib/replace-file.js';

const CHECKOUT = fileURLToPath(new URL('..', import.meta.url));
const CHART = join(CHECKOUT, 'deploy/chart');
const OUTPUT = join(CHECKOUT, 'dist/kubectl-veer.js');

const read = (...path) => readFileSync(join(...path), 'utf8');

const chart = readdirSync(CHART, { recursive: true, withFileTypes: true })
  .filter((entry) => entry.isFile())
  .map(({ parentPath, name }) => [relative(CHART, join(parentPath, name)), read(parentPath, name)]);
const { version } = JSON.parse(read(CHECKOUT, 'package.json'));

const { outputFiles, metafile } = buildSync({
  absWorkingDir: CHECKOUT,
  entryPoints: ['src/plugin/main.ts'],
  bundle: true,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  // The CommonJS libraries require Node.js's own modules.
  banner: { js: "const require = process.getBuiltinModule('node:module').createRequire(import.meta.url);" },
  define: { BUNDLED: JSON.stringify({ version, chart: Object.fromEntries(chart.sort()) }) },
  metafile: true,
  write: false,
});

const inputs = Object.keys(metafile.inputs);
if (inputs.includes('src/native/addon.ts')) throw new Error('the plugin must not import the addon');

/** The libraries' licences ask that each copy carries them. */
const libraries = new Set(
  inputs.flatMap((path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []),
);
const licences = ['.', ...libraries].flatMap((path) =>
  readdirSync(join(CHECKOUT, path))
    .filter((name) => /^licen[cs]e/i.test(name))
    .map((name) => `${join(path, name)}\n\n${read(CHECKOUT, path, name)}\n`.replace(/^/gm, '// ')),
);

replaceFile(OUTPUT, `${outputFiles[0].text}${licences.join('\n')}\n`, { mode: 0o755 });
