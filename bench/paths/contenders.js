// The proxies that are compared. `only` limits a proxy to some paths, and `measures` to some measures.
// `rounds` caps its default number of rounds.

const forwarding = (mode) => ({
  label: `veer --forwarding=${mode}`,
  proxy: 'veer',
  flags: [`--forwarding=${mode}`],
  only: ['outside-remote'],
  measures: ['connections', 'iperf3', 'download', 'latency'],
  tunnels: true,
});

export const CONTENDERS = {
  none: { label: 'no proxy', proxy: 'none' },
  iptables: { label: 'kube-proxy iptables', proxy: 'iptables' },
  nftables: { label: 'kube-proxy nftables', proxy: 'nftables' },
  veer: { label: 'veer', proxy: 'veer' },
  other: { label: 'other veer', proxy: 'veer' },
  stack: { label: 'veer --shortcuts=false', proxy: 'veer', flags: ['--shortcuts=false'] },
  fast: { label: 'veer --fast-forward', proxy: 'veer', flags: ['--fast-forward'] },
  tunnel: forwarding('tunnel'),
  direct: forwarding('direct'),
  xdp: {
    label: 'veer --fast-forward --xdp=native',
    proxy: 'veer',
    flags: ['--fast-forward', '--xdp=native'],
    only: ['outside-remote'],
    rounds: 21,
  },
  crowded: {
    label: 'veer, 50,000 Services and 500,000 flows',
    proxy: 'veer',
    flags: ['--max-flows=1000000'],
    only: ['pod-local'],
    measures: ['connections', 'closing', 'iperf3', 'latency'],
    rounds: 21,
    crowded: true,
  },
};
