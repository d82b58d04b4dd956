import { mkdirSync, writeFileSync } from 'node:fs';
import { exec } from './process.js';
import './sandbox.js';
import { REPOSITORY } from './tools.js';

/** On the sandbox's own /run. The checkout and Node.js may lie where only root can go. */
const HOME = '/run/nobody';

/** The command that runs veer as a user without any privilege. Call it once. */
export async function veerAsNobody() {
  mkdirSync(`${HOME}/veer`, { recursive: true });
  writeFileSync(`${HOME}/node`, '');
  await exec(['mount', '--bind', REPOSITORY, `${HOME}/veer`]);
  await exec(['mount', '--bind', process.execPath, `${HOME}/node`]);
  const user = ['setpriv', '--reuid=65534', '--regid=65534', '--clear-groups'];
  return [...user, `${HOME}/node`, `${HOME}/veer/dist/cli/main.js`];
}
