// Sends hand-built packets through raw sockets.
import { closeSync } from 'node:fs';
import { datagramOf, familyOf } from './packets.js';
import { DOMAIN, SOCKET_TYPE, socketAddress, syscall } from './syscalls.js';

const WITH_OWN_HEADER = 255;

export const rawSocket = (family) => syscall('socket', DOMAIN[family], SOCKET_TYPE.raw, WITH_OWN_HEADER);

/** Sends packets that test/lab/packets.js describes from a host of the lab, whatever source they claim. */
export function sendRaw(host, packets) {
  for (const packet of packets) {
    const fd = host.within(() => rawSocket(familyOf(packet)));
    try {
      syscall('sendto', fd, datagramOf(packet), socketAddress(packet.destination));
    } finally {
      closeSync(fd);
    }
  }
}
