// The child processes of connections.js and expiry.js. Usage: helper.js ROLE ARGUMENT...
import { once } from 'node:events';
import net from 'node:net';
import { rawSocket } from '../lab/raw.js';
import { DOMAIN, setSocketOption, SOCKET_TYPE, socketAddress, syscall } from '../lab/syscalls.js';
import { datagramOf, opening } from '../lab/packets.js';

const [SOL_SOCKET, SO_REUSEPORT] = [1, 15];
const AT_ONCE = 100;

async function inParallel(count, action) {
  let next = 0;
  const work = async () => {
    while (next < count) await action(next++);
  };
  await Promise.all(Array.from({ length: AT_ONCE }, work));
}

const ROLES = {
  /** An echo server. Several of them share one port. */
  echo(address, port) {
    const fd = syscall('socket', DOMAIN[4], SOCKET_TYPE.tcp, 0);
    setSocketOption(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    syscall('bind', fd, socketAddress(address, Number(port)));
    const server = net.createServer((socket) => socket.on('error', () => {}).pipe(socket));
    server.listen({ fd, backlog: 4096 }, () => console.log('listening'));
  },

  /** Opens connections, and on SIGUSR2 uses each of them once. A failure ends the process. */
  async hold(localAddress, firstPort, count, host, port) {
    const sockets = [];
    const told = once(process, 'SIGUSR2');
    await inParallel(Number(count), async (index) => {
      sockets[index] = net.connect({ host, port, localAddress, localPort: Number(firstPort) + index });
      await once(sockets[index], 'connect');
    });
    console.log(`holding ${sockets.length}`);
    await told;
    await inParallel(sockets.length, async (index) => {
      sockets[index].write(String(index));
      const [echo] = await once(sockets[index], 'data');
      if (String(echo) !== String(index)) throw new Error(`connection ${index} got the echo of ${echo}`);
    });
    console.log(`used ${sockets.length}`);
  },

  /** Sends one datagram for each of `count` flows, from made-up pods. */
  flows(count, address) {
    const [fd, destination] = [rawSocket(4), socketAddress(address)];
    const datagram = datagramOf(opening('udp', '10.244.128.0', address, 80, { checksum: 'none' }));
    for (let index = 0; index < count; index++) {
      datagram[15] = index >> 15;
      datagram.writeUInt16BE(32_768 + (index % 32_768), 20);
      syscall('sendto', fd, datagram, destination);
    }
  },
};

const [role, ...rest] = process.argv.slice(2);
await ROLES[role](...rest);
