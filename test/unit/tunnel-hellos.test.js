// The hellos between agents, on a simulated path and clock, and the reports that follow from them.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { Demand } from '../../dist/agent/tunnel/demand.js';
import { Greeting } from '../../dist/agent/tunnel/greeting.js';
import { Review } from '../../dist/agent/tunnel/review.js';
import { decodeHello, encodeHello } from '../../dist/agent/tunnel/sockets.js';
import { TunnelKind } from '../../dist/layout/layout.generated.js';

const SHORTEST = 46;
const START = 1_000_000;

/** `peer` is what is at the other end: an 'agent', only its 'programs', or 'nothing'. */
class Path {
  now = START;
  peer = 'agent';
  mtu = 1500;
  routeMtu = 1500;
  loses = () => false;
  sent = 0;
  /** Every value that the map would have held. */
  mtus = new Set();
  leases = new Set();

  constructor({ usableUntil = 0, known = 0, hasBackends = true, ...fields } = {}) {
    Object.assign(this, fields);
    this.greeting = new Greeting(usableUntil, known, this.now + 500);
    this.greeting.setHasBackends(hasBackends, this.now);
  }

  run(ms) {
    const { greeting } = this;
    const end = this.now + ms;
    for (let due; (due = Math.max(this.now, greeting.dueAt(this.now, 1000))) <= end;) {
      const { id, lengths } = greeting.nextRound((this.now = due), () => this.routeMtu);
      for (const length of lengths.map((each) => Math.max(each, SHORTEST))) {
        const isLost = this.loses(this.sent++) || length > this.mtu || this.peer === 'nothing';
        if (!isLost) greeting.answered(this.now, id, length, this.peer === 'programs');
      }
      this.mtus.add(greeting.mtu.value);
      this.leases.add(greeting.usableUntil);
    }
    this.now = end;
    return greeting.state(end);
  }
}

describe('a lease', () => {
  test('begins soon after the other agent begins to listen', () => {
    const path = new Path({ peer: 'nothing' });
    assert.equal(path.run(50), 'pending');
    path.peer = 'agent';
    assert.equal(path.run(50), 'usable');
  });

  test('costs a hello a second and a write a minute, and always outlasts a restart', () => {
    const path = new Path();
    for (let second = 0; second < 600; second++) {
      path.run(1000);
      assert.ok(path.greeting.usableUntil - path.now / 1000 >= 239);
    }
    assert.ok(path.sent < 610, `${path.sent} hellos`);
    assert.equal(path.leases.size, 11);
  });

  test('survives two seconds of silence but not five, and returns with the peer', () => {
    const path = new Path();
    const silence = (ms) => ((path.peer = 'nothing'), path.run(ms));
    const answers = (ms) => ((path.peer = 'agent'), path.run(ms));
    assert.deepEqual(
      [answers(5000), silence(2500), answers(5000), silence(4500), silence(600_000), answers(1000)],
      ['usable', 'usable', 'usable', 'silent', 'silent', 'usable'],
    );
    path.run(5000);
    assert.deepEqual([...path.mtus], [0, 1500]);
  });

  test("is not ended by a stall of this agent's own", () => {
    const { greeting } = new Path({ usableUntil: START / 1000 + 100, known: 1500 });
    greeting.nextRound(START, () => 1500);
    greeting.nextRound(START + 20_000, () => 1500);
    assert.equal(greeting.state(START + 20_000), 'usable');
  });

  test('is kept by echoes, but never begun by them', () => {
    assert.equal(new Path({ peer: 'programs', usableUntil: START / 1000 + 10 }).run(900_000), 'usable');
    assert.equal(new Path({ peer: 'programs' }).run(10_000), 'silent');
  });

  test('is not begun by an answer to no recent hello', () => {
    const { greeting } = new Path();
    const { id } = greeting.nextRound(START, () => 1500);
    for (const offset of [1, 65_536 - 100]) greeting.answered(START, (id + offset) % 65_536, SHORTEST, false);
    assert.equal(greeting.state(START), 'pending');
  });

  test('of a node without backends takes a hello a minute, answered or not', () => {
    for (const [peer, state] of [
      ['agent', 'usable'],
      ['nothing', 'silent'],
    ]) {
      const path = new Path({ hasBackends: false, peer });
      assert.equal(path.run(3_600_000), state);
      assert.ok(path.sent < 80, `${path.sent} hellos`);
    }
  });
});

describe('the MTU', () => {
  for (const [routeMtu, mtu] of [
    [1500, 1500],
    [1500, 1499],
    [1500, 1280],
    [1500, 576],
    [9001, 1500],
    [65_535, 1437],
  ]) {
    test(`of ${mtu} behind a route of ${routeMtu} is found in two seconds, with no guess on the way`, () => {
      const path = new Path({ routeMtu, mtu });
      path.run(2000);
      assert.deepEqual([...path.mtus], [0, mtu]);
    });
  }

  test('follows a path that shrinks within four seconds, and one that grows within 35', () => {
    const path = new Path();
    for (const [mtu, ms] of [
      [1500, 5000],
      [1400, 4000],
      [1450, 35_000],
      [1300, 4000],
      [1500, 35_000],
    ]) {
      path.mtu = mtu;
      assert.deepEqual([path.run(ms), path.greeting.mtu.value], ['usable', mtu]);
    }
    assert.ok(!path.leases.has(0));
  });

  test('is not lowered by the loss of any one hello', () => {
    for (const mtu of [1500, 1400]) {
      for (let lost = 0; lost < 60; lost++) {
        const path = new Path({ mtu, loses: (index) => index === lost });
        path.run(10_000);
        assert.deepEqual([...path.mtus], [0, mtu], `without hello ${lost}`);
      }
    }
  });

  test('is taken from the hellos of a peer that this node seldom greets', () => {
    const told = (hasBackends) => {
      const { greeting } = new Path({ hasBackends, known: 1500 });
      greeting.greeted(START, 1400);
      return greeting.mtu.value;
    };
    assert.deepEqual([told(false), told(true)], [1400, 1500]);
  });
});

test('a hello is read back, and other datagrams are not read', () => {
  const hello = { kind: TunnelKind.HELLO, id: 65_535, token: '0123456789abcdef', length: 1500, mtu: 1400 };
  const datagram = encodeHello(hello, 28);
  assert.deepEqual([datagram.length, decodeHello(datagram, 28)], [1472, hello]);
  const request = encodeHello({ ...hello, kind: TunnelKind.REQUEST }, 28);
  for (const bad of [Buffer.alloc(0), datagram.subarray(0, 17), Buffer.alloc(100, 6), request])
    assert.equal(decodeHello(bad, 28), undefined);
});

const planOn = (nodes, algorithm = 'random') => ({
  ports: [
    {
      forwarding: 'tunnel',
      family: 'IPv4',
      balancing: { algorithm },
      cluster: nodes.map((nodeName) => ({ local: nodeName === 'here', endpoint: { nodeName } })),
    },
  ],
});

test('a node is wanted from its first backend to its last, whichever Services they belong to', () => {
  const changes = [];
  const demand = new Demand((name, family) =>
    changes.push(`${demand.hosts[family].has(name) ? '+' : '-'}${name}`),
  );
  demand.follow('one', planOn(['here', 'a'], 'maglev'));
  demand.follow('two', planOn(['a', 'b']));
  assert.equal(demand.usesMaglev, true);
  demand.follow('two', planOn(['b', 'c']));
  demand.follow('one', undefined);
  assert.deepEqual([changes, demand.usesMaglev], [['+a', '+b', '+c', '-a'], false]);
  demand.follow('two', undefined);
  assert.deepEqual([demand.bytes, demand.requests.size], [0, 0]);
});

describe('the reports', () => {
  const LISTED = { compiled: { whyUnreachable: () => undefined }, failures: new Map(), startedAt: 0 };
  const silent = (node, fields) => ({
    node,
    address: `192.0.2.${node.charCodeAt(0)}`,
    state: 'silent',
    hasBackends: true,
    ...fields,
  });

  /** Runs a review each second, and returns what was reported. */
  function reviews(seconds, { peers = () => [], session = LISTED, fallbacks = () => 0, nodes = ['a'] }) {
    const reports = [];
    const demand = new Demand(() => {});
    demand.follow('default/web', planOn(nodes));
    let second = 0;
    const review = new Review({
      port: 8337,
      fallbacks: () => BigInt(fallbacks(second)),
      onProblem: ({ problem, fix }) => reports.push(`${problem}; ${fix}`),
      onServiceProblem: (service, message) => reports.push(`${service}: ${message}`),
    });
    for (; second < seconds; second++) review.run(demand, session, peers(second), second * 1000);
    return reports;
  }

  const table = {
    'a short silence': [{ peers: (second) => (second < 2 ? [silent('a')] : []) }],
    'a node that is still pending': [{ peers: () => [silent('a', { state: 'pending' })] }],
    'a node that comes and goes': [
      { peers: (second) => (second % 5 < 4 ? [silent('a')] : []) },
      /^Node a does not answer/,
    ],
    'many silent nodes': [
      { peers: () => [...'abcdefgh'].map((name) => silent(name)) },
      /^Nodes a, b, c, d, e and 3 more do not/,
    ],
    'an output rule': [
      { peers: () => [silent('a', { sendFailure: 'EPERM' })] },
      /refuses to send there \(EPERM\)/,
    ],
    'a Node list that never comes': [
      { session: { ...LISTED, compiled: undefined } },
      /cannot list the Nodes.*service account/,
    ],
    'an endpoint without a node': [{ nodes: [''] }, /^default\/web: endpoints without a nodeName/],
    'a few fallbacks': [{ fallbacks: (second) => Math.min(second, 3) * 100 }],
    'fallbacks that go on': [{ fallbacks: (second) => second }, /keep being masqueraded/],
    'fallbacks to a silent node': [
      { fallbacks: (second) => second, peers: () => [silent('a')] },
      /^Node a does not answer/,
    ],
  };
  for (const [name, [scene, expected]] of Object.entries(table)) {
    test(`${name}: ${expected ? 'one report' : 'none'}`, () => {
      const reports = reviews(30, scene);
      assert.equal(reports.length, expected ? 1 : 0, reports.join('\n'));
      if (expected) assert.match(reports[0], expected);
    });
  }
});
