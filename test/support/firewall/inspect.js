// Reads a node's conntrack entries and doctor's firewall findings.
import { familyOf } from '../../lab/index.js';

/** By backend, the milliseconds within which veer promises to follow a change of rules, with a margin. */
export const ANALYSIS_TIME = { nftables: 500, nft: 500, legacy: 1500 };

/**
 * The findings of `veer doctor`'s firewall check, each `{ severity, problem, fix }`. `args` are for a node
 * without an agent.
 */
export async function firewallFindings(node, args = []) {
  // The kernel check loads the programs, which keeps the verifier busy for a while.
  const { stdout, stderr } = await node.veer(['doctor', '-o', 'json', '--skip=kernel', ...args], {
    check: false,
  });
  if (!stdout) throw new Error(`veer doctor gave no report on ${node.name}: ${stderr}`);
  const { findings, unchecked } = JSON.parse(stdout);
  const missed = unchecked.find(({ check }) => check === 'firewall');
  if (missed) throw new Error(`veer doctor did not check the firewall of ${node.name}: ${missed.why}`);
  return findings.filter(({ check }) => check === 'firewall');
}

const ENTRY =
  /^(?<protocol>tcp|udp) [ \d]+(?:(?<state>\w+) )?src=(?<source>\S+) dst=(?<destination>\S+) sport=(?<sourcePort>\d+) dport=(?<port>\d+) .*?src=(?<replySource>\S+) dst=\S+ sport=(?<replyPort>\d+) .* id=(?<id>\d+)$/gm;

/** The node's TCP and UDP conntrack entries: the original tuple, `state`, `replySource`, `replyPort` and `id`. */
export async function conntrackEntries(node) {
  const listings = node.lab.families.map((family) =>
    node.exec(['conntrack', '-L', '-f', `ipv${family}`, '-o', 'id']),
  );
  const text = (await Promise.all(listings)).map(({ stdout }) => stdout).join('');
  const typed = ([name, value]) => [name, /^\d+$/.test(value) ? Number(value) : value];
  return [...text.matchAll(ENTRY)].map(({ groups }) => Object.fromEntries(Object.entries(groups).map(typed)));
}

/** The entry of the flow that gave `client` this answer. Other flows may have drawn the same port. */
export async function conntrackEntryOf(node, client, answer, protocol = 'tcp') {
  const family = familyOf(answer.peer);
  const wanted = {
    protocol,
    source: client.ip[family],
    sourcePort: answer.localPort,
    replySource: node.lab[answer.backend].ip[family],
    replyPort: answer.backendPort,
  };
  const entries = await conntrackEntries(node);
  return entries.find((entry) => Object.entries(wanted).every(([name, value]) => entry[name] === value));
}

/** The port that conntrack takes for the destination of a new TCP connection. */
export async function trackedPort(node, client, address, port) {
  return (await conntrackEntryOf(node, client, await client.probe(address, port)))?.port;
}

/** The entries whose destination conntrack translates. */
export async function translatedByConntrack(node) {
  const entries = await conntrackEntries(node);
  return entries.filter(
    ({ destination, port, replySource, replyPort }) => destination !== replySource || port !== replyPort,
  );
}
