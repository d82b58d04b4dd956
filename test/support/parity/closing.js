// Connections that end slowly: after loss, or in the backend's TIME-WAIT.
import { randomBytes } from 'node:crypto';
import { BACKEND_PORT, until } from '../../lab/index.js';
import { PATIENCE } from './cluster.js';

/** Several times what a close takes without loss, and well within conntrack's 30 s for an unacknowledged FIN. */
export const SILENCE_SECONDS = 7;

/**
 * A backend pod that sends lost data again only after `SILENCE_SECONDS`, as it would after a few losses in a row,
 * and whose TIME-WAIT no reset cuts short. `connections` are its open TCP sockets.
 */
export async function patientBackend(t, node) {
  const pod = await t.pod(node, { serve: false });
  pod.sysctl('net.ipv4.tcp_rfc1337', 1);
  for (const family of t.lab.families) {
    const { stdout } = await pod.exec(['ip', `-${family}`, 'route']);
    const input = stdout.replace(/^.+$/gm, `route change $& rto_min ${SILENCE_SECONDS}s`);
    await pod.exec(['ip', `-${family}`, '-batch', '-'], { input });
  }
  const { connections } = await t.serve(pod, BACKEND_PORT);
  return Object.assign(pod, { connections });
}

/** The backend's socket of a held TCP flow. */
export const backendEndOf = ({ connections }, { first }) =>
  [...connections].find(
    ({ remoteAddress, remotePort }) =>
      remotePort === first.sourcePort && remoteAddress.replace(/^::ffff:/, '') === first.source,
  );

/**
 * Drops the data, FINs and datagrams that reach these flows of one client, after the proxy has seen them.
 * Bare acknowledgements pass, so the client has nothing to repeat. `lost()` waits until each flow has lost a packet.
 */
export async function loseReplies(t, client, flows) {
  const names = flows.map((_, index) => `flow${index}`);
  const rules = flows.map(({ family, protocol, first }, index) => {
    const flags = protocol === 'tcp' ? 'tcp flags & (psh | fin) != 0' : '';
    return `meta nfproto ipv${family} ${protocol} dport ${first.localPort} ${flags} counter name ${names[index]} drop`;
  });
  const { count, remove } = await t.firewall(
    client,
    `${names.map((name) => `counter ${name} {}`).join('\n')}
    chain loss { type filter hook input priority 0; ${rules.join('\n')}\n}`,
  );
  const lost = async () => {
    for (const name of names) await until(`${client.name} to lose a reply`, () => count(name));
  };
  return { lost, end: remove };
}

/** Sends a last request and a FIN. The result waits for the echo and the backend's FIN, and says how that ended. */
export function halfClose(flow) {
  const request = randomBytes(100);
  const chunks = [];
  flow.socket.on('data', (chunk) => chunks.push(chunk)).end(request);
  return async () => {
    const end = await flow.wait(() => undefined, SILENCE_SECONDS * 1000 + PATIENCE);
    return end === 'closed' && Buffer.concat(chunks).equals(request) ? 'answered' : end;
  };
}

/** Has the backend close first, which leaves its end in TIME-WAIT. */
export async function closeFromBackend(backend, flow) {
  const socket = backendEndOf(backend, flow).end();
  await until(`${flow.label} to close`, () => socket.destroyed, { timeout: PATIENCE });
}
