// A worker thread that echoes datagrams on the sockets that it is given.
import dgram from 'node:dgram';
import { workerData } from 'node:worker_threads';

for (const { family, fd } of workerData) {
  const socket = dgram.createSocket(`udp${family}`).bind({ fd });
  socket.on('message', (message, { address, port }) => socket.send(message, port, address, () => {}));
}
