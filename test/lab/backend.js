import net from 'node:net';
import { familyOf } from './addresses.js';
import { listen, udpSocket } from './sockets.js';

// A backend introduces itself with one line, "NAME PEER_ADDRESS PEER_PORT PORT", and echoes.
// Over UDP that line overwrites the start of the echo, so that a reply is as large as its request.

export const unmapped = (address) => address?.replace(/^::ffff:(?=\d+\.)/, '');

const greeting = (name, address, port, ownPort) => `${name} ${unmapped(address)} ${port} ${ownPort}\n`;

export function parseGreeting(line) {
  const [backend, source, sourcePort, backendPort] = line.split(' ');
  return { backend, source, sourcePort: Number(sourcePort), backendPort: Number(backendPort) };
}

/** Answers on `port` of a host until `close()`, which leaves accepted connections open. */
export async function serve(host, port, options = {}) {
  const { name = host.name, protocols = ['tcp', 'udp'], addresses } = options;
  const sockets = [];
  /** The accepted TCP connections that are open. */
  const connections = new Set();

  function accept(socket) {
    connections.add(socket);
    // Clients reset on purpose, and they are the ones who report failures.
    socket.on('error', () => {}).on('close', () => connections.delete(socket));
    socket.write(greeting(name, socket.remoteAddress, socket.remotePort, port));
    socket.pipe(socket);
  }

  function answerDatagrams(address) {
    const socket = udpSocket(host, familyOf(address), { source: address, sourcePort: port });
    return socket.on('message', (request, peer) => {
      const line = Buffer.from(greeting(name, peer.address, peer.port, port));
      socket.send([line, request.subarray(line.length)], peer.port, peer.address, () => {});
    });
  }

  if (protocols.includes('tcp')) {
    for (const address of addresses ?? ['::']) {
      sockets.push(await listen(host, net.createServer({ noDelay: true }, accept), port, address));
    }
  }
  // An SCTP socket on the wildcard would tell its peer of every address that the host has.
  for (const address of protocols.includes('sctp') ? (addresses ?? Object.values(host.ip)) : []) {
    sockets.push(await listen(host, net.createServer(accept), port, address, 'sctp'));
  }
  // One socket for each address, so that a reply comes from the address that was asked.
  if (protocols.includes('udp')) sockets.push(...(addresses ?? Object.values(host.ip)).map(answerDatagrams));

  return { connections, close: () => sockets.forEach((socket) => host.release(socket)) };
}
