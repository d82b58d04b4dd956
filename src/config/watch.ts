import { realpathSync, statSync, watch, type FSWatcher } from 'node:fs';
import { dirname } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { messageOf } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import type { Texts } from './catalog.js';
import { loadSettings } from './load.js';
import type { Settings } from './settings.js';

/** The delay before a changed file is read, so that an editor or the kubelet can finish writing. */
const SETTLE_MS = 500;

function versionOf(path: string): string {
  try {
    const { ino, size, ctimeMs } = statSync(path);
    return `${ino} ${size} ${ctimeMs}`;
  } catch {
    return 'absent';
  }
}

/**
 * Calls `onChange` once the file asks for other settings than `current`, and returns a function that stops watching.
 * A file that no longer loads is only reported: a restart on it would stop the agent on every node at once.
 */
export function watchConfigFile(
  flags: Texts,
  current: Settings,
  log: Logger,
  onChange: () => void,
): () => void {
  const path = current.configFile;
  if (path === undefined || !statSync(path, { throwIfNoEntry: false })?.isFile()) return () => {};
  const watchers: FSWatcher[] = [];
  let timer: NodeJS.Timeout | undefined;
  let seen = versionOf(path);
  let hasCompared = false;

  const stop = (): void => {
    clearTimeout(timer);
    for (const watcher of watchers) watcher.close();
  };
  const compare = async (): Promise<void> => {
    timer = undefined;
    const version = versionOf(path);
    const wasWritten = version !== seen;
    if (!wasWritten && hasCompared) return;
    [seen, hasCompared] = [version, true];
    try {
      if (isDeepStrictEqual((await loadSettings(flags)).settings, current)) {
        if (wasWritten) log.info(`${path} has changed, and asks for the same settings`);
        return;
      }
    } catch (error) {
      log.warn(`the changed configuration is not used, and the next start will fail: ${messageOf(error)}`);
      return;
    }
    stop();
    onChange();
  };
  const schedule = (): void => {
    timer ??= setTimeout(() => void compare(), SETTLE_MS).unref();
  };
  const warn = (error: unknown): void =>
    log.warn(`changes to ${path} will go unnoticed: ${messageOf(error)}`);

  try {
    // Editors and the kubelet replace the file, which only a watch on its directory sees. A bind-mounted file is written in place.
    for (const target of new Set([path, dirname(path), dirname(realpathSync(path))])) {
      watchers.push(watch(target, { persistent: false }, schedule).on('error', warn));
    }
  } catch (error) {
    warn(error);
  }
  // The file may have changed since it was first loaded.
  schedule();
  return stop;
}
