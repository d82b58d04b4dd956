#!/usr/bin/env node
// The `veer` executable. It runs entry.ts as scripts/bundle-cli.js has bundled it.
import { createRequire } from 'node:module';
import type * as Entry from './entry.js';

const { main } = createRequire(import.meta.url)('./bundle.cjs') as typeof Entry;
await main();
