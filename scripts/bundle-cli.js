#!/usr/bin/env node
// Bundles what tsc made of the `veer` command into dist/cli/bundle.cjs. Node.js loads that in half the time of the
// modules one by one. The libraries stay in node_modules.
import { buildSync } from 'esbuild';
import { join } from 'node:path';
import { replaceFile } from './lib/replace-file.js';

const CHECKOUT = join(import.meta.dirname, '..');

const { outputFiles } = buildSync({
  absWorkingDir: CHECKOUT,
  entryPoints: ['dist/cli/entry.js'],
  bundle: true,
  packages: 'external',
  platform: 'node',
  target: 'node20',
  // In an ES module, every command would load every library. Here one is loaded with the first module that uses it.
  format: 'cjs',
  // The bundle lies in a folder of dist/, as the modules that look for files do. Their paths must begin with "../".
  define: { 'import.meta.url': 'BUNDLE_URL' },
  banner: { js: "'use strict';\nconst BUNDLE_URL = require('node:url').pathToFileURL(__filename).href;" },
  write: false,
});

replaceFile(join(CHECKOUT, 'dist/cli/bundle.cjs'), outputFiles[0].text);
