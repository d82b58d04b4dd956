// Real sockets over the kinds of link that the development kernel lacks. It runs in a guest; see all.js.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { countedBy, udpSocket, until } from '../lab/index.js';
import { assertPaths } from '../lab/paths.js';
import { misaddressedPackets } from '../support/parity/counters.js';
import { incompleteDatagrams, sendFragments } from '../support/parity/fragments.js';
import { buildStar, CONFINED, LINK_KINDS, pathsTo, PROTOCOLS, TIMEOUT } from '../support/vm/star.js';

/** Many segments, and enough of them that a flow takes the shortcut. */
const BULK_BYTES = 100_000;

let star;
before(async () => {
  star = await buildStar(LINK_KINDS);
  // A CNI's masquerading, which also turns conntrack on.
  await star.node.exec([
    'iptables',
    '-t',
    'nat',
    '-A',
    'POSTROUTING',
    '-d',
    '203.0.113.0/24',
    '-j',
    'MASQUERADE',
  ]);
});
after(() => star.close());

/** The pod answers a request whose fragments are reversed, and the node keeps none of them. */
async function assertReordered(machine) {
  const { node, pod } = star;
  for (const [family, address] of Object.entries(machine.ip)) {
    const socket = udpSocket(machine, Number(family), { source: address });
    let answered = false;
    socket.once('message', () => (answered = true));
    const frontend = { address: machine.gateway[family], port: pod.service.nodePort };
    // The echo fits every link, or over IPv6 it would be lost to path-MTU discovery.
    const reverse = (fragments) => fragments.toReversed();
    sendFragments(machine, socket.address(), frontend, 1000, reverse, { fragmentBytes: 256 });
    await until(`an answer over IPv${family}`, () => answered, { timeout: TIMEOUT });
    machine.release(socket);
  }
  assert.equal(incompleteDatagrams(node), 0);
}

function testEveryLink() {
  LINK_KINDS.forEach((kind, index) => {
    test(kind, async () => {
      const { node, client, pod, machines } = star;
      const machine = machines[index];
      const other = machines[index === 0 ? 1 : 0];
      const paths = [
        pathsTo(machine, client),
        pathsTo(machine, node),
        pathsTo(pod, machine, machine.gateway),
        pathsTo(other, machine, machine.gateway),
        pathsTo(machine, other, other.gateway),
        pathsTo(machine, machine, machine.gateway),
        index === 0
          ? [pathsTo(pod, client), pathsTo(pod, pod), pathsTo(pod, node), pathsTo(pod, node, node.ip)]
          : [],
      ].flat(2);
      await assertPaths(paths, { protocols: PROTOCOLS });
      await assertPaths(
        paths.map((path) => ({ ...path, size: BULK_BYTES })),
        { protocols: ['tcp'] },
      );
      await assertReordered(machine);
    });
  });
}

describe('confined, without socket hooks, with offload', () => {
  before(() => star.startVeer({ wrapper: CONFINED, cgroupRoot: false }));
  testEveryLink();
});

describe('privileged, with XDP, without offload', () => {
  before(async () => {
    for (const host of star.hosts) {
      const veths = (await host.links()).filter(({ linkinfo }) => linkinfo?.info_kind === 'veth');
      for (const { ifname } of veths) await host.exec(['ethtool', '-K', ifname, 'tx', 'off', 'rx', 'off']);
    }
    await star.startVeer({ flags: ['--xdp=auto'] });
  });
  test('the programs consult conntrack', async () =>
    assert.equal(await star.node.metric('veer_conntrack_lookups'), 1));
  testEveryLink();
});

describe('with --fast-forward', () => {
  before(() => star.startVeer({ flags: ['--fast-forward', '--max-flows=4096'] }));
  testEveryLink();
});

test('cleanup leaves no hook and no qdisc', async () => {
  const { node } = star;
  await node.removeProxy();
  assert.doesNotMatch((await node.exec(['tc', 'qdisc'])).stdout, /clsact/);
  // Untranslated, the packet follows the default route to a machine that does not forward.
  const droppedBy = countedBy('misaddressed packets', () => misaddressedPackets(star.machines[0]));
  const path = { from: star.client, to: { 4: star.pod.service.clusterIP[4] }, port: 80, timeout: 1000 };
  await assertPaths([{ ...path, reaches: 'dropped', droppedBy }], { protocols: ['tcp'] });
});
