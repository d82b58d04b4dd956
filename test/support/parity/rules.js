// Pieces of nftables' language, for Trial.firewall.

export const chain = (hook, rules, priority = 0, type = 'filter') =>
  `chain ${hook}-${type}-${Math.abs(priority)} { type ${type} hook ${hook} priority ${priority};\n${rules.join('\n')}\n}`;

/** One rule for each family. `rule(ip, family)` gets nftables' name for the family. */
export const forFamilies = ({ families }, rule) =>
  families.flatMap((family) => rule(family === 4 ? 'ip' : 'ip6', family));

/** Put `sport` or `dport` behind it, to match a port of TCP and UDP alike. */
export const PORTS = 'meta l4proto { tcp, udp } th';
