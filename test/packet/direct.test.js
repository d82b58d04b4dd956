// A flow leaves a direct connection its tuple. No conntrack entry or socket tells of one here.
import assert from 'node:assert/strict';
import { answer, BACKEND_PORT, opening, packetTest, secondNow, TcpFlag } from './harness.js';
import { until } from '../lab/wait.js';

const { FIN, RST, PSH, ACK } = TcpFlag;
const TCP = { protocols: ['tcp'] };
const ONE_CASE = { families: [4], protocols: ['tcp'] };

/** Sends the opening packet of a pod's connection to the backend's own address. */
function goDirect(node, at, protocol, rest) {
  const packet = opening(protocol, at.client, at.remote, BACKEND_PORT, rest);
  node.journey(packet, ['ingress', 'client', 'next']);
  return packet;
}

/** Whether a flow through the Service, from the port of `direct`, reaches the backend from that port. */
function flowKeepsPort(node, at, { protocol, sourcePort }) {
  const packet = opening(protocol, at.client, at.clusterIP, 80, { sourcePort });
  node.run('ingress', 'client', packet);
  return node.flowOf(packet).to.sourcePort === sourcePort;
}

packetTest('a flow takes another port than a direct connection has', async ({ node, at, protocol }) => {
  await node.serve(['remote']);
  const direct = goDirect(node, at, protocol);
  assert.equal(flowKeepsPort(node, at, direct), false);
  assert.equal(flowKeepsPort(node, at, { protocol, sourcePort: direct.sourcePort - 20_000 }), true);
  node.journey(answer(direct), ['ingress', 'eth0', 'next'], ['egress', 'client', 'next']);
});

packetTest('one that is older than the hooks is known by its data', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  assert.equal(flowKeepsPort(node, at, goDirect(node, at, 'tcp', { flags: PSH | ACK })), false);
});

packetTest('the port is free once that connection has ended', TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  for (const flags of [FIN | PSH | ACK, RST]) {
    const direct = goDirect(node, at, 'tcp');
    node.run('ingress', 'eth0', answer(direct, { flags }));
    node.run('ingress', 'client', { ...direct, flags: ACK });
    assert.equal(flowKeepsPort(node, at, direct), true);
  }
});

packetTest('or both ends have been silent for the idle timeout', ONE_CASE, async ({ node, at }) => {
  await node.serve(['remote']);
  node.configure({ udpIdleTimeoutMs: 1000 });
  const [silent, answered, tcp] = ['udp', 'udp', 'tcp'].map((protocol) => goDirect(node, at, protocol));
  const sent = secondNow();
  await until('the timeout to pass', () => secondNow(100_000_000n) > sent + 1);
  assert.equal(flowKeepsPort(node, at, silent), true);
  assert.equal(flowKeepsPort(node, at, tcp), false);
  node.run('ingress', 'eth0', answer(answered));
  assert.equal(flowKeepsPort(node, at, answered), false);
});

packetTest("a flow's own replies do not cost the next flow its port", TCP, async ({ node, at }) => {
  await node.serve(['remote']);
  const first = opening('tcp', at.client, at.clusterIP, 80, { sourcePort: 2000 });
  const reply = answer({ ...first, destination: at.remote, destinationPort: BACKEND_PORT });
  node.run('ingress', 'client', first);
  node.run('ingress', 'eth0', reply);
  node.run('egress', 'client', reply);
  node.run('ingress', 'client', answer(answer(first), { flags: RST }));
  assert.equal(flowKeepsPort(node, at, first), true);
});
