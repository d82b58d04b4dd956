// What the commands and the metrics say of backends that answer, refuse and stay silent. It runs in watch.test.js's lab.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readCalledBackends } from '../../../dist/dataplane/evidence.js';
import { openPinned } from '../../../dist/dataplane/dataplane.js';
import { repeat, silence } from '../../lab/balancing.js';
import { untrackedFlows } from '../../lab/shortcuts.js';
import { until } from '../../lab/wait.js';

const PATIENCE = { timeout: 60_000, interval: 100 };
const SPARE_PORT = 8099;
const toSparePort = ['TCP', 'UDP'].map((protocol) => ({ port: 80, targetPort: SPARE_PORT, protocol }));

export function describeEvidence(labOf) {
  describe('evidence on backends', () => {
    let lab, n1, c1, services;
    const text = async (...args) => (await n1.veer(args, { check: false })).stdout;
    const json = async (...args) => JSON.parse(await text(...args, '-o', 'json'));

    /** The findings that name one of this file's Services, as "problem; fix". */
    async function findings() {
      const report = await json('doctor', '--skip=kernel,firewall,maps');
      assert.ok(!report.unchecked.some(({ check }) => check === 'backends'));
      return report.findings
        .filter(({ check, problem }) => check === 'backends' && problem.includes('default/seen-'))
        .map(({ severity, problem, fix }) => `${severity}: ${problem}; ${fix}`);
    }

    /** Straight from the pins, which is quicker than a command and does not sweep. */
    async function evidenceOn({ fullName }, address, protocol = 'TCP') {
      const pinned = openPinned(n1.pinDir);
      const called = await readCalledBackends(pinned).finally(() => pinned.close());
      return called.find(
        ({ servicePort: port, ...backend }) =>
          port.service === fullName && port.protocol === protocol && backend.address === address,
      )?.evidence;
    }

    before(async () => {
      lab = labOf();
      ({ n1, c1 } = lab);
      const create = (name, endpoints, ports) =>
        lab.service(`seen-${name}`, { type: 'NodePort', endpoints, ports });
      services = {
        half: await create('half', [lab.a1, lab.b1], toSparePort),
        closed: await create('closed', [lab.b2], toSparePort),
        near: await create('near', [lab.a1]),
        b1: await create('b1', [lab.b1]),
        b2: await create('b2', [lab.b2]),
      };
      await lab.settled();
    });
    after(() => Promise.all(Object.values(services).map((service) => service.delete())));

    test('every command names the backend that refuses half of the requests', async (t) => {
      const { half } = services;
      const bad = lab.b1.ip[4];
      const server = await lab.a1.serve(SPARE_PORT);
      t.after(() => server.close());
      const seen = { a1: 0, refused: 0 };
      while (seen.refused < 20 || seen.a1 === 0) {
        const result = await c1.probe(half.clusterIP[4], 80);
        assert.ok(result === 'refused' || result.backend === 'a1', result);
        seen[result.backend ?? result]++;
      }
      const sentence = 'refused 20 of its last 20 connections, the latest \\d+s ago';

      const explained = await text('explain', `--from=${c1.ip[4]}`, `${half.clusterIP[4]}:80`);
      assert.match(explained, /^Forwarded: .* one of 2 backends\. 1 of them is failing\.$/m);
      assert.match(explained, new RegExp(`^Failures +${bad}:${SPARE_PORT} ${sentence}\\.$`, 'm'));
      const listed = await text('services', half.name);
      assert.match(listed, new RegExp(`TCP +${bad}:.* failing +0 +20 +0 +0 +- +${sentence}$`, 'm'));
      assert.match(
        listed,
        new RegExp(`TCP +${lab.a1.ip[4]}:.* active +${seen.a1} +0 +0 +0 +[\\d.]+ms +answered `, 'm'),
      );
      const top = await text('top', '--count=1', '--interval=100ms');
      assert.match(top, new RegExp(`^default/seen-half .* ${seen.a1 + 20} +20$`, 'm'));
      assert.match(top, new RegExp(`^default/seen-half +${bad}:${SPARE_PORT}/TCP .* ${sentence}$`, 'm'));
      const port = (await json('services')).find(
        ({ service, refused }) => service === half.fullName && refused,
      );
      assert.deepEqual([port.refused, port.backendCounts.failing], [20, 1]);
      const [finding, ...others] = await findings();
      assert.deepEqual(others, []);
      assert.match(
        finding,
        new RegExp(
          `^warning: default/seen-half:80: ${bad}:\\d+ on n2 ${sentence}.*targetPort.*"kubectl veer probe --from ${c1.ip[4]} default/seen-half:80"`,
        ),
      );
      const metric = (name, host, more) =>
        n1.metric(`veer_backend_${name}`, {
          name: half.name,
          backend: `${host.ip[4]}:${SPARE_PORT}`,
          ...more,
        });
      assert.equal(await metric('handshakes_total', lab.b1, { result: 'refused' }), 20);
      assert.equal(await metric('handshakes_total', lab.a1, { result: 'answered' }), seen.a1);
      assert.ok((await metric('handshake_seconds_total', lab.a1)) > 0);
      assert.deepEqual([await metric('failing', lab.b1), await metric('failing', lab.a1)], [1, 0]);

      // A rolling update: the pod ends, and later another gets its address.
      await half.setEndpoints([lab.a1, { host: lab.b1, ready: false, serving: true, terminating: true }]);
      await lab.settled();
      assert.equal(await metric('failing', lab.b1), undefined);
      await half.setEndpoints([lab.a1, lab.b1]);
      await lab.settled();
      assert.equal(await evidenceOn(half, bad), undefined);
    });

    test('cached verdicts, XDP, conntrack and the node each count a handshake once', async (t) => {
      const { b1, closed } = services;
      const counts = async (service, host, family, protocol) => {
        const {
          answered = 0,
          refused = 0,
          unanswered = 0,
        } = (await evidenceOn(service, host.ip[family], protocol.toUpperCase())) ?? {};
        return [answered, refused, unanswered];
      };
      async function assertCounted(client, family, protocol, options) {
        for (const [service, host, gain] of [
          [b1, lab.b1, [1, 0, 0]],
          [closed, lab.b2, [0, 1, 0]],
        ]) {
          const earlier = await counts(service, host, family, protocol);
          const frontend =
            client === lab.ext ? [n1.ip[family], service.nodePort] : [service.clusterIP[family], 80];
          await client.probe(...frontend, { protocol, ...options });
          const gained = (await counts(service, host, family, protocol)).map(
            (count, index) => count - earlier[index],
          );
          assert.deepEqual(
            gained,
            gain,
            `${protocol} over IPv${family} from ${client.name} to ${service.name}`,
          );
        }
      }
      async function assertAllCounted(sourcePort) {
        for (const family of [4, 6]) {
          for (const protocol of ['tcp', 'udp']) {
            for (const client of [c1, lab.ext]) await assertCounted(client, family, protocol);
            // The socket hooks leave a bound socket to tc.
            await assertCounted(n1, family, protocol, { sourcePort: sourcePort++ });
          }
        }
      }
      await lab.b2.exec(['sysctl', '-qw', 'net.ipv4.icmp_ratelimit=0', 'net.ipv6.icmp.ratelimit=0']);
      await assertAllCounted(29_000);
      const untracked = untrackedFlows(n1);
      await until(
        'an untracked flow',
        async () => (await assertCounted(c1, 4, 'tcp'), untrackedFlows(n1) > untracked),
        { ...PATIENCE, interval: 1 },
      );

      const viaConntrack = () => n1.metric('veer_events_total', { event: 'conntrack_flow_opened' });
      const earlier = await viaConntrack();
      const rules =
        'table inet seen { chain forward { type filter hook forward priority 0; ct status dnat accept; ct state new drop; }; }';
      await n1.exec(['nft', '-f', '-'], { input: rules });
      t.after(() => n1.exec(['nft', 'delete', 'table', 'inet', 'seen']));
      await n1.rulesRead();
      await assertAllCounted(29_100);
      assert.ok((await viaConntrack()) >= earlier + 16);
      await closed.setEndpoints([]);
    });

    describe("the node's own TCP under socket hooks", () => {
      const NAMES = ['answered', 'refused', 'unanswered'];
      const FAMILIES = [4, 6];
      const event = (name) => n1.metric('veer_events_total', { event: name });
      const countsOf = (from) =>
        Object.fromEntries(NAMES.flatMap((name) => (from?.[name] ? [[name, from[name]]] : [])));

      const errorsIn = (all) => all.reduce((sum, { icmpErrors }) => sum + icmpErrors, 0);

      async function unreachablesReceived() {
        const { stdout } = await n1.exec(['nstat', '-aszj', 'IcmpInDestUnreachs', 'Icmp6InDestUnreachs']);
        return Object.values(JSON.parse(stdout).kernel).reduce((sum, count) => sum + count);
      }

      async function publish(t, name, backends) {
        const ports = [{ port: 80, targetPort: SPARE_PORT }];
        const made = await Promise.all(
          backends.map((host) => lab.service(`own-${name}-${host.name}`, { endpoints: [{ host }], ports })),
        );
        t.after(() => Promise.all(made.map((service) => service.delete())));
        await lab.settled();
        return made.flatMap((service, index) =>
          FAMILIES.map((family) => ({ service, family, address: backends[index].ip[family] })),
        );
      }
      const callAll = (targets, options) =>
        Promise.all(targets.map(({ service, family }) => n1.probe(service.clusterIP[family], 80, options)));
      const read = (targets) =>
        Promise.all(targets.map(({ service, address }) => evidenceOn(service, address)));
      const assertAll = async (targets, wanted) =>
        assert.deepEqual(
          (await read(targets)).map(countsOf),
          targets.map(() => wanted),
        );

      test('counts each result once, for a local pod, a remote pod, another node and itself', async (t) => {
        const hosts = [lab.a1, lab.b1, lab.n2, n1];
        const targets = await publish(t, 'tcp', hosts);
        const nft = (script) => Promise.all(hosts.map((host) => host.exec(['nft', script])));
        const onSyn = (action) =>
          nft(`flush chain inet own input; add rule inet own input tcp dport ${SPARE_PORT} ${action}`);
        const connected = await event('socket_connected');

        await callAll(targets);
        await assertAll(targets, { refused: 1 });

        const servers = await Promise.all(hosts.map((host) => host.serve(SPARE_PORT)));
        t.after(() => Promise.all(servers.map((server) => server.close())));
        await callAll(targets, { reset: true });
        await assertAll(targets, { answered: 1, refused: 1 });
        for (const { handshakeSeconds } of await read(targets))
          assert.ok(handshakeSeconds > 0 && handshakeSeconds < 2, `${handshakeSeconds} s`);

        await nft('add table inet own; add chain inet own input { type filter hook input priority 0; }');
        t.after(() => nft('delete table inet own'));
        await onSyn('reject with icmpx port-unreachable');
        const received = await unreachablesReceived();
        await callAll(targets);
        await assertAll(targets, { answered: 1, refused: 2 });
        // The kernel may repeat a SYN after the first error, and so draw a second.
        const errors = (await unreachablesReceived()) - received;
        assert.ok(errors >= targets.length);
        assert.equal(errorsIn(await read(targets)), errors);

        // One client gives up before it repeats its SYN. The other is answered after it was counted.
        await onSyn('drop');
        await callAll(targets, { timeout: 100 });
        const patient = callAll(targets, { timeout: PATIENCE.timeout });
        const isCounted = async () => (await read(targets)).every(({ unanswered }) => unanswered >= 2);
        await until('the silence to be counted', isCounted, PATIENCE);
        await onSyn('accept');
        for (const result of await patient) assert.ok(result.backend, result);
        await assertAll(targets, { answered: 1, refused: 2, unanswered: 2 });

        assert.equal((await event('socket_connected')) - connected, 5 * targets.length);
        const ports = (await json('services')).filter(({ service }) => service.includes('/own-tcp-'));
        assert.deepEqual(
          ports.map(countsOf),
          targets.map(() => ({ refused: 2, unanswered: 2 })),
        );
        assert.equal(errorsIn(ports), errors);
      });

      test('counts a connection that the CNI masquerades', async (t) => {
        const targets = await publish(t, 'masqueraded', [lab.b1]);
        await n1.exec([
          'nft',
          `add table inet own; add chain inet own out { type nat hook postrouting priority 99; }; add rule inet own out tcp dport ${SPARE_PORT} masquerade to :20000-20999`,
        ]);
        t.after(() => n1.exec(['nft', 'delete table inet own']));
        const connected = await event('socket_connected');
        await callAll(targets);
        await assertAll(targets, { refused: 1 });
        assert.equal((await event('socket_connected')) - connected, targets.length);
      });

      test('counts a SYN that never leaves, because its next hop is gone', async (t) => {
        const gone = { name: 'gone', ip: { 4: '198.18.0.9', 6: 'fd00:dead::9' }, node: lab.n2 };
        const targets = await publish(t, 'hop', [gone]);
        for (const { address } of targets) {
          await n1.exec(['ip', 'route', 'add', address, 'dev', n1.uplink]);
          t.after(() => n1.exec(['ip', 'route', 'delete', address]));
        }
        await callAll(targets, { timeout: PATIENCE.timeout });
        for (const { unanswered, icmpErrors } of await read(targets))
          assert.deepEqual([unanswered, icmpErrors > 0], [1, true]);
      });
    });

    test('doctor tells a silent backend from a silent node, and is content once they answer', async (t) => {
      const { near, b1, b2 } = services;
      async function fail(service, host) {
        await repeat(3, 3, () => c1.probe(service.clusterIP[4], 80, { timeout: 100 }));
        const isCounted = async () => (await evidenceOn(service, host.ip[4]))?.unanswered === 3;
        await until('the silence to be counted', isCounted, PATIENCE);
      }
      const call = (service) => repeat(3, 1, () => c1.probe(service.clusterIP[4], 80));
      const cures = [await silence(lab.b1)];
      const cure = () => Promise.all(cures.splice(0).map((each) => each()));
      t.after(cure);

      // One-way UDP, which nothing answers.
      await lab.a1.exec([
        'nft',
        'add table inet sink; add chain inet sink input { type filter hook input priority 0; }; add rule inet sink input udp dport 8080 drop',
      ]);
      cures.push(() => lab.a1.exec(['nft', 'delete table inet sink']));
      await repeat(5, 5, () => c1.probe(near.clusterIP[4], 80, { protocol: 'udp', timeout: 50 }));
      await fail(b1, lab.b1);
      const single = await findings();
      assert.equal(single.length, 1, single.join('\n'));
      assert.match(
        single[0],
        /seen-b1:80: \S+ on n2 did not answer 3 of its last \d+ .*NetworkPolicy.*kubectl veer probe/,
      );

      cures.push(await silence(lab.b2));
      await fail(b2, lab.b2);
      await call(near);
      const whole = await findings();
      assert.equal(whole.length, 1, whole.join('\n'));
      assert.match(
        whole[0],
        /^warning: no backend on n2 answers this node, .* of default\/seen-b1.*seen-b2.*kubectl veer probe .*seen-b2:80/,
      );

      await cure();
      await Promise.all([b1, b2].map(call));
      assert.deepEqual(await findings(), []);
    });
  });
}
