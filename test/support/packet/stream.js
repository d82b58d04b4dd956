// Many connections from one address. Only the ports of ready-made frames change: no hook reads a checksum.
import { runTc } from './hooks.js';

const IPV4_SOURCE_PORT = 34;

/**
 * Takes IPv4 frames through `steps`, each [hook, device, frame, fromClient]. A step without
 * a frame takes the output of the one before. Answers go to the port that the backend saw, which is returned, or 0 after a drop.
 */
export function converse(runner, steps, clientPort) {
  let [result, seenPort, cameBy] = [undefined, clientPort, 0];
  for (const [hook, device, template, fromClient] of steps) {
    const frame = template ? Buffer.from(template) : result.frame;
    if (template)
      frame.writeUInt16BE(fromClient ? clientPort : seenPort, IPV4_SOURCE_PORT + (fromClient ? 0 : 2));
    result = runTc(runner, hook, device, frame, template ? {} : { tag: result.tag, cameBy });
    cameBy = device.ifindex;
    if (result.verdict === 'drop') return 0;
    if (fromClient) seenPort = result.frame.readUInt16BE(IPV4_SOURCE_PORT);
    else if (hook === 'egress' && result.frame.readUInt16BE(IPV4_SOURCE_PORT + 2) !== clientPort) return 0;
  }
  return seenPort;
}
