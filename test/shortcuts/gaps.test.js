// Conntrack does not see the packets that take a shortcut. These gaps must not make later packets invalid, nor shorten
// the entry's timeout.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import net from 'node:net';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { startLab } from '../lab/index.js';
import { eventCount, speedUp } from '../lab/shortcuts.js';
import { listen, tcpSocket } from '../lab/sockets.js';
import { until } from '../lab/wait.js';

describe('gaps in conntrack, behind a firewall that accepts only known connections', () => {
  const PORT = 8090;
  const FIREWALL = `table inet known {
    chain forward {
      type filter hook forward priority -10;
      ct state invalid drop
      ct state new tcp flags != syn drop
      ct state new udp sport 8080 drop
    }
  }`;
  const MEGABYTE = Buffer.alloc(2 ** 20);
  let lab, server, service;
  before(async () => {
    lab = await startLab({ nodeCount: 2, proxy: 'none' });
    await lab.n1.exec(['nft', '-f', '-'], { input: FIREWALL });
    server = await listen(lab.a1, net.createServer({ allowHalfOpen: true }), PORT, '::');
    service = await lab.service('streams', {
      ports: [
        { name: 'stream', port: 80, targetPort: PORT },
        { name: 'echo', port: 81, targetPort: 8080, protocol: 'UDP' },
      ],
      endpoints: [lab.a1],
    });
    await lab.useProxy('veer', { nodes: [lab.n1] });
  });
  after(() => lab.close());

  /** The two ends of a new connection. */
  async function open() {
    const accepted = once(server, 'connection');
    const client = tcpSocket(lab.c1, service.clusterIP[4], 80);
    const [backend] = await accepted;
    lab.a1.own(backend);
    for (const end of [client, backend]) end.on('error', () => {}).resume();
    return { client, backend };
  }

  async function send(sender, receiver, megabytes) {
    const total = receiver.bytesRead + megabytes * MEGABYTE.length;
    for (let sent = 0; sent < megabytes; sent++) if (!sender.write(MEGABYTE)) await once(sender, 'drain');
    await until('all has arrived', () => receiver.bytesRead === total);
  }

  async function sendBytes(sender, receiver, size) {
    const total = receiver.bytesRead + size;
    sender.write(MEGABYTE.subarray(0, size));
    while (receiver.bytesRead < total) await once(receiver, 'data');
  }

  async function sendUntilSpedUp(sender, receiver) {
    const before = await eventCount(lab.n1, 'shortcut_taken');
    await until('packets take the shortcut', async () => {
      await send(sender, receiver, 8);
      return (await eventCount(lab.n1, 'shortcut_taken')) > before + 200;
    });
  }

  for (const [from, to] of [
    ['client', 'backend'],
    ['backend', 'client'],
  ]) {
    test(`the ${from}'s reset arrives after 2 GB and a pause`, async (context) => {
      const ends = await open();
      await sendUntilSpedUp(ends[from], ends[to]);
      const before = await eventCount(lab.n1, 'shortcut_taken');
      const forwarded = async () =>
        Number(/^Ip: (?:\d+ ){5}(\d+)/m.exec((await lab.n1.exec(['cat', '/proc/net/snmp'])).stdout)[1]);
      const forwardedBefore = await forwarded();
      await send(ends[from], ends[to], 2200);
      const short = (await eventCount(lab.n1, 'shortcut_taken')) - before;
      const long = (await forwarded()) - forwardedBefore;
      context.diagnostic(`${long} packets went through the stack and ${short} the shortcut`);
      assert.ok(long < short / 10);

      await lab.setOffload(false); // Without offload, the receiver verifies the reset's checksum.
      context.after(() => lab.setOffload(true));
      await sleep(300);
      ends[from].resetAndDestroy();
      await until('the peer hears of it', () => ends[to].destroyed, { timeout: 5000 });
    });
  }

  test('connections that went idle live on, with no agent', async () => {
    const [upload, download, halfClosed] = [await open(), await open(), await open()];
    halfClosed.client.end();
    const streams = [
      [upload.client, upload.backend],
      [download.backend, download.client],
      [halfClosed.backend, halfClosed.client],
    ];
    // Gaps this small leave later data in conntrack's window, so conntrack waits for an acknowledgement of that data.
    for (const stream of streams) {
      await sendBytes(...stream, 70_000);
      const before = await eventCount(lab.n1, 'shortcut_taken');
      await until('packets take the shortcut', async () => {
        for (let round = 0; round < 3; round++) await sendBytes(...stream, 1);
        return (await eventCount(lab.n1, 'shortcut_taken')) > before + 3;
      });
    }
    const datagrams = await lab.c1.connect(service.clusterIP[4], 81, { protocol: 'udp' });
    await speedUp(datagrams, lab.n1, 1200);
    await lab.n1.proxy.kill();
    for (const name of ['unacknowledged', 'max_retrans'])
      lab.n1.sysctl(`net.netfilter.nf_conntrack_tcp_timeout_${name}`, 2);
    // Each segment is longer than the last, so it goes through the stack. Its acknowledgement may take the shortcut.
    for (const stream of streams) for (const size of [100, 200, 300, 400]) await sendBytes(...stream, size);
    await sleep(3000);

    const { stdout } = await lab.n1.exec(['cat', '/proc/net/nf_conntrack']);
    for (const { client } of [upload, download, halfClosed])
      assert.match(stdout, new RegExp(`tcp .* sport=${client.localPort} `));
    const udp = new RegExp(`udp +17 (\\d+) .* sport=${datagrams.first.localPort} `);
    assert.ok(Number(udp.exec(stdout)[1]) > 30, 'conntrack counts it as a stream');
    for (const { backend, client } of [upload, download, halfClosed]) {
      await send(backend, client, 1);
    }
  });
});
