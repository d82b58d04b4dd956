// The check behind "dropped" must fail when a probe is silent for any other reason than the expected one.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { assertPaths, droppedByRules, droppedByVeer, startLab } from '../lab/index.js';

const NOT_COUNTED = /silent, but not dropped where expected/;

describe('a dropped path', { concurrency: true }, () => {
  let lab;
  before(async () => {
    lab = await startLab({ nodeCount: 2, proxy: 'none' });
    await lab.useProxy('veer', { nodes: [lab.n1] });
  });
  after(() => lab?.close());

  async function localPathTo(name, backend) {
    const service = await lab.service(name, { endpoints: [backend], internalTrafficPolicy: 'Local' });
    await lab.settled();
    const droppedBy = droppedByVeer(lab.n1, 'no_local_backend');
    return { from: lab.c1, to: service.clusterIP, port: 80, reaches: 'dropped', droppedBy, service };
  }

  /** Has b1 drop what comes to a port, and count the packets that match `counted`. */
  async function pathToRule(port, counted) {
    const table = `inet port${port}`;
    const rules = `th dport ${port} ${counted} counter; th dport ${port} drop;`;
    await lab.b1.exec([
      'nft',
      `table ${table} { chain in { type filter hook input priority 0; ${rules} }; }`,
    ]);
    return {
      from: lab.c2,
      to: lab.b1.ip,
      port,
      reaches: 'dropped',
      droppedBy: droppedByRules(lab.b1, table),
    };
  }

  test('passes when veer or a rule counts every probe', async () => {
    assert.equal(await assertPaths([await localPathTo('remote', lab.b1), await pathToRule(81, '')]), 8);
  });

  test('fails when the probe is answered', async () => {
    await assert.rejects(assertPaths([await localPathTo('local', lab.a1)]), /a1, wanted dropped/);
  });

  test('fails when veer drops it for another reason', async () => {
    const path = await localPathTo('reason', lab.b1);
    await assert.rejects(
      assertPaths([{ ...path, droppedBy: droppedByVeer(lab.n1, 'source_range') }]),
      NOT_COUNTED,
    );
  });

  test("fails when the drops are another Service's", async () => {
    const [path, { service }] = [await localPathTo('one', lab.b1), await localPathTo('other', lab.b1)];
    await assert.rejects(assertPaths([{ ...path, service }]), NOT_COUNTED);
  });

  test('fails when the rule counts only some of the silent probes', async () => {
    const path = await pathToRule(82, 'meta l4proto udp');
    await assert.rejects(assertPaths([path]), /2 packets were counted for 4 silent probes/);
  });
});
