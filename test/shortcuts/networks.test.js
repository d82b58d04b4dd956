// Cached verdicts and busy flows' shortcuts on each flavour of CNI, and the changes that end a busy flow's shortcut.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { conntrackEntryOf } from '../support/firewall/inspect.js';
import { startControlPlane } from '../lab/control-plane.js';
import { startLab } from '../lab/index.js';
import { CHUNK, connectUntracked, eventCount, exchange, speedUp, OUTLAST_MS } from '../lab/shortcuts.js';
import { until } from '../lab/wait.js';
import { combinations, each } from '../support/concurrency.js';
import { assertNothingInvalid, byStrictTable, denyByDefault } from '../support/firewall/strict.js';
import { assertExchangeDropped } from '../support/agent/dropped.js';

let controlPlane;
before(async () => (controlPlane = await startControlPlane()));
after(() => controlPlane.close());

for (const flavour of ['ptp', 'bridge', 'vxlan']) {
  describe(`shortcuts on ${flavour}, under default deny`, () => {
    let lab, near, far;
    before(async () => {
      // Without offload every checksum is checked.
      lab = await startLab({ flavour, controlPlane, nodeCount: 2, offload: false });
      await denyByDefault(lab.n1);
      near = await lab.service('near', { type: 'NodePort', endpoints: [lab.a1] });
      far = await lab.service('far', { type: 'NodePort', endpoints: [lab.b1] });
      await lab.settled();
    });
    after(() => lab.close());

    test('every path has cached verdicts, and a connection outlasts its verdict', async () => {
      const { c1, a1, ext, n1 } = lab;
      const paths = [
        [c1, near.clusterIP, 80],
        [c1, far.clusterIP, 80],
        [a1, near.clusterIP, 80],
        [ext, n1.ip, near.nodePort],
        [ext, n1.ip, far.nodePort],
      ];
      const connections = [];
      for (const [client, addresses, port] of paths) {
        for (const [family, protocol] of combinations([4, 6], ['tcp', 'udp'])) {
          const { backend, source } = await client.probe(addresses[family], port, { protocol });
          const connection = await connectUntracked(n1, client, addresses[family], port, { protocol });
          assert.deepEqual([connection.first.backend, connection.first.source], [backend, source]);
          await exchange(connection, protocol === 'tcp' ? 30_000 : 1200);
          connections.push(connection);
        }
      }
      await sleep(OUTLAST_MS);
      await each(connections, async (connection) => {
        await exchange(connection, connection.options.protocol === 'tcp' ? 300_000 : 1200);
        await connection.close();
      });
      await assertNothingInvalid(n1);
    });

    test('a busy connection is sped up, and conntrack still sees it end', async () => {
      for (const [client, address, port] of [
        [lab.c1, near.clusterIP[4], 80],
        [lab.c1, far.clusterIP[6], 80],
        [lab.ext, lab.n1.ip[6], near.nodePort],
      ]) {
        const connection = await client.connect(address, port);
        await speedUp(connection, lab.n1);
        const state = async () => (await conntrackEntryOf(lab.n1, client, connection.first))?.state;
        assert.equal(await state(), 'ESTABLISHED');
        const closed = once(connection.socket, 'close');
        connection.socket.end();
        await closed;
        await until('conntrack sees the end', async () => (await state()) === 'TIME_WAIT');
      }
      await assertNothingInvalid(lab.n1);
    });

    // Both tests wait for a flow to be two seconds old. The second flow opens after the first, because
    // connectUntracked cannot tell whose flow it has counted.
    describe('a UDP flow', { concurrency: true }, () => {
      let masqueraded;
      before(async () => {
        masqueraded = await connectUntracked(lab.n1, lab.ext, lab.n1.ip[4], far.nodePort, {
          protocol: 'udp',
        });
      });

      test('that is masqueraded keeps its source port across a pause', async () => {
        await sleep(2100);
        assert.deepEqual(await masqueraded.check(), masqueraded.first);
      });

      test('that is busy is sped up, and still follows its endpoints', async () => {
        const service = await lab.service('datagrams', { endpoints: [lab.a1] });
        await lab.settled();
        const flow = await lab.c1.connect(service.clusterIP[4], 80, { protocol: 'udp' });
        await speedUp(flow, lab.n1, 1200);
        await service.setEndpoints([lab.b1]);
        await lab.settled();
        assert.equal((await flow.check()).backend, 'b1');
      });
    });

    test('a reset reaches the backend', async () => {
      const backend = await lab.a1.serve(8081);
      const service = await lab.service('reset', {
        ports: [{ port: 80, targetPort: 8081 }],
        endpoints: [lab.a1],
      });
      await lab.settled();
      const connection = await lab.c1.connect(service.clusterIP[4], 80);
      await speedUp(connection, lab.n1);
      assert.equal(backend.connections.size, 1);
      connection.close({ reset: true });
      await until('the backend hears of it', () => backend.connections.size === 0);
    });

    test('a change of policy stops the connection', async () => {
      const connection = await lab.c1.connect(far.clusterIP[4], 80);
      await speedUp(connection, lab.n1);
      await lab.n1.exec([
        'nft',
        'add',
        'element',
        'inet',
        'strict',
        'denied',
        `{ ${connection.first.localPort} }`,
      ]);
      await until('it is cut off', async () => (await connection.check({ timeout: 1000 })) === 'dropped');
      assert.match(await lab.n1.firewall(), /@denied counter packets [1-9]/);
    });

    if (flavour !== 'ptp') return;

    const deny = (port) => lab.n1.exec(['nft', `add element inet strict denied { ${port} }`]);

    async function busyConnection(name, port) {
      const backend = await lab.a1.serve(port);
      const ports = [{ port: 80, targetPort: port }];
      const service = await lab.service(name, { ports, endpoints: [lab.a1] });
      await lab.settled();
      const connection = await lab.c1.connect(service.clusterIP[4], 80);
      await speedUp(connection, lab.n1);
      return { backend, connection };
    }

    test('a new rule holds within 250 ms, for resets too', async () => {
      const { backend, connection } = await busyConnection('denied', 8082);
      await deny(connection.first.localPort);
      await assertExchangeDropped(byStrictTable(lab.n1), connection, { timeout: 300, after: sleep(250) });
      connection.close({ reset: true });
      await sleep(300);
      assert.equal(backend.connections.size, 1);
    });

    test('a shaped pod is left alone', async () => {
      const limits = { egressRate: 2e9, egressBurst: 2e8, ingressRate: 2e9, ingressBurst: 2e8 };
      const pod = await lab.addPod('shaped', lab.n1, { plugins: [{ type: 'bandwidth', ...limits }] });
      await lab.n1.hooked(pod);
      const connection = await pod.connect(near.clusterIP[4], 80);
      await speedUp(connection, lab.n1);
      const shapedBytes = async () => {
        const { stdout } = await lab.n1.exec(['tc', '-s', '-j', 'qdisc']);
        return JSON.parse(stdout).flatMap(({ kind, bytes }) => (kind === 'tbf' ? [bytes] : []));
      };
      const first = await shapedBytes();
      for (let round = 0; round < 10; round++) await exchange(connection);
      const passed = (await shapedBytes()).map((bytes, index) => bytes - first[index] >= 10 * CHUNK);
      assert.deepEqual(passed, [true, true]);
    });

    test('--shortcuts=false ends the shortcuts, and the connection goes on', async () => {
      const connection = await lab.c1.connect(near.clusterIP[4], 80);
      await speedUp(connection, lab.n1);
      await lab.n1.restartProxy({ flags: ['--shortcuts=false'] });
      await until('no packet takes the shortcut', async () => {
        const taken = await eventCount(lab.n1, 'shortcut_taken');
        for (let round = 0; round < 10; round++) await exchange(connection);
        for (let round = 0; round < 10; round++) await lab.c1.probe(near.clusterIP[4], 80);
        return (await eventCount(lab.n1, 'shortcut_taken')) === taken;
      });
    });
  });
}
