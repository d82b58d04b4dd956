// Socket options as the lab takes them: [level, name, value]. Linux has the same numbers on x86-64 and arm64.

const [IP, SOCKET, UDP, IPV6] = [0, 1, 17, 41];

/** An IPv6 options header that holds only padding, which may not exceed 7 bytes. */
const PADDED_HEADER = Buffer.from([0, 0, 1, 4, 0, 0, 0, 0]);
/** 24 bytes, with an experimental option that a receiver skips. */
const LONG_HEADER = Buffer.concat([Buffer.from([0, 2, 0x1e, 20]), Buffer.alloc(20)]);
const noOperations = (length) => Buffer.alloc(length, 1);

/** By family, the sets of options that put something between the IP header and the ports. */
export const EXTRA_HEADERS = {
  4: [[[IP, 4, noOperations(4)]], [[IP, 4, noOperations(40)]]],
  6: [
    [[IPV6, 59, PADDED_HEADER]],
    [
      [IPV6, 54, PADDED_HEADER],
      [IPV6, 59, LONG_HEADER],
    ],
  ],
};

export const NO_UDP_CHECKSUM = [SOCKET, 11, 1];
export const mark = (value) => [SOCKET, 36, value];
export const udpSegments = (size) => [UDP, 103, size];
export const hopLimit = (family, hops) => (family === 4 ? [IP, 2, hops] : [IPV6, 16, hops]);
/** Makes a UDP socket report errors that the kernel takes for passing ones. */
export const reportErrors = (family) => (family === 4 ? [IP, 11, 1] : [IPV6, 25, 1]);
/** SO_RCVBUFFORCE, which the machine's limit does not bind. */
export const receiveBuffer = (bytes) => [SOCKET, 33, bytes];
