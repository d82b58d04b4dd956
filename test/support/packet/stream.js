// Sends many connections quickly, by changing only the ports of prepared frames. That leaves the checksums
// wrong, which no hook notices.
import { runTc } from './hooks.js';

/** Offsets in an IPv4 frame. */
const AT = { source: 26, destination: 30, sourcePort: 34, destinationPort: 36 };

const isAddressedTo = (frame, address, port) =>
  frame.readUInt32BE(AT.destination) === address && frame.readUInt16BE(AT.destinationPort) === port;

/**
 * Takes IPv4 frames through `steps`, each [hook, device, frame, fromClient]. A step without a frame takes the
 * output of the step before. Replies are sent to the source port that the backend saw.
 * Returns that port, or 0 if a packet was dropped or a reply left for another address or port than the client's.
 */
export function converse(runner, steps, clientPort) {
  let [result, seenPort, cameBy] = [undefined, clientPort, 0];
  let client;
  for (const [hook, device, template, fromClient] of steps) {
    const frame = template ? Buffer.from(template) : result.frame;
    if (template && fromClient) {
      client = frame.readUInt32BE(AT.source);
      frame.writeUInt16BE(clientPort, AT.sourcePort);
    } else if (template) frame.writeUInt16BE(seenPort, AT.destinationPort);
    result = runTc(runner, hook, device, frame, template ? {} : { tag: result.tag, cameBy });
    cameBy = device.ifindex;
    if (result.verdict === 'drop') return 0;
    if (fromClient) seenPort = result.frame.readUInt16BE(AT.sourcePort);
    else if (hook === 'egress' && !isAddressedTo(result.frame, client, clientPort)) return 0;
  }
  return seenPort;
}
