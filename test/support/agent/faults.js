// Preloaded into the agent with --import, to inject faults from outside the product.
//   VEER_TEST_KILL=FILE   die right after the first write that FILE does not list yet, and add it there
//   VEER_TEST_KILL_ONLY=RE   with that, survive the writes that do not match
//   VEER_TEST_KILL_AT=WRITE   die right after the write named WRITE
//   VEER_KILL_EVERY_WRITE=1   count each write on its own, not only the first of its kind
//   VEER_TEST_REJECT=RE   open an object that the verifier rejects in place of those whose path matches
//   VEER_TEST_UNREADABLE=RE   fail to open the files whose path matches
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { basename, dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { config } from '../../../dist/layout/layout.generated.js';

const {
  VEER_TEST_KILL: journal,
  VEER_TEST_KILL_ONLY: only = '',
  VEER_TEST_KILL_AT: fatal,
  VEER_TEST_REJECT: rejected,
  VEER_TEST_UNREADABLE: unreadable,
  VEER_KILL_EVERY_WRITE: exhaustive,
} = process.env;
const REJECTED_OBJECT = fileURLToPath(new URL('../../../out/test-bpf/probe.bpf.o', import.meta.url));
const WRITES = ['pin', 'update', 'setInnerMap', 'delete', 'updateBatch', 'deleteBatch', 'detach', 'testRun'];
/** Writes to these maps are skipped to save time. A property test already stops after each of their entries. */
const SKIPPED_MAPS = ['services', 'ranges', 'members'];

const SWITCHES = ['layoutVersion', 'hooksInService', 'layout1Hooks'].map((field) => config.offsets[field]);

/**
 * Calls `action` after each call of a method. It defines an own property, because a handle's prototype is
 * read-only.
 */
function after(target, method, action) {
  const original = target[method];
  if (!original) return;
  const value = (...parameters) => {
    const result = original.apply(target, parameters);
    if (result instanceof Promise) return result.then(() => action(undefined, ...parameters));
    action(result, ...parameters);
    return result;
  };
  Object.defineProperty(target, method, { value });
}

function injectKills(native) {
  const survived = new Set(journal && fs.readFileSync(journal, 'utf8').split('\n'));
  const counts = new Map();
  /** By default only the first write of each kind is fatal. */
  const wrote = (kind, target = '') => {
    const name = `${kind} ${target}`.trim();
    counts.set(name, (counts.get(name) ?? 0) + 1);
    const write = exhaustive ? `${name} #${counts.get(name)}` : kind;
    if (journal ? survived.has(write) || !new RegExp(only).test(write) : write !== fatal) return;
    if (journal) fs.appendFileSync(journal, `${write}\n`);
    process.kill(process.pid, 'SIGKILL');
  };
  const pinKind = (path) => /previous|next|links|config|flow_table_\d/.exec(path)?.[0] ?? 'new';
  const observe = (handle) => {
    after(handle, 'duplicate', observe);
    for (const method of WRITES) {
      after(handle, method, (_, first, value) => {
        if (method === 'pin') return wrote(`pin ${pinKind(first)}`, basename(first));
        const { name = 'link' } = handle.info();
        if (!exhaustive && SKIPPED_MAPS.includes(name)) return;
        // Each change of the layout version or of the hooks in service counts as its own kind of write, and so
        // does each slot of layout 1's flow_tables.
        if (name === 'config') return wrote(`${method} config ${SWITCHES.map((at) => value[at]).join(' ')}`);
        wrote(`${method} ${name}${name === 'flow_tables' ? first[0] : ''}`);
      });
    }
  };
  after(native, 'openObject', (object) => ['map', 'program'].forEach((each) => after(object, each, observe)));
  for (const open of ['createMap', 'openPinnedMap', 'openPinnedProgram', 'openPinnedLink'])
    after(native, open, observe);
  for (const attach of ['attachTcx', 'attachXdp', 'attachCgroup', 'attachFilter']) {
    after(native, attach, (link) => {
      wrote(attach);
      if (link) observe(link);
    });
  }
  after(fs, 'renameSync', (_, from) => wrote('rename', basename(from)));
  const { rmSync } = fs;
  fs.rmSync = (path, options) => {
    const existed = fs.existsSync(path);
    rmSync(path, options);
    if (existed) wrote('unpin', basename(path));
  };
  syncBuiltinESMExports();
}

function injectRejection(native) {
  const { openObject } = native;
  // The rejected object has none of the real object's settings.
  const ignored = { value() {} };
  const openRejected = () =>
    Object.defineProperties(openObject(REJECTED_OBJECT), {
      setInitialValue: ignored,
      setMaxEntries: ignored,
    });
  native.openObject = (path) => (new RegExp(rejected).test(path) ? openRejected() : openObject(path));
}

function injectReadErrors() {
  const { openSync } = fs;
  fs.openSync = (path, ...rest) => {
    if (new RegExp(unreadable).test(path)) throw Object.assign(new Error('i/o error'), { code: 'EIO' });
    return openSync(path, ...rest);
  };
  syncBuiltinESMExports();
}

// The agent's children inherit the preload, and must be left alone. The addon is found from the agent's path, because
// the agent may be an earlier release.
if (process.argv.includes('run')) {
  const { addon } = await import(join(dirname(process.argv[1]), '../native/addon.js'));
  if (journal || fatal) injectKills(addon());
  if (rejected) injectRejection(addon());
  if (unreadable) injectReadErrors();
}
