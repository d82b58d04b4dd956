import dgram from 'node:dgram';
import { once } from 'node:events';
import { closeSync } from 'node:fs';
import net from 'node:net';
import { EVERYWHERE, familyOf } from './addresses.js';
import { DOMAIN, setSocketOption, SOCKET_TYPE, socketAddress, syscall } from './syscalls.js';

// Ordinary Node.js sockets that live in a host's network namespace.

const SOL_SOCKET = 1;
const SO_REUSEADDR = 2;
const IPPROTO_SCTP = 132;

const anyAddress = (family) => EVERYWHERE[family].split('/')[0];

export function openSocket(host, protocol, family, { source, sourcePort, socketOptions = [] } = {}) {
  // Node.js takes a one-to-one SCTP socket for a TCP one.
  const kind = protocol === 'sctp' ? [SOCKET_TYPE.tcp, IPPROTO_SCTP] : [SOCKET_TYPE[protocol], 0];
  const fd = host.within(() => syscall('socket', DOMAIN[family], ...kind));
  try {
    // With this option the kernel may give two UDP sockets the same automatic port.
    if (protocol === 'tcp' || sourcePort) setSocketOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    for (const option of socketOptions) setSocketOption(fd, ...option);
    if (source || sourcePort || protocol === 'udp') {
      syscall('bind', fd, socketAddress(source ?? anyAddress(family), sourcePort));
    }
    return fd;
  } catch (error) {
    closeSync(fd);
    throw error;
  }
}

/** A net.Socket that is connecting. Options: `source`, `sourcePort`, `socketOptions` as [level, name, value]. */
export function tcpSocket(host, address, port, options = {}) {
  const protocol = options.protocol === 'sctp' ? 'sctp' : 'tcp';
  const fd = openSocket(host, protocol, familyOf(address), options);
  const socket = new net.Socket({ fd, manualStart: true, noDelay: protocol === 'tcp' });
  return host.own(socket.connect(port, address));
}

/** A bound dgram.Socket. The options are those of `tcpSocket`. */
export function udpSocket(host, family, options = {}) {
  const fd = openSocket(host, 'udp', family, options);
  return host.own(dgram.createSocket(`udp${family}`).bind({ fd }));
}

/** Makes a net, tls or http server listen. Without `address` it takes both families. */
export async function listen(host, server, port, address = '::', protocol = 'tcp') {
  const fd = openSocket(host, protocol, familyOf(address), { source: address, sourcePort: port });
  server.on('connection', (socket) => host.own(socket));
  await once(host.own(server).listen({ fd, backlog: 4096 }), 'listening');
  return server;
}
