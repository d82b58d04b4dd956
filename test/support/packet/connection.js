// A pod's connection on the stack path, for tests that check its flow's state and not its packets.
import ipaddr from 'ipaddr.js';
import { answer, familyOf, opening } from '../../lab/packets.js';

/** The destination address of a client's packet after the ingress hook. */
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
    // The packets that each end would send once the handshake is over.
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

  /**
   * For each end, a function that gives the sequence numbers with which it acknowledges the other end's FIN.
   * They count the end's own FIN as sent, unless `fin` is false.
   */
  get afterFins() {
    const next =
      ({ seq, ack }) =>
      ({ fin = true } = {}) => ({ seq: seq + Number(fin), ack: ack + 1 });
    return { client: next(this.clientPacket), backend: next(this.backendPacket) };
  }

  /** Sends the backend's next packet, and tells whether a flow still gives it the frontend's port. */
  isTranslated() {
    const { frame } = this.node.run('egress', this.pod, this.backendPacket);
    return frame.readUInt16BE(familyOf(this.first) === 4 ? 34 : 54) === this.first.destinationPort;
  }

  get flow() {
    return this.node.flowOf(this.first);
  }
}
