// The tunnel's control plane: which nodes count as usable, at which MTU, and what is reported when one is not.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readConfig } from '../../dist/dataplane/config-map.js';
import { PeerMaps } from '../../dist/dataplane/peer-maps.js';
import { TunnelKind } from '../../dist/layout/layout.generated.js';
import { ruleCounter } from '../lab/drops.js';
import { startLab } from '../lab/index.js';
import { udpSocket } from '../lab/sockets.js';
import { VEER } from '../lab/tools.js';
import { until } from '../lab/wait.js';
import { entriesOf, withMaps } from '../support/agent/pins.js';

const PORT = 8337;
const TUNNEL = { type: 'NodePort', annotations: { 'veer.io/forwarding': 'tunnel' } };

let lab, n1, n2, n3, web;
before(async () => ({ n1, n2, n3 } = lab = await startLab()));
after(() => lab.close());

const peersOf = (node) => withMaps(node, (map) => new PeerMaps({ map }).all());
const peerAt = (node, address) => peersOf(node).find(({ key }) => key.address === address);
const configOf = (node) => withMaps(node, (map) => readConfig(map('config')));
const listens = async (node) => (await node.exec(['ss', '-Hlun', `sport = ${PORT}`])).stdout !== '';
const problemsOf = (node, reason) => node.metric('veer_tunnel_problems', { reason });
const json = async (node, ...args) => JSON.parse((await node.veer([...args, '-o', 'json'])).stdout);

const untilPeer = (node, other, what, holds) =>
  until(`${other.name} to be ${what} on ${node.name}`, () =>
    Object.values(other.ip).every((address) => holds(peerAt(node, address))),
  );
const untilUsable = (node, other, mtu = 1500) =>
  untilPeer(node, other, `usable at ${mtu}`, (peer) => peer.usableUntil > 0 && peer.mtu === mtu);

async function eventAbout({ name }, reason) {
  const matches = (event) => event.involvedObject.name === name && event.reason === reason;
  const find = async () => (await lab.api.list('v1', 'Event')).find(matches);
  return (await until(`a ${reason} Event about ${name}`, find, { interval: 250 })).message;
}

/** Adds input rules after one that admits established flows, and returns what removes them. */
async function filterInput(node, ...rules) {
  const chain = ['type filter hook input priority 0', 'ct state established accept', ...rules].join('; ');
  await node.exec(['nft', `table inet hellos { chain input { ${chain}; }; }`]);
  return () => node.exec(['nft', 'delete table inet hellos']);
}

test('nothing starts for Services that cannot use the tunnel', async () => {
  await lab.service('plain', { type: 'NodePort', endpoints: [lab.b1] });
  await lab.service('local', { ...TUNNEL, externalTrafficPolicy: 'Local', endpoints: [lab.b1] });
  await lab.settled();
  assert.equal(await n1.metric('veer_tunnel_services'), 0);
  assert.deepEqual([await listens(n1), peersOf(n1), configOf(n1).tunnelPort], [false, [], 0]);
});

test('a port in use is reported and left to its program, and the tunnel starts once it is free', async () => {
  const other = udpSocket(n3, 6, { source: n3.ip[6], sourcePort: PORT });
  try {
    web = await lab.service('web', { ...TUNNEL, endpoints: [lab.b1, n3] });
    assert.match(await eventAbout(n3, 'TunnelUnavailable'), /another program listens on UDP .*--tunnel-port/);
    assert.equal(configOf(n3).tunnelPort, 0);
    assert.equal(peerAt(n1, n3.ip[4]).usableUntil, 0);
    assert.match((await lab.ext.probe(n3.ip[4], web.nodePort)).backend, /^(b1|n3)$/);
  } finally {
    n3.release(other);
  }
  await untilUsable(n1, n3);
});

test('every node becomes usable, also one without backends, and each pair has its own token', async () => {
  for (const node of lab.nodes) {
    for (const other of lab.nodes) if (other !== node) await untilUsable(node, other);
    assert.equal(configOf(node).tunnelPort, PORT);
  }
  assert.deepEqual(peerAt(n1, n2.ip[4]).token, peerAt(n2, n1.ip[6]).token);
  assert.notDeepEqual(peerAt(n1, n2.ip[4]).token, peerAt(n1, n3.ip[4]).token);
  assert.equal(await n1.metric('veer_tunnel_peers', { state: 'usable' }), 4);
  assert.match((await n1.veer(['services', 'web'])).stdout, new RegExp(`\\*:${web.nodePort}\\(tunnel\\)`));
});

describe('a connection that returns directly', () => {
  let direct, connection, traced;
  before(async () => {
    const annotations = { 'veer.io/forwarding': 'direct', 'veer.io/drain-deadline': '1s' };
    direct = await lab.service('direct', { type: 'LoadBalancer', annotations, endpoints: [lab.b1] });
    await lab.settled();
    const tracers = [n1, n2].map((node) =>
      node.spawn([...VEER, 'trace', 'direct', '--count=1', `--pin-dir=${node.pinDir}`]),
    );
    await Promise.all(tracers.map((tracer) => tracer.logged(/Tracing\./)));
    connection = await lab.ext.connect(direct.loadBalancerIP[4], 80, { timeout: 10_000 });
    traced = (at, pattern) => tracers[at].logged(pattern);
  });

  test('shows in trace and flows at both ends, with no SNAT', async () => {
    const backend = `${lab.b1.ip[4]}:8080`;
    await traced(0, new RegExp(`to ${backend} by tunnel, direct return$`, 'm'));
    await traced(1, new RegExp(`to ${backend} by stack, from the tunnel, direct return$`, 'm'));
    const [[atEntry], atBackend] = await Promise.all([
      json(n1, 'flows', 'direct'),
      n2.veer(['flows', 'direct']),
    ]);
    assert.deepEqual(
      [atEntry.path, atEntry.snat ?? undefined, atEntry.tunnel],
      ['tunnel', undefined, { end: 'entry', peer: n2.ip[4], directReturn: true }],
    );
    assert.match(
      atBackend.stdout,
      new RegExp(`${backend} +<none> +established +stack,direct-from=${n1.ip[4]} `),
    );
  });

  test('is explained as it happened', async () => {
    const [backend] = (await json(n1, 'explain', `--from=${lab.ext.ip[4]}`, 'default/direct')).backends;
    assert.deepEqual(backend.tunnel, { forwarding: 'direct', peer: n2.ip[4] });
    assert.deepEqual([backend.sees.address, connection.first.source], [lab.ext.ip[4], lab.ext.ip[4]]);
  });

  test('is reset at its drain deadline', async () => {
    await direct.setEndpoints([]);
    await until('the silent client to be reset', () => connection.failure === 'reset');
    await direct.delete();
  });
});

describe('faults', { concurrency: true }, () => {
  test('a port that an input rule blocks ends the lease, and is reported until it is open', async () => {
    const open = await filterInput(n2, `udp dport ${PORT} drop`);
    await untilPeer(n1, n2, 'unusable', ({ usableUntil }) => usableUntil === 0);
    // n2's own hellos get out, but their answers are no replies to its firewall.
    await untilPeer(n2, n3, 'unusable', ({ usableUntil }) => usableUntil === 0);
    const cause = /Node n2 does not answer on UDP 192\.168\.50\.12:8337 and \[fd00:50::12\]:8337/;
    await n1.proxy.logged(cause);
    await until('the Event', async () =>
      (await lab.api.list('v1', 'Event')).some(
        ({ involvedObject, reason, message }) =>
          involvedObject.name === 'n1' && reason === 'TunnelPeerSilent' && cause.test(message),
      ),
    );
    const [doctor, status, explained] = await Promise.all([
      json(n1, 'doctor', '--skip=kernel'),
      n1.veer(['status']),
      n1.veer(['explain', `--from=${lab.ext.ip[4]}`, 'default/web']),
    ]);
    assert.match(explained.stdout, /the flow is masqueraded, because n2 does not answer/);
    const finding = doctor.findings.find(({ check }) => check === 'tunnel');
    assert.match(finding.problem, cause);
    assert.match(finding.fix, /open UDP port 8337/);
    assert.match(status.stdout, /^n2 +192\.168\.50\.12 +silent /m);
    assert.equal(await problemsOf(n1, 'TunnelPeerSilent'), 1);

    await open();
    await untilUsable(n1, n2);
    await until('the problem to end', async () => !(await problemsOf(n1, 'TunnelPeerSilent')));
  });

  test('a path that begins to drop long packets in silence gets its exact MTU, at both ends', async () => {
    const widen = await filterInput(n3, `udp dport ${PORT} meta length > 1371 drop`);
    await untilUsable(n1, n3, 1371);
    await untilUsable(n3, n1, 1371);
    await widen();
  });

  test('an endpoint on an unknown Node is reported on its Service', async () => {
    const endpoints = [{ address: '10.244.9.9', nodeName: 'n9' }];
    const stray = await lab.service('stray', { ...TUNNEL, ipFamilies: ['IPv4'], endpoints });
    assert.match(await eventAbout(stray, 'UnknownBackendNode'), /"n9" are masqueraded.*no such Node/);
    await stray.delete();
    await until('the problem to end', async () => !(await n1.metric('veer_problems')), { interval: 250 });
  });
});

test("a restart keeps every lease, the agent's own and those that others hold for its node", async () => {
  const leases = () => [peerAt(n1, n2.ip[4]), peerAt(n1, n2.ip[6]), peerAt(n2, n3.ip[4])];
  await until('the leases', () => leases().every(({ usableUntil }) => usableUntil > 0));
  const remove = await filterInput(n1, `udp dport ${PORT} @th,80,8 ${TunnelKind.ECHO} counter`);
  const restart = n2.proxy.stop().then(async () => {
    // Five rounds in each family take longer than a silence may.
    const echoes = ruleCounter(n1, 'inet hellos');
    await until('ten echoes', async () => (await echoes.read()) >= 10, { interval: 500 });
    await Promise.all([remove(), n2.restartProxy()]);
    await until('n2 to listen', () => listens(n2), { interval: 100 });
  });
  const lapses = [];
  const sampler = setInterval(() => lapses.push(...leases().filter((peer) => !peer?.usableUntil)), 50);
  await restart.finally(() => clearInterval(sampler));
  assert.deepEqual(lapses, []);
});

test("a Node's new address or identity reaches its peers, and one that is not local is reported", async () => {
  const { token } = peerAt(n1, n3.ip[4]);
  await lab.api.delete(n3.object);
  await until('n3 to be no peer', () => peersOf(n1).length === 2);
  await lab.api.create(n3.object);
  await untilUsable(n1, n3);
  assert.notDeepEqual(peerAt(n1, n3.ip[4]).token, token);

  const moved = '192.168.50.113';
  const addresses = [moved, n3.ip[6]].map((address) => ({ type: 'InternalIP', address }));
  await lab.api.patch(n3.object, { status: { addresses } }, 'status');
  await n3.proxy.logged(/192\.168\.50\.113 is on none of this machine's devices, so IPv4 flows are masq/);
  n3.sysctl('net.ipv4.conf.all.promote_secondaries', 1);
  await n3.configure(
    `address add ${moved}/24 dev ${n3.uplink}`,
    `address del ${n3.ip[4]}/24 dev ${n3.uplink}`,
  );
  await until('the new address to be usable', () => peerAt(n1, moved).usableUntil > 0);
  assert.equal(peerAt(n1, n3.ip[4]), undefined);
});

test('when no Service asks, the sockets close and the maps stay for open flows, also across a restart', async () => {
  await web.patch({ metadata: { annotations: { 'veer.io/forwarding': 'masquerade' } } });
  await until('the sockets to close', async () => !(await listens(n1)));
  await n1.restartProxy();
  assert.equal(await listens(n1), false);
  assert.equal(configOf(n1).tunnelPort, PORT);
  assert.equal(peersOf(n1).length, 4);
  assert.equal(withMaps(n1, (map) => entriesOf(map('peer_addresses'))).length, 4);
});
