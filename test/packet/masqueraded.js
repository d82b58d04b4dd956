import { DEVICES } from './network.js';
import { frameOf, NODE_PORT } from './node.js';
import { answer, from, opening, TcpFlag, to } from './packets.js';

/** The steps, for `converse`, of a TCP connection from `client` to a node port whose backend is `at.remote`. */
export function masqueradedSteps(at, client) {
  const syn = opening('tcp', client, at.node, NODE_PORT);
  const ack = answer(answer(syn));
  const synAck = answer({ ...syn, ...from(at.node), ...to(at.remote, 8080) });
  const through = (packet, fromClient) => [
    ['ingress', DEVICES.eth0, frameOf('ingress', 'eth0', packet), fromClient],
    ['egress', DEVICES.eth0, undefined, fromClient],
  ];
  return {
    syn: through(syn, true),
    synAck: through(synAck, false),
    ack: through(ack, true),
    reset: through({ ...ack, flags: TcpFlag.RST }, true),
  };
}
