// A flow keeps its tuples in veer's table while conntrack has no entry for them, so NAT may give the same tuple
// to another flow. The two must stay apart.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { outcomeOf } from '../lab/index.js';
import { each } from '../support/concurrency.js';
import { chain } from '../support/parity/rules.js';
import {
  byHostTable,
  conntrack,
  EVERY_KIND,
  inLab,
  load,
  NEEDS_CONNTRACK,
  nft,
  whileAway,
} from '../support/firewall/host-table.js';
import { assertExchangeDropped } from '../support/agent/dropped.js';

const DELAYED_ACK = 250;

inLab("with another flow's tuple", { flavour: 'ptp' }, (it) => {
  test('a pod with no hook is not taken for the node', async () => {
    const { lab, n1, far } = it;
    // A bound socket gets no socket hook.
    const open = (host, sourcePort) =>
      each(EVERY_KIND, ([family, protocol]) =>
        host.connect(far.clusterIP[family], 80, { protocol, source: host.ip[family], sourcePort }),
      );
    const ports = { byTc: 4200, viaConntrack: 4201 };
    const nodeFlows = await open(n1, ports.byTc);
    await whileAway(n1, 'SIGTERM', async () => {
      const pod = await lab.addPod('twin', n1);
      await conntrack(n1, '--flush');
      nodeFlows.push(...(await open(n1, ports.viaConntrack)));
      const podFlows = (await each(Object.values(ports), (port) => open(pod, port))).flat();
      assert.deepEqual(
        podFlows.map(({ first }) => first.source ?? first),
        [...EVERY_KIND, ...EVERY_KIND].map(([family]) => pod.ip[family]),
      );
      for (const flow of [...podFlows, ...nodeFlows]) assert.deepEqual(await flow.check(), flow.first);

      // Without its entry, the pod's next segment is masqueraded too.
      await sleep(DELAYED_ACK);
      await conntrack(n1, `--delete --src ${pod.ip[4]}`);
      await conntrack(n1, `--delete --proto tcp --sport ${ports.byTc}`);
      for (const flow of podFlows) {
        const { protocol, source } = flow.options;
        if (protocol === 'tcp' && source === pod.ip[4]) assert.equal(await flow.check(), 'reset');
      }
      for (const flow of nodeFlows) assert.deepEqual(await flow.check(), flow.first);
    });
  });

  test("the node's direct flow to a former backend is not sent to the Service", async () => {
    const { lab, n1, b1, b2 } = it;
    const service = await lab.service('moving', { endpoints: [b1] });
    await load(n1, chain('output', NEEDS_CONNTRACK), chain('input', NEEDS_CONNTRACK));
    await lab.settled();
    const options = { protocol: 'udp', sourcePort: 4202 };
    await whileAway(n1, 'SIGTERM', async () => {
      assert.equal(outcomeOf(await n1.probe(service.clusterIP[4], 80, options)), 'b1');
    });
    await service.setEndpoints([b2]);
    await lab.settled();
    await conntrack(n1, `--delete --proto udp --sport ${options.sourcePort} --dst-nat`);
    assert.equal(outcomeOf(await n1.probe(b1.ip[4], 8080, options)), 'b1');
  });

  test("a banned client's flow does not become established through another flow's entry", async () => {
    const { n1, c1, ext, b1, far } = it;
    const banning = ['ct state established accept', 'ip saddr @banned counter drop', ...NEEDS_CONNTRACK];
    await load(n1, 'set banned { type ipv4_addr; }', chain('forward', banning));
    await n1.rulesRead();
    const flow = await ext.connect(n1.ip[4], far.nodePort, { protocol: 'udp' });
    await nft(n1, `add element inet host banned { ${ext.ip[4]} }`);
    await n1.rulesRead();
    assert.deepEqual(await flow.check(), flow.first);

    await conntrack(n1, `--delete --src ${ext.ip[4]}`);
    const { source, sourcePort } = flow.first;
    const direct = `--proto udp --src ${c1.ip[4]} --dst ${b1.ip[4]} --sport ${sourcePort} --dport 8080`;
    await conntrack(n1, `--create ${direct} --src-nat ${source} --status SEEN_REPLY,ASSURED --timeout 60`);
    await assertExchangeDropped(byHostTable(n1), flow);
  });
});
