// Selecting behaviours by tag: a mistake must fail, and not run fewer behaviours.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { FLAVOURS } from '../lab/index.js';
import { applicable, select, TAGS, wholeSuiteOn } from './selection.js';
import { runSuite } from './suite.js';

test('an unknown tag fails', () => {
  assert.throws(() => select({ tags: ['core', 'kore'] }), /unknown tag "kore"/);
  assert.throws(() => select({ without: ['kore'] }), /unknown tag "kore"/);
});

test('an empty selection fails', async () => {
  assert.throws(() => select({ tags: [] }), /no behaviour matches/);
  assert.throws(() => select({ tags: ['core'], without: ['core'] }), /no behaviour matches/);
  const run = { controlPlane: { families: [4] }, behaviours: [{ when: () => false }] };
  await assert.rejects(runSuite({ proxy: 'veer' }, run), /no selected behaviour applies/);
});

test('every tag is in use', () => {
  for (const tag of TAGS)
    assert.ok(
      select({ tags: [tag] }).every(({ tags }) => tags.includes(tag)),
      tag,
    );
});

test('every behaviour applies on a flavour that selects it', () => {
  const reached = FLAVOURS.flatMap((flavour) =>
    applicable(wholeSuiteOn(flavour), { proxy: 'veer', flavour, mode: 'sockets', families: [4, 6] }),
  );
  assert.deepEqual(
    select().filter((behaviour) => !reached.includes(behaviour)),
    [],
  );
});
