// The prepared frames of a masqueraded connection, for tests that send many.
import { DEVICES } from './network.js';
import { frameOf, NODE_PORT } from './node.js';
import { answer, from, opening, TcpFlag, to } from '../../lab/packets.js';

/** The steps, for `converse`, of a TCP connection from `client` to a node port whose backend is `at.remote`. */
export function masqueradedSteps(at, client) {
  const syn = opening('tcp', client, at.node, NODE_PORT);
  const ack = answer(answer(syn));
  const synAck = answer({ ...syn, ...from(at.node), ...to(at.remote, 8080) });
  const reply = answer(answer(synAck));
  const { FIN, ACK } = TcpFlag;
  const through = (packet, fromClient) => [
    ['ingress', DEVICES.eth0, frameOf('ingress', 'eth0', packet), fromClient],
    ['egress', DEVICES.eth0, undefined, fromClient],
  ];
  return {
    syn: through(syn, true),
    synAck: through(synAck, false),
    ack: through(ack, true),
    // The backend closes first.
    close: [
      ...through({ ...reply, flags: FIN | ACK }, false),
      ...through({ ...ack, flags: FIN | ACK, ack: ack.ack + 1 }, true),
      ...through({ ...reply, seq: reply.seq + 1, ack: reply.ack + 1 }, false),
    ],
    reset: through({ ...ack, flags: TcpFlag.RST }, true),
  };
}
