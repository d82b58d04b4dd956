// Traffic through the tunnel, on each flavour of CNI: who the backend sees, where replies go, and packets of every size.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { startControlPlane, startLab } from '../lab/index.js';
import { connectUntracked, OUTLAST_MS } from '../lab/shortcuts.js';
import { until } from '../lab/wait.js';
import {
  assertEchoes,
  chain,
  connectAsItself,
  drops,
  events,
  forwarded,
  KINDS,
  MODES,
  PATIENT,
  peersOf,
  tunnelTo,
  withRules,
} from '../support/agent/tunnel.js';
import { combinations, each, range } from '../support/concurrency.js';
import { denyByDefault } from '../support/firewall/strict.js';
import { inbox, sendFragments } from '../support/parity/fragments.js';
import { tcpCounter } from '../support/parity/counters.js';
import { receiveBuffer, udpSegments } from '../support/parity/socket-options.js';

const UDP_OVERHEAD = { 4: 28, 6: 48 };
const INBOX_PORT = 8081;
/** IP_MTU_DISCOVER or IPV6_MTU_DISCOVER as PROBE: never fragment, and ignore what ICMP has said. */
const IGNORE_PATH_MTU = { 4: [0, 10, 3], 6: [41, 23, 3] };
const TOO_BIG = ['icmp code frag-needed counter', 'icmpv6 type packet-too-big counter'];

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

for (const flavour of ['ptp', 'bridge', 'vxlan']) {
  describe(`the tunnel on ${flavour}`, () => {
    const podMtu = flavour === 'vxlan' ? 1430 : 1500;
    const [pods, hosts, inboxes] = [{}, {}, {}];
    let lab, local;
    before(async () => {
      lab = await startLab({ flavour, controlPlane, nodeCount: 2 });
      const ports = [{ name: 'udp', protocol: 'UDP', port: 80, targetPort: INBOX_PORT }];
      await each(MODES, async (mode) => {
        pods[mode] = await forwarded(lab, `pod-${mode}`, mode, [lab.b1], { externalIPs: true });
        hosts[mode] = await forwarded(lab, `host-${mode}`, mode, [lab.n2]);
        inboxes[mode] = await forwarded(lab, `inbox-${mode}`, mode, [lab.b1], { ports });
      });
      local = await forwarded(lab, 'local', 'tunnel', [lab.a1]);
      await lab.settled();
      await tunnelTo(lab.n1, lab.n2);
    });
    after(() => lab.close());

    const everyFrontend = () => [
      ...MODES.flatMap((mode) => [
        [lab.n1.ip, pods[mode].nodePort],
        [pods[mode].externalIP, 80],
        [pods[mode].loadBalancerIP, 80],
        [lab.n1.ip, hosts[mode].nodePort],
        [hosts[mode].loadBalancerIP, 80],
      ]),
      [lab.n1.ip, local.nodePort],
    ];

    async function assertEveryFrontendWorks() {
      await each(combinations(everyFrontend(), KINDS), async ([[addresses, port], [family, protocol]]) => {
        const connection = await connectAsItself(lab, addresses[family], port, { protocol });
        await assertEchoes(connection, protocol === 'tcp' ? 200_000 : 1200);
        await connection.close();
      });
    }

    /** Sends every length near the MTU with DF, whatever ICMP says, and then datagrams of many fragments. */
    async function assertEverySizeWorks() {
      await each(combinations(MODES, [4, 6]), async ([mode, family]) => {
        const address = pods[mode].loadBalancerIP[family];
        const socketOptions = [IGNORE_PATH_MTU[family]];
        const whole = await connectAsItself(lab, address, 80, { protocol: 'udp', socketOptions });
        for (const short of range(90)) await assertEchoes(whole, podMtu - UDP_OVERHEAD[family] - short);
        const stream = await connectAsItself(lab, address, 80, { socketOptions });
        await assertEchoes(stream, 2_000_000);
        await Promise.all([whole.close(), stream.close()]);
      });
      for (const [mode, family] of combinations(MODES, [4, 6])) {
        const address = (flavour === 'vxlan' ? hosts : pods)[mode].loadBalancerIP[family];
        const fragmented = await connectAsItself(lab, address, 80, { protocol: 'udp' });
        for (const size of [1473, 4000, 30_000]) await assertEchoes(fragmented, size);
        await fragmented.close();
      }
    }

    /** Both ends send a UDP GSO packet with segments as long as the links allow, as QUIC's, and tiny. */
    async function assertUdpGsoWorks(t) {
      for (const [family, wanted] of combinations([4, 6], [podMtu, 1200, 8])) {
        const size = Math.min(wanted, podMtu - UDP_OVERHEAD[family]);
        const options = [udpSegments(size), receiveBuffer(1 << 22)];
        const backend = inbox(t, lab.b1, family, INBOX_PORT, options);
        for (const mode of MODES) {
          const client = inbox(t, lab.ext, family, 0, options);
          const cross = async (from, to, port, address) => {
            const segments = [...range(size > 8 ? 9 : 2).map(() => randomBytes(size)), randomBytes(7)];
            from.socket.send(Buffer.concat(segments), port, address);
            for (const segment of segments) await to.senderOf(segment, `a segment, by ${mode}`);
            return to.copiesOf(segments[0])[0];
          };
          const sender = await cross(client, backend, 80, inboxes[mode].loadBalancerIP[family]);
          assert.equal(sender.address, lab.ext.ip[family]);
          await cross(backend, client, sender.port, sender.address);
        }
        lab.b1.release(backend.socket);
      }
    }

    test('the backend sees the client through every kind of frontend', async () => {
      await assertEveryFrontendWorks();
      assert.equal(events(lab.n1, 'tunnel_opened'), (everyFrontend().length - 1) * KINDS.length);
      assert.equal(events(lab.n1, 'tunnel_fallback'), 0);
    });

    test('replies return by the entry node in one mode, and never in the other', async (t) => {
      const macOf = async (node) => (await node.links()).find(({ ifname }) => ifname === node.uplink).address;
      const macs = await each([lab.n1, lab.n2], macOf);
      for (const [mode, wanted] of [
        ['tunnel', [true, false]],
        ['direct', [false, true]],
      ]) {
        const rules = macs.map((mac) => `ether saddr ${mac} th sport 80 counter`);
        const counted = await withRules(t, lab.rtr, 'replies', chain('prerouting', rules));
        await each(KINDS, async ([family, protocol]) => {
          const connection = await connectAsItself(lab, pods[mode].loadBalancerIP[family], 80, { protocol });
          await connection.close();
        });
        assert.deepEqual((await counted()).map(Boolean), wanted, mode);
      }
    });

    test('pods and nodes are served as before', async () => {
      const before = events(lab.n1, 'tunnel_opened');
      await each(
        combinations([lab.c1, lab.c2, lab.n1, lab.n2], KINDS),
        async ([client, [family, protocol]]) => {
          const answer = await client.probe(lab.n1.ip[family], pods.direct.nodePort, {
            protocol,
            ...PATIENT,
          });
          assert.equal(answer.backend, 'b1', `${client.name} over ${protocol} and IPv${family}: ${answer}`);
        },
      );
      assert.equal(events(lab.n1, 'tunnel_opened'), before);
    });

    test('a closed port is refused', async () => {
      await each(combinations(MODES, [4, 6]), async ([mode, family]) => {
        const options = { protocol: 'udp', ...PATIENT };
        assert.equal(await lab.ext.probe(inboxes[mode].loadBalancerIP[family], 80, options), 'refused');
      });
    });

    test('a connection that began under a cached verdict outlasts it', async () => {
      const connections = [];
      for (const [mode, [family, protocol]] of combinations(MODES, KINDS))
        connections.push(
          await connectUntracked(lab.n2, lab.ext, pods[mode].loadBalancerIP[family], 80, { protocol }),
        );
      await sleep(OUTLAST_MS);
      const lost = drops(lab.n2).handover;
      await each(connections, (each) => assertEchoes(each, each.options.protocol === 'tcp' ? 300_000 : 1200));
      assert.equal(drops(lab.n2).handover, lost);
      await each(connections, (connection) => connection.close());
    });

    for (const [where, turnOff] of Object.entries({
      everywhere: () => {},
      'only between the nodes': () =>
        Promise.all([lab.rtr.setOffload(false), lab.n2.exec(['ethtool', '-K', lab.b1.veth, 'tx', 'off'])]),
      nowhere: () => lab.setOffload(false),
    })) {
      test(`packets of every size pass without "too big", with offload ${where}`, async (t) => {
        await turnOff();
        const rules = TOO_BIG.map((rule) => `${rule} drop`);
        const counters = await each([lab.ext, lab.b1], (host) =>
          withRules(t, host, 'deaf', chain('input', rules)),
        );
        await assertEverySizeWorks();
        await assertUdpGsoWorks(t);
        assert.deepEqual((await each(counters, (read) => read())).flat(), [0, 0, 0, 0]);
        assert.ok(events(lab.n1, 'tunnel_split') > 0);
        assert.equal(tcpCounter(lab.b1, 'InCsumErrors') + tcpCounter(lab.ext, 'InCsumErrors'), 0);
      });
    }

    test('fragments pass in any order', async (t) => {
      for (const family of [4, 6]) {
        const backend = inbox(t, lab.b1, family, INBOX_PORT);
        const client = { address: lab.ext.ip[family], port: 7000 };
        const frontend = { address: inboxes.tunnel.loadBalancerIP[family], port: 80 };
        const payload = sendFragments(lab.ext, client, frontend, 5000, (all) => all.toReversed());
        assert.equal((await backend.senderOf(payload, 'the datagram')).address, client.address);
      }
    });

    test('everything works with both nodes under default deny and strict rp_filter', async (t) => {
      await each(lab.nodes, denyByDefault);
      for (const node of lab.nodes) node.sysctl('net.ipv4.conf.all.rp_filter', 1);
      await assertEveryFrontendWorks();
      await assertEverySizeWorks();
      await assertUdpGsoWorks(t);
    });

    if (flavour === 'ptp') {
      test('the backend hears "too big" from a router near the client, and from the entry node', async (t) => {
        await lab.setOffload(true);
        for (const [host, via, modes] of [
          [lab.rtr, () => 'dev eth1', MODES],
          [lab.n1, (family) => `via ${lab.rtr.ip[family]}`, ['tunnel']],
        ]) {
          const route = (verb) => [4, 6].map((f) => `route ${verb} ${lab.ext.ip[f]} ${via(f)} mtu lock 1300`);
          await host.configure(route('add'));
          for (const [mode, family] of combinations(modes, [4, 6])) {
            const counted = await withRules(t, lab.b1, 'heard', chain('input', TOO_BIG));
            await lab.b1.configure('route flush cache');
            await lab.b1.exec(['ip', '-6', 'route', 'flush', 'cache']);
            const connection = await connectAsItself(lab, pods[mode].loadBalancerIP[family], 80);
            await assertEchoes(connection, 300_000);
            assert.ok((await counted()).some(Boolean), `${host.name}, ${mode}, IPv${family}`);
            await connection.close();
          }
          await host.configure(route('delete'));
        }
      });

      test('a path between the nodes with a smaller MTU carries every size too', async () => {
        await lab.b1.configure('route flush cache');
        await lab.b1.exec(['ip', '-6', 'route', 'flush', 'cache']);
        await lab.setOffload(false);
        const ends = [
          [lab.n1, lab.n2],
          [lab.n2, lab.n1],
        ];
        const rule = 'udp dport 8337 meta length > 1400 drop';
        await lab.switch.exec(['nft', '-f', '-'], {
          input: `table bridge narrow {\n${chain('forward', [rule])}\n}\n`,
        });
        await each(ends, ([node, other]) =>
          until(`${node.name} to find the MTU`, () =>
            peersOf(node, other).every(({ mtu }) => mtu && mtu <= 1400),
          ),
        );
        await assertEverySizeWorks();
        await lab.switch.exec(['nft', 'delete', 'table', 'bridge', 'narrow']);
      });
    }
  });
}
