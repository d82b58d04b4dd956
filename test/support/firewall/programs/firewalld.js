// Runs the real firewalld on a node.
import { confine } from './confine.js';

/** A system bus that needs none of the users and policies that its package's installation sets up. */
const BUS = `<busconfig>
  <type>system</type>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default">
    <allow own="*"/>
    <allow send_destination="*"/>
    <allow receive_sender="*"/>
  </policy>
</busconfig>`;

/** Runs Debian's firewalld with its defaults on a node. `command(...args)` is firewall-cmd. */
export async function startFirewalld(node) {
  const { exec, spawn, close } = await confine(node, 'firewalld');
  await exec(['sh', '-c', 'mkdir /run/dbus && cat >/run/dbus/bus.conf'], { input: BUS });
  const bus = spawn([
    'dbus-daemon',
    '--config-file=/run/dbus/bus.conf',
    '--nofork',
    '--nosyslog',
    '--print-address',
  ]);
  await bus.logged(/^unix:/m);
  const daemon = spawn(['firewalld', '--nofork', '--nopid', '--log-target=console']);
  const command = (...args) => exec(['firewall-cmd', ...args]);
  await daemon.until('firewalld to run', () => command('--state'), { timeout: 60_000, interval: 200 });
  return {
    command,
    async stop() {
      await daemon.stop();
      await bus.stop();
      await close();
    },
  };
}
