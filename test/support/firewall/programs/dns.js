// Debian's dnsmasq as a DNS server or cache, and a client that can ask it from any host.
import { once } from 'node:events';
import { familyOf, tcpSocket, udpSocket } from '../../../lab/index.js';
import { unpacked } from '../../../lab/neighbours.js';

const TXT = 16;

/**
 * Answers on port 53 of `addresses` with `records`, TXT by name, and asks `upstream` for the rest. Returns the
 * process.
 */
export async function startDnsmasq(host, { addresses, records, upstream = [] }) {
  const argv = [
    ...['dnsmasq', '--no-daemon', '--conf-file=/dev/null', '--no-resolv', '--no-hosts', '--bind-interfaces'],
    ...addresses.map((address) => `--listen-address=${address}`),
    ...Object.entries(records).map(([name, text]) => `--txt-record=${name},${text}`),
    ...upstream.map((address) => `--server=${address}`),
  ];
  const server = host.spawn(argv, { env: unpacked('dnsmasq-base').env });
  await server.logged(/started, version/);
  return server;
}

function encodeQuery(name) {
  const labels = name.split('.').flatMap((label) => [label.length, ...Buffer.from(label)]);
  const header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
  return Buffer.from([...header, ...labels, 0, 0, TXT, 0, 1]);
}

/** The text of a name's one TXT record, as the server at `address` gives it, or else what went wrong. */
export async function lookUp(host, address, name, { protocol, timeout = 3000 }) {
  const query = encodeQuery(name);
  const signal = AbortSignal.timeout(timeout);
  const socket = protocol === 'tcp' ? tcpSocket(host, address, 53) : udpSocket(host, familyOf(address));
  try {
    if (protocol === 'tcp') socket.write(Buffer.concat([Buffer.of(0, query.length), query]));
    else socket.connect(53, address, () => socket.send(query));
    const [bytes] = await once(socket, protocol === 'tcp' ? 'data' : 'message', { signal });
    const answer = bytes.subarray(protocol === 'tcp' ? 2 : 0);
    // The record follows the question: a pointer to its name, ten bytes of fields, and the text's length.
    return String(answer.subarray(query.length + 13)) || `no record, code ${answer[3] & 0xf}`;
  } catch (error) {
    return signal.aborted ? 'dropped' : error.code;
  } finally {
    host.release(socket);
  }
}
