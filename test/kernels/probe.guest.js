// `veer probe` on an older kernel, over the kinds of link that the development kernel lacks. It runs in a guest; see all.js.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { assertCause, probe, withChains } from '../support/agent/probe.js';
import { chain } from '../support/parity/rules.js';
import { buildStar, CONFINED, LINK_KINDS } from '../support/vm/star.js';

const WAYS_OUT = {
  vlan: /left n1 by below-\d towards n2, and was never answered/,
  ipip: /in the IPIP overlay \(IP protocol 4\) of to-ipip to 172\.16\.\d\.2/,
  vxlan: /in the VXLAN overlay \(UDP port 4789\) of to-vxlan to 172\.16\.\d\.2/,
  wireguard: /in the WireGuard overlay .* of to-wireguard/,
};

let star;
before(async () => {
  star = await buildStar(LINK_KINDS);
  await star.startVeer({ wrapper: CONFINED, cgroupRoot: false });
});
after(() => star.close());

const backendOf = async (from, host, options) =>
  (await probe(star.node, from, host.service, options)).backends[0];

LINK_KINDS.forEach((kind, index) => {
  test(kind, async () => {
    const { node, client, pod, machines } = star;
    const machine = machines[index];
    const outside = await probe(node, machine, machine.gateway, { port: pod.service.nodePort });
    assertCause(outside.backends[0], 'answered', 'none');
    const healthy = await backendOf(index % 2 ? client : node, machine);
    assertCause(healthy, 'answered', 'none');
    assert.equal(healthy.size.largest, healthy.size.expected);
    if (!WAYS_OUT[kind]) return;
    const blocked = await withChains(machine, chain('input', ['tcp dport 8080 drop']), () =>
      backendOf(client, machine),
    );
    assertCause(blocked, 'unanswered', 'left_unanswered', WAYS_OUT[kind]);
    if (kind !== 'ipip') return;
    await machine.configure('link set to-ipip down');
    assertCause(
      await backendOf(client, machine),
      'unreachable',
      'unreachable',
      /IPIP overlay .* does not reach n2/,
    );
  });
});

test('a drop has its reason and its rule', async () => {
  const { node, client, pod } = star;
  await withChains(node, chain('forward', [`ip daddr ${pod.ip[4]} drop`]), async () => {
    const rule = /chain forward-filter-0 .* forward hook \(NETFILTER_DROP\)/;
    assertCause(await backendOf(client, pod), 'dropped', 'dropped', rule);
  });
  await node.configure('rule add ipproto udp dport 8080 unreachable');
  assert.equal((await backendOf(node, pod, { protocol: 'udp' })).drop.by, 'veer');
  await pod.configure('address flush dev eth0');
  await node.configure('neighbour flush dev pod');
  assertCause(await backendOf(client, pod), 'unreachable', 'no_neighbour');
});
