// veer's own nftables table, which keeps conntrack and NAT switched on.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { test } from 'node:test';
import { addOwnTable, removeOwnTable } from '../../dist/node/firewall/own-table.js';
import { outcomeOf } from '../lab/client.js';
import { Host } from '../lab/host.js';
import { until } from '../lab/wait.js';

const CLIENT = { 4: '192.0.2.2', 6: '2001:db8::2' };
const NODE = { 4: '192.0.2.1', 6: '2001:db8::1' };

async function startHost(t, name) {
  const host = await new Host(name).create();
  t.after(() => host.destroy());
  return host;
}

const ruleset = async (host) => (await host.exec(['nft', 'list', 'ruleset'])).stdout;

test('a conntrack entry with DNAT translates only while the table is there', async (t) => {
  const [node, client] = [await startHost(t, 'node'), await startHost(t, 'client')];
  const addresses = (ip) => [`addr add ${ip[4]}/24 dev eth0`, `addr add ${ip[6]}/64 dev eth0`];
  await node.configure('link add eth0 up type veth peer eth0 netns client', addresses(NODE));
  await client.configure('link set eth0 up', addresses(CLIENT));
  await node.serve(80, { name: 'untranslated', addresses: Object.values(NODE) });
  await node.serve(8080, { name: 'translated', addresses: Object.values(NODE) });

  let sourcePort = 20_000;
  async function reached() {
    const outcomes = [];
    for (const family of [4, 6]) {
      sourcePort++;
      const tuple = `-p udp -s ${CLIENT[family]} -d ${NODE[family]} --sport ${sourcePort} --dport 80`;
      const target = family === 4 ? NODE[4] : `[${NODE[6]}]`;
      await node.exec(`conntrack -I ${tuple} --timeout 60 --dst-nat ${target}:8080`.split(' '));
      outcomes.push(outcomeOf(await client.probe(NODE[family], 80, { protocol: 'udp', sourcePort })));
    }
    return outcomes;
  }

  assert.deepEqual(await reached(), ['untranslated', 'untranslated']);
  await node.within(addOwnTable);
  assert.deepEqual(await reached(), ['translated', 'translated']);
  await node.within(addOwnTable);
  assert.deepEqual(await reached(), ['translated', 'translated']);
  await node.within(removeOwnTable);
  assert.deepEqual(await reached(), ['untranslated', 'untranslated']);
});

test("the table suits the administrator's tools, and can be added and removed twice", async (t) => {
  const node = await startHost(t, 'node');
  await node.within(addOwnTable);
  const listed = await ruleset(node);
  assert.match(listed, /^table inet veer \{\n\tcomment "Keeps conntrack and NAT on/);
  for (const tool of ['iptables-nft-save', 'ip6tables-nft-save']) {
    const { stdout, stderr } = await node.exec([tool]);
    assert.equal(stdout + stderr, '');
  }

  await node.exec(['nft', '-f', '-'], { input: `flush ruleset\n${listed}` });
  assert.equal(await ruleset(node), listed);
  await node.exec(['nft', 'flush table inet veer']);
  await node.within(addOwnTable);
  await node.within(addOwnTable);
  assert.equal(await ruleset(node), listed);

  await node.exec(['nft', 'add table ip veer']);
  await node.within(removeOwnTable);
  await node.within(removeOwnTable);
  assert.equal(await ruleset(node), 'table ip veer {\n}\n');
});

test('a refusal by the kernel is an error', async (t) => {
  const node = await startHost(t, 'node');
  const owner = node.within(() => spawn('nft', ['--interactive']));
  t.after(() => owner.kill('SIGKILL'));
  owner.stdin.write('add table inet veer { flags owner; }\n');
  await until('the table is taken', async () => (await ruleset(node)).includes('flags owner'));
  await assert.rejects(node.within(addOwnTable), { code: 'EPERM' });
  await assert.rejects(node.within(removeOwnTable), { code: 'EPERM' });
});
