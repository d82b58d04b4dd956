#!/usr/bin/env node
// Writes the TypeScript codecs of bpf/layout/*.h. With --check it only fails when they are stale.
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { format, resolveConfig } from 'prettier';
import { bpfCompiler, renderLayout } from './lib/layout.js';

const HEADERS = join(import.meta.dirname, '../bpf/layout');
const OUTPUT = join(import.meta.dirname, '../src/layout/layout.generated.ts');

const { check } = parseArgs({ options: { check: { type: 'boolean' } } }).values;
const headers = readdirSync(HEADERS)
  .filter((name) => name.endsWith('.h'))
  .sort()
  .map((name) => join(HEADERS, name));

const source = await format(
  `// Generated from bpf/layout/*.h, which explain each field, by scripts/generate-layout.js. Do not edit.
  import * as field from './codec.js';

  ${renderLayout(headers, bpfCompiler())}`,
  { ...(await resolveConfig(OUTPUT)), filepath: OUTPUT },
);

if (!existsSync(OUTPUT) || readFileSync(OUTPUT, 'utf8') !== source) {
  if (check) {
    console.error('src/layout/layout.generated.ts is stale; run "npm run build" and commit it');
    process.exit(1);
  }
  writeFileSync(OUTPUT, source);
}
