// Runs an unpacked Debian package on a node without letting it change the machine.
import { fileURLToPath } from 'node:url';
import { unpacked } from '../../../lab/neighbours.js';

const SCRIPT = fileURLToPath(new URL('confine.sh', import.meta.url));
const ENV = { PATH: '/usr/sbin:/usr/bin', LANG: 'C' };

/**
 * Returns `exec` and `spawn` for the commands of a Debian package that expects a machine of its own. They see the node's
 * network and the package's files, and can neither write a file or a sysctl of the machine nor load a module.
 */
export async function confine(node, name) {
  const holder = node.spawn(['unshare', '--mount', SCRIPT, unpacked(name).root]);
  await holder.logged(/^confined$/m);
  const inside = (argv) => [
    ...['nsenter', `--mount=/proc/${holder.pid}/ns/mnt`],
    ...['setpriv', '--bounding-set=-sys_module', ...argv],
  ];
  return {
    exec: (argv, options) => node.exec(inside(argv), { env: ENV, ...options }),
    spawn: (argv) => node.spawn(inside(argv), { env: ENV }),
    close: () => holder.kill(),
  };
}
