// A worker thread that sends the first packets of many flows at a steady rate.
import { setTimeout as sleep } from 'node:timers/promises';
import { workerData } from 'node:worker_threads';
import { datagramOf, familyOf } from './packets.js';
import { socketAddress, syscall } from './syscalls.js';

const SOURCE_PORTS = { first: 1024, count: 64_000 };
const IP_HEADER_BYTES = { 4: 20, 6: 40 };
/** Two bytes that may hold anything: the start of the payload, or of the sequence number. */
const FREE_BYTES_AT = { udp: 8, tcp: 4 };
const BURST = 100;

const { fds, packets, perSecond, seconds, sent } = workerData;

/** Building each packet anew would be too slow. A port and its complement add up to zero, so the checksum holds. */
const senders = packets.map((packet) => {
  const family = familyOf(packet);
  const payload = packet.protocol === 'udp' ? Buffer.alloc(16) : undefined;
  const datagram = datagramOf({ ...packet, sourcePort: 0, seq: 0, payload });
  const destination = socketAddress(packet.destination);
  return (port) => {
    datagram.writeUInt16BE(port, IP_HEADER_BYTES[family]);
    datagram.writeUInt16BE(0xffff - port, IP_HEADER_BYTES[family] + FREE_BYTES_AT[packet.protocol]);
    syscall('sendto', fds[family], datagram, destination);
  };
});

const start = performance.now();
for (let count = 0; performance.now() - start < seconds * 1000;) {
  for (const last = count + BURST; count < last; count++) {
    const round = Math.floor(count / senders.length);
    senders[count % senders.length](SOURCE_PORTS.first + (round % SOURCE_PORTS.count));
  }
  Atomics.store(sent, 0, count);
  const early = start + (count / perSecond) * 1000 - performance.now();
  if (early > 0) await sleep(early);
}
