// fixtures/layout-N.json holds the sizes and offsets of layout N. VEER_RECORD_LAYOUT=1 records the current layout's:
// do that for a new layout, never for a released one. test/cluster/upgrade.test.js upgrades from the earlier ones.
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { test } from 'node:test';
import { LAYOUT } from '../../dist/layout/version.js';
import * as layout from '../../dist/layout/layout.generated.js';

const FIXTURE = new URL(`fixtures/layout-${LAYOUT.version}.json`, import.meta.url);
/** These structs pass only between an agent and the programs that it loaded, so they may change freely. */
const NOT_STORED = /^(flowQuery|decision|flowTableSizes|flowName)$/;

const structs = Object.fromEntries(
  Object.entries(layout)
    .filter(([name, { offsets }]) => offsets && !NOT_STORED.test(name))
    .map(([name, { size, offsets }]) => [name, { size, offsets }]),
);
if (process.env.VEER_RECORD_LAYOUT) writeFileSync(FIXTURE, `${JSON.stringify(structs, null, 2)}\n`);

test('within a layout version, a struct only gains fields in its spare bytes', () => {
  for (const [name, { size, offsets }] of Object.entries(JSON.parse(readFileSync(FIXTURE, 'utf8')))) {
    const advice = `${name} has changed: raise LAYOUT.version, upgrade from the old one, and record a fixture`;
    assert.deepEqual(structs[name], { size, offsets: { ...structs[name]?.offsets, ...offsets } }, advice);
  }
});
