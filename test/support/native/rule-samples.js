// Rules in the syntax of iptables and nft, each with the text of its expected decoding (see rule-text.js).

const UNKNOWN = '?(source,destination,nat,out,packet)';

/** By table and chain. iptables-nft and iptables-legacy must decode alike. `both` is for IPv4 and IPv6. */
export const IPTABLES = {
  both: {
    'filter FORWARD': {
      '-j ACCEPT': '-> accept',
      '-p tcp': '',
      '-i cali+ ! -o eth0 -g other': 'in=cali* !out=eth0 -> goto other',
      '! -p udp -j RETURN': '!protocol=17 -> return',
      '-p tcp --sport 1024: ! --dport 80 -j other':
        'protocol=6 sourcePort=1024-65535 !destinationPort=80 -> jump other',
      '-p udp --sport 68 --dport 67 -j DROP': 'protocol=17 sourcePort=68 destinationPort=67 -> drop',
      '-p udp ! --dport 30000:32767 -j REJECT': 'protocol=17 !destinationPort=30000-32767 -> drop',
      '-p sctp --dport 9 -j DROP': 'protocol=132 destinationPort=9 -> drop',
      '-p tcp -m multiport ! --dports 443,80,8000:8080 -j DROP':
        'protocol=6 !destinationPort=80,443,8000-8080 -> drop',
      '-p udp -m multiport --ports 53 -j DROP': 'protocol=17 [sourcePort=53 | destinationPort=53] -> drop',
      '-p tcp --syn -m limit --limit 5/s -j LOG': 'protocol=6 ?(connection) ?() -> other()',
      '-p tcp ! --syn -m limit --limit 5/s -j NFLOG': 'protocol=6 ?(connection) ?(packet) -> other(packet)',
      '-p tcp --tcp-flags PSH PSH -j DROP': 'protocol=6 ?(packet) -> drop',
      '-p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu': 'protocol=6 ?(connection) -> other()',
      '-m conntrack --ctstate RELATED,ESTABLISHED -m comment --comment "a b" -j ACCEPT':
        'state=established,related -> accept # a b',
      '-m conntrack ! --ctstate DNAT,UNTRACKED -j DROP': '!state=untracked,dnat -> drop',
      '-m state --state INVALID,UNTRACKED -j DROP': 'state=invalid,untracked -> drop',
      '-m conntrack --ctproto tcp --ctorigdstport 30000:30010 --ctdir REPLY -j DROP':
        'protocol=6 originalDestinationPort=30000-30010 state=reply -> drop',
      '-m conntrack --ctdir ORIGINAL ! --ctreplsrcport 8080 -j DROP':
        '!replySourcePort=8080 !state=reply -> drop',
      '-m addrtype ! --src-type LOCAL --dst-type LOCAL -j DROP': '!source=local destination=local -> drop',
      '-m addrtype --dst-type MULTICAST -j DROP': '?() -> drop',
      '-m addrtype --dst-type UNICAST -j DROP': '?(destination) -> drop',
      '-m mark ! --mark 0x10000/0x30000 -j MARK --set-xmark 0x4000/0xc000':
        '!mark=0x10000/0x30000 -> mark 0x4000',
      '-m connmark --mark 1 -j CONNMARK --restore-mark --mask 0x80': '?() -> mark 0x80',
      '-j CONNMARK --set-mark 1': '-> other()',
      '-m physdev --physdev-is-in -m policy --dir in --pol none -j ACCEPT': '?() ?(connection) -> accept',
      '-m statistic --mode random --probability 0.5 -m length --length 100 -j DROP':
        '?(packet) ?(packet) -> drop',
      '-m recent --set': '?(source,packet) -> other(source,packet)',
      '-m recent --update --rdest --seconds 30 -j DROP': '?(destination,packet) -> drop',
      '-m hashlimit --hashlimit-above 5/s --hashlimit-mode dstport --hashlimit-name h -j DROP':
        '?(destination,packet) -> drop',
      '-m connlimit --connlimit-above 5 -j DROP': '?(source,packet) -> drop',
      '-m u32 --u32 0=0 -j DROP': `${UNKNOWN} -> drop`,
      '-j NFQUEUE --queue-num 100 --queue-bypass': '-> queue',
    },
    'raw PREROUTING': {
      '-j NOTRACK': '-> notrack',
      '-j CT --notrack': '-> notrack',
      '-j CT --zone 5': '-> zone',
      '-m rpfilter --invert -j DROP': '?() -> drop',
    },
    'mangle PREROUTING': {
      '-p tcp -j TPROXY --on-port 15001 --tproxy-mark 0x200/0x200':
        'protocol=6 -> mark 0x200; protocol=6 -> dnat',
      '-p udp -j CHECKSUM --checksum-fill': 'protocol=17 -> other(packet)',
    },
    'nat OUTPUT': { '-p tcp -m owner --uid-owner 5 -j REDIRECT --to-ports 1': 'protocol=6 ?() -> dnat' },
    'nat POSTROUTING': { '-j MASQUERADE --random-fully': '-> snat' },
  },
  ip: {
    'filter FORWARD': {
      '-s 10.244.0.0/16 ! -d 10.96.0.0/12 -j DROP':
        'source=10.244.0.0-10.244.255.255 !destination=10.96.0.0-10.111.255.255 -> drop',
      '-d 10.0.0.1/255.0.0.255 -j DROP': '?(destination) -> drop',
      '-p icmp --icmp-type 8 -j ACCEPT': 'protocol=1 ?() -> accept',
      '-m iprange ! --dst-range 10.0.0.5-10.0.0.9 -j DROP': '!destination=10.0.0.5-10.0.0.9 -> drop',
      '-m conntrack --ctorigdst 10.96.0.0/24 -j DROP': 'originalDestination=10.96.0.0-10.96.0.255 -> drop',
      '-m set ! --match-set addresses src -j DROP': '!source@0 -> drop',
      '-m set --match-set addresses src --return-nomatch -j DROP': '?(source,connection) -> drop',
      '-m set --match-set addresses dst --packets-gt 5 -j DROP': '?(destination,packet) -> drop',
      '-m set --match-set addresses src --bytes-gt 5 -j DROP': '?(source,packet) -> drop',
      '-m set --match-set pairs dst,dst -j DROP': '?(destination,out,dport) -> drop',
      '-j SET --add-set addresses src': '-> other(source,destination,packet)',
    },
    'nat PREROUTING': { '-j DNAT --to-destination 10.0.0.1': '-> dnat' },
    'nat POSTROUTING': {
      '-j SNAT --to-source 192.0.2.1-192.0.2.9': '-> snat 192.0.2.1',
      '-p tcp -j SNAT --to-source :1000': 'protocol=6 -> snat unknown',
    },
  },
  ip6: {
    'filter FORWARD': {
      '-s fd00::/64 ! -d fd00:96::a -j DROP':
        'source=fd00::-fd00::ffff:ffff:ffff:ffff !destination=fd00:96::a -> drop',
      '-d fd00:96::/108 -j DROP': 'destination=fd00:96::-fd00:96::f:ffff -> drop',
      '-m iprange --src-range fd00::1-fd00::9 -j DROP': 'source=fd00::1-fd00::9 -> drop',
      '-m conntrack ! --ctreplsrc fd00::1 -j DROP': '!replySource=fd00::1 -> drop',
    },
    'mangle PREROUTING': { '-j DNPT --src-pfx fd00::/64 --dst-pfx fd01::/64': `${UNKNOWN} -> drop` },
    'nat POSTROUTING': { '-j SNAT --to-source fd00::1': '-> snat fd00::1' },
  },
};

const manyAddresses = Array.from({ length: 4097 }, (_, index) => `10.0.${index >> 8}.${index & 255}`);

export const NFT_OBJECTS = `
  chain other {}
  chain third {}
  counter seen {}
  limit slowly { rate 5/second; }
  set empty { type ipv4_addr; }
  set nets { type ipv4_addr; flags interval; elements = { 10.0.0.0/24, 10.0.1.0/24, 224.0.0.0/3 }; }
  set pairs { type ipv4_addr . inet_service; flags interval; elements = { 10.0.0.0/30 . 80-90, 10.0.1.1 . 443 }; }
  set timed { type ipv4_addr; flags timeout; }
  set undeclared { type ipv6_addr; }
  set large { type ipv4_addr; elements = { ${manyAddresses} }; }
  map gates { type ipv4_addr : verdict; elements = { ${manyAddresses.map((address) => `${address} : jump other`)}, 1.1.1.1 : drop }; }
  map hosts { type inet_service : ipv4_addr; elements = { 8080 : 10.0.0.1 }; }
`;

/** By the table's family and the chain's declaration. */
export const NFT = {
  'inet type filter hook prerouting priority -110': {
    counter: '',
    'counter name seen accept comment "why"': '-> accept # why',
    'tcp dport 30000-32767 ip saddr != 192.0.2.0/25 drop':
      'protocol=6 destinationPort=30000-32767 IPv4 !source=192.0.2.0-192.0.2.127 -> drop',
    'ip6 daddr { fd00::1, fd00:1::/120 } reject': 'IPv6 destination=fd00::1,fd00:1::-fd00:1::ff -> drop',
    'meta l4proto { tcp, udp } th dport < 1024 accept': 'protocol=6,17 destinationPort=0-1023 -> accept',
    'udp sport 67 udp dport 68 accept': 'protocol=17 sourcePort=67 destinationPort=68 -> accept',
    'icmp type echo-request accept': 'IPv4 protocol=1 ?() -> accept',
    'ip daddr @nets drop': 'IPv4 destination=10.0.0.0-10.0.1.255,224.0.0.0-255.255.255.255 -> drop',
    'ip daddr @empty drop': '',
    'ip daddr != @empty drop': 'IPv4 -> drop',
    'ip daddr . tcp dport != @pairs drop':
      'IPv4 protocol=6 ![destination=10.0.0.0-10.0.0.3 destinationPort=80-90 | destination=10.0.1.1 destinationPort=443] -> drop',
    'ip saddr @timed drop': 'IPv4 ?(source) -> drop',
    'ip daddr @large drop': 'IPv4 ?(destination) -> drop',
    'ip6 saddr @undeclared drop': 'IPv6 ?(source) -> drop',
    'add @undeclared { ip6 saddr }': 'IPv6 ?(source,packet) -> other(source,packet)',
    'ip daddr vmap @gates': 'IPv4 ?(destination) -> drop; IPv4 ?(destination) -> jump other',
    'iifname vmap { "a" : goto other, "b" : goto other, "c" : continue, * : jump third }':
      'in=a,b -> goto other; !in=a,b,c -> jump third',
    'iifname { "eth0", "cali*" } iif != lo accept': 'in=cali*,eth0 !in=1 -> accept',
    'iifname "veth*" return': 'in=veth* -> return',
    'ct state vmap { established : accept, related : accept, invalid : drop }':
      'state=invalid -> drop; state=established,related -> accept',
    'ct state != { new, untracked } accept': 'state=established,related,invalid -> accept',
    'ct status dnat accept': 'state=dnat -> accept',
    'ct status & dnat == 0 drop': '!state=dnat -> drop',
    'ct status assured ct mark 1 accept': '?(connection) ?() -> accept',
    'ct direction original accept': '!state=reply -> accept',
    'ct original ip daddr 10.96.0.0/12 drop': 'IPv4 originalDestination=10.96.0.0-10.111.255.255 -> drop',
    'meta l4proto tcp ct reply proto-src 8080 drop': 'protocol=6 replySourcePort=8080 -> drop',
    'fib daddr type != local accept': '!destination=local -> accept',
    'fib daddr type { broadcast, multicast } drop': '?() -> drop',
    'meta nfproto ipv6 fib saddr . mark . iif oif missing drop': 'IPv6 ?() -> drop',
    'fib daddr oifname "eth0" drop': '?(destination) -> drop',
    'meta mark & 0x4000 != 0 meta mark set meta mark | 0x100 accept':
      '!mark=0x0/0x4000 -> mark 0x100; !mark=0x0/0x4000 -> accept',
    'meta mark set ct mark & 0xff': '-> mark 0xff',
    'meta mark set jhash ip daddr mod 2': 'IPv4 ?(destination) -> mark 0xffffffff',
    'ct mark set 1': '-> other()',
    'ct zone set 1': '-> zone',
    'ct label set 1': '-> label',
    notrack: '-> notrack',
    'tcp flags & (fin | syn) == fin | syn log drop':
      'protocol=6 ?(connection) -> other(); protocol=6 ?(connection) -> drop',
    'tcp flags syn tcp option maxseg size set 1400': 'protocol=6 ?(connection) -> other(connection)',
    'limit rate 5/second log': '?(packet) -> other(packet)',
    'limit name slowly': '?(packet) -> other(packet)',
    'quota over 1 mbytes meta length 100 ip ttl 1 drop': '?(packet) ?(packet) IPv4 ?(packet) -> drop',
    'numgen random mod 2 0 drop': '?(packet) -> drop',
    'ip dscp set cs1': 'IPv4 -> other(packet)',
    'ip daddr set 10.0.0.1': 'IPv4 -> other(destination,packet); IPv4 ?() -> dnat',
    '@nh,128,32 1 drop': '?(source,destination,packet) -> drop',
    'meta l4proto tcp socket transparent 1 tproxy to :1':
      'protocol=6 ?(source,destination,connection) -> dnat',
  },
  'inet type nat hook prerouting priority -100': {
    'dnat ip to tcp dport map @hosts': 'protocol=6 destinationPort=8080 IPv4 -> dnat',
    'tcp dport 80 redirect to 8080': 'protocol=6 destinationPort=80 -> dnat',
  },
  'ip type nat hook postrouting priority 100': {
    'oifname != "cni0" masquerade': '!out=cni0 -> snat',
    'snat to 192.0.2.1': '-> snat 192.0.2.1',
    'snat to tcp dport map @hosts': 'protocol=6 destinationPort=8080 -> snat unknown',
    'ip saddr 10.0.0.1 ip daddr 10.0.0.2 accept': 'source=10.0.0.1 destination=10.0.0.2 -> accept',
  },
  'netdev type filter hook ingress device lo priority 0': {
    'iifname "lo" ip daddr 10.96.0.1 drop': '?() IPv4 destination=10.96.0.1 -> drop',
  },
  'bridge type filter hook prerouting priority 0': {
    'ether type arp drop': '',
    'ether saddr 2:0:0:0:0:1 ip6 saddr fd00::1 drop': '?(connection) IPv6 source=fd00::1 -> drop',
  },
};
