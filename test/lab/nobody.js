// Runs veer as an unprivileged user.
import { mkdirSync } from 'node:fs';
import { join, relative } from 'node:path';
import { exec } from './process.js';
import './sandbox.js';
import { REPOSITORY } from './tools.js';

/** On the sandbox's own /run. The checkout and Node.js may lie where only root can go. */
const HOME = '/run/nobody';

/** The command that runs veer as a user without any privilege. Call it once. */
export async function veerAsNobody() {
  mkdirSync(`${HOME}/veer`, { recursive: true });
  mkdirSync(`${HOME}/node`);
  await exec(['mount', '--bind', REPOSITORY, `${HOME}/veer`]);
  // Its whole prefix, because some builds find their libraries beside the program.
  const prefix = join(process.execPath, '../..');
  await exec(['mount', '--bind', prefix, `${HOME}/node`]);
  const user = ['setpriv', '--reuid=65534', '--regid=65534', '--clear-groups'];
  return [...user, join(HOME, 'node', relative(prefix, process.execPath)), `${HOME}/veer/dist/cli/main.js`];
}
