// Writes a product of the build that tests may be running.
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';

/** Replaces the file whole, and only if it has changed. */
export function replaceFile(path, text, options) {
  if (existsSync(path) && readFileSync(path, 'utf8') === text) return;
  writeFileSync(`${path}.new`, text, options);
  renameSync(`${path}.new`, path);
}
