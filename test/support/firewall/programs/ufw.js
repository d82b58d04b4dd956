// Runs the real ufw on a node.
import { confine } from './confine.js';

/** Enables Debian's ufw with its defaults on a node. `command(...args)` is ufw. */
export async function startUfw(node) {
  const { exec, close } = await confine(node, 'ufw');
  // What the package's installation does.
  await exec(['sh', '-c', 'cd /usr/share/ufw && cp *.rules *.init ufw.conf /etc/ufw/']);
  const command = (...args) => exec(['ufw', ...args]);
  await command('--force', 'enable');
  return {
    command,
    async stop() {
      await command('disable');
      await close();
    },
  };
}
