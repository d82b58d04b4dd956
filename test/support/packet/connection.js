// A pod's connection through the stack, for tests that care about its flow's state and not about its path.
import ipaddr from 'ipaddr.js';
import { answer, familyOf, opening } from '../../lab/packets.js';

/** Where the ingress hook sends a client's packet. */
export function backendOf(node, packet, device = 'client') {
  const { frame } = node.run('ingress', device, packet);
  const bytes = familyOf(packet) === 4 ? frame.subarray(30, 34) : frame.subarray(38, 54);
  return ipaddr.fromByteArray([...bytes]).toString();
}

export class Connection {
  /** Sends the opening packet. */
  constructor(node, at, protocol, pod = 'client', first = opening(protocol, at[pod], at.clusterIP, 80)) {
    this.node = node;
    this.pod = pod;
    this.first = first;
    this.backend = backendOf(node, this.first, pod);
    this.reply = answer({ ...this.first, destination: this.backend, destinationPort: 8080 });
    /** What each end would send once the handshake is over. */
    this.clientPacket = answer(answer(this.first));
    this.backendPacket = answer(answer(this.reply));
    if (protocol === 'sctp') this.backendPacket.tag = this.first.initiateTag;
  }

  answer() {
    this.node.run('egress', this.pod, this.reply);
    return this;
  }

  establish() {
    return this.answer().fromClient();
  }

  fromClient(changes) {
    this.node.run('ingress', this.pod, { ...this.clientPacket, ...changes });
    return this;
  }

  fromBackend(changes) {
    this.node.run('egress', this.pod, { ...this.backendPacket, ...changes });
    return this;
  }

  /** The numbers of each end's packet once the other's FIN has come, and unless `fin` is false its own has gone. */
  get afterFins() {
    const next =
      ({ seq, ack }) =>
      ({ fin = true } = {}) => ({ seq: seq + Number(fin), ack: ack + 1 });
    return { client: next(this.clientPacket), backend: next(this.backendPacket) };
  }

  get flow() {
    return this.node.flowOf(this.first);
  }
}
