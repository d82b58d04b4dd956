// Busy flows through Services of their own. Both ends keep sending, whether or not they receive anything.
import { once } from 'node:events';
import net from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { listen, tcpSocket, udpSocket } from '../../lab/sockets.js';

const CHUNK = Buffer.alloc(20_000);
let nextPort = 9100;

async function publish(lab, backend, targetPort, protocol) {
  const ports = [{ name: 'stream', port: 80, targetPort, protocol }];
  const service = await lab.service(`stream-${targetPort}`, {
    type: 'NodePort',
    ports,
    endpoints: [backend],
  });
  await lab.settled();
  return service;
}

/** An outside client comes by n1's node port. */
const frontendFor = (lab, client, service) =>
  client === lab.ext ? [lab.n1.ip[4], service.nodePort] : [service.clusterIP[4], 80];

/** `flows` tells whether both ends receive new data within half a second. */
function watched(client, backend) {
  const ends = [client, backend];
  async function flows() {
    const before = ends.map(({ bytesRead }) => bytesRead);
    await sleep(500);
    return ends.every(({ bytesRead }, index) => bytesRead > before[index]);
  }
  return { client, backend, flows };
}

export async function serveStream(t, lab, backend) {
  const port = nextPort++;
  const server = await listen(backend, net.createServer(), port, '::');
  t.after(() => server.close());
  return { server, service: await publish(lab, backend, port, 'TCP') };
}

export async function busyStream(t, lab, from, to) {
  const { server, service } = await serveStream(t, lab, to);
  const accepted = once(server, 'connection');
  const ends = [tcpSocket(from, ...frontendFor(lab, from, service)), ...(await accepted)];
  for (const end of ends) end.on('error', () => {}).resume();
  const timer = setInterval(
    () => ends.forEach((end) => end.writableLength || end.destroyed || end.write(CHUNK)),
    1,
  );
  t.after(() => {
    clearInterval(timer);
    for (const end of ends) if (!end.destroyed) end.resetAndDestroy();
  });
  return watched(...ends);
}

export async function busyDatagrams(t, lab, from, to) {
  const port = nextPort++;
  const [address, frontendPort] = frontendFor(lab, from, await publish(lab, to, port, 'UDP'));
  const [client, backend] = [udpEnd(from), udpEnd(to, port)];
  client.peer = { address, port: frontendPort };
  const timer = setInterval(() => {
    for (const { socket, peer } of [client, backend]) if (peer) socket.send('x', peer.port, peer.address);
  }, 10);
  t.after(() => {
    clearInterval(timer);
    for (const { socket } of [client, backend]) socket.close();
  });
  return { ...watched(client, backend), isUdp: true };
}

function udpEnd(host, sourcePort) {
  const end = { socket: udpSocket(host, 4, { sourcePort }), bytesRead: 0 };
  end.socket.on('message', (message, peer) => {
    end.bytesRead += message.length;
    end.peer ??= peer;
  });
  return end;
}
