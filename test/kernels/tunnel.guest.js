// Real traffic through the tunnel on an older kernel, over four kinds of link. It runs in a guest; see all.js.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { after, before, describe, test } from 'node:test';
import { droppedByRules } from '../lab/drops.js';
import { assertPathDropped } from '../support/agent/dropped.js';
import { assertCause, probe } from '../support/agent/probe.js';
import {
  assertEchoes,
  chain,
  connectAsItself,
  events,
  MODES,
  tunnelTo,
  withRules,
} from '../support/agent/tunnel.js';
import { combinations, range } from '../support/concurrency.js';
import { tcpCounter } from '../support/parity/counters.js';
import { inbox } from '../support/parity/fragments.js';
import { receiveBuffer, udpSegments } from '../support/parity/socket-options.js';
import { buildPair, INBOX_PORT } from '../support/vm/pair.js';
import { TIMEOUT } from '../support/vm/star.js';

const BULK_BYTES = 300_000;
/** By family, the payload of a datagram of 1500 bytes. */
const FULL_SIZE = { 4: 1472, 6: 1452 };
const CASES = combinations(MODES, [4, 6]);

let pair;
before(async () => (pair = await buildPair()));
after(() => pair.close());

const linkOf = async (host, name) =>
  JSON.parse((await host.exec(['ip', '-json', '-stats', 'link', 'show', name])).stdout)[0];

async function assertSizesPass(mode, family, protocol, sizes) {
  const port = pair.nodePorts[mode].echo;
  const connection = await connectAsItself(pair, pair.n1.ip[family], port, { protocol, timeout: TIMEOUT });
  for (const size of sizes) await assertEchoes(connection, size);
  await connection.close();
}

async function assertUdpGsoPasses(t, mode, family) {
  const options = [udpSegments(FULL_SIZE[family]), receiveBuffer(1 << 22)];
  const [client, backend] = [
    inbox(t, pair.ext, family, 0, options),
    inbox(t, pair.pod, family, INBOX_PORT, options),
  ];
  const cross = async (from, to, { address, port }) => {
    const segments = [...range(5).map(() => randomBytes(FULL_SIZE[family])), randomBytes(100)];
    from.socket.send(Buffer.concat(segments), port, address);
    for (const segment of segments) await to.senderOf(segment, 'a segment');
    return to.copiesOf(segments[0])[0];
  };
  const sender = await cross(client, backend, {
    address: pair.n1.ip[family],
    port: pair.nodePorts[mode].inbox,
  });
  assert.equal(sender.address, pair.ext.ip[family]);
  await cross(backend, client, sender);
}

for (const kind of ['veth', 'vlan', 'wireguard', 'vxlan']) {
  describe(`nodes linked by ${kind}`, () => {
    let device;
    before(async () => {
      device = await pair.linkBy(kind);
      await tunnelTo(pair.n1, pair.n2);
    });

    for (const [mode, family] of CASES) {
      test(`TCP in bulk, by ${mode} over IPv${family}`, async (t) => {
        const { n1, n2, ext, pod } = pair;
        const rules = [];
        for (const node of [n1, n2])
          rules.push(
            `ether saddr ${(await linkOf(node, 'eth0')).address} tcp sport ${pair.nodePorts[mode].echo} counter`,
          );
        const replies = await withRules(t, ext, 'replies', chain('input', rules));
        const received = async () => (await linkOf(n2, device)).stats64.rx.bytes;
        const before = await received();
        await assertSizesPass(mode, family, 'tcp', [BULK_BYTES]);
        assert.ok((await received()) - before > BULK_BYTES, `the requests came by ${device}`);
        assert.deepEqual((await replies()).map(Boolean), [mode === 'tunnel', mode === 'direct']);
        assert.equal(tcpCounter(pod, 'InCsumErrors') + tcpCounter(ext, 'InCsumErrors'), 0);
      });

      test(`full-size datagrams and fragments, by ${mode} over IPv${family}`, async () => {
        const before = events(pair.n1, 'tunnel_split');
        await assertSizesPass(mode, family, 'udp', [FULL_SIZE[family], FULL_SIZE[family] + 1, 8000]);
        assert.ok(events(pair.n1, 'tunnel_split') > before);
      });

      test(`UDP GSO, by ${mode} over IPv${family}`, (t) => assertUdpGsoPasses(t, mode, family));
    }

    test('a probe follows its packets through the tunnel', async () => {
      const { n1, n2, ext, nodePorts } = pair;
      const family = kind === 'vlan' ? 6 : 4;
      const { backends } = await probe(n1, ext, n1.ip, { family, port: nodePorts.direct.echo });
      assertCause(backends[0], 'answered', 'none');
      assert.deepEqual(backends[0].forwarding, { by: 'direct', peer: n2.ip[family], sees: ext.ip[family] });
      assert.equal(backends[0].size.largest, backends[0].size.expected);
    });

    test("the entry node's rules pass one Service's flows and stop another's", async (t) => {
      const { n1, ext, nodePorts } = pair;
      const rules = ['ct state invalid drop', `th dport ${INBOX_PORT} counter drop`];
      await withRules(t, n1, 'ban', chain('forward', rules));
      for (const [mode, family] of CASES) {
        await assertSizesPass(mode, family, 'tcp', [BULK_BYTES]);
        await assertSizesPass(mode, family, 'udp', [FULL_SIZE[family], 8000]);
      }
      for (const mode of MODES)
        await assertPathDropped(droppedByRules(n1, 'inet ban'), ext, n1.ip, nodePorts[mode].inbox);
    });
  });
}
