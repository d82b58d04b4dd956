// The interface that parity behaviours are written against.
import assert from 'node:assert/strict';
import { assertDropped, droppedByRulesOrVeer } from '../../lab/drops.js';
import { droppedByRules, droppedByVeer, outcomeOf } from '../../lab/index.js';
import { iptables, PATIENCE } from './cluster.js';
import { combinations, each, range } from '../concurrency.js';
import { MODES } from './modes.js';
import { frontendsOf, pathsTo } from './targets.js';

export const PROTOCOLS = ['tcp', 'udp'];
/** Probes per backend. With this many, an even choice misses a backend less than once in 10^10 tries. */
const MOST_PROBES = 25;

let names = 0;

/**
 * One entry of the suite. Behaviours run concurrently by default. The options are:
 *
 * - `alone`: run by itself, because the behaviour changes or counts something that the others share.
 * - `restart(lab)`: the options to restart n1's proxy with. Such a behaviour also runs by itself.
 * - `when(setting)`: whether the behaviour applies to this proxy, flavour, mode and families.
 * - `tags`: what test/parity/selection.js selects it by.
 */
export const behaviour = (name, run, options) => ({ name, run, ...options });

/** For behaviours where kube-proxy has no such feature or leaves the outcome to chance. */
export const underVeer = ({ proxy }) => proxy === 'veer';

/** What a behaviour works with while it runs. */
export class Trial {
  /** The deliberate differences that the behaviour met. */
  differences = new Set();
  #undo = [];
  #services = [];

  constructor(cluster) {
    this.cluster = cluster;
    this.lab = cluster.lab;
    this.setting = cluster.setting;
    this.settled = cluster.settled;
    this.bypass = underVeer(this.setting) ? MODES[this.setting.mode].bypass : undefined;
  }

  /** The expectation for the proxy under test. `name` is a row of docs/differences.md. */
  differs(name, { veer, kubeProxy }) {
    this.differences.add(name);
    return underVeer(this.setting) ? veer : kubeProxy;
  }

  /** The expectation that a node's proxy drops a flow. kube-proxy's rules have no counters, so only veer's are checked. */
  droppedByProxy(reason, node = this.lab.n1) {
    return underVeer(this.setting) ? droppedByVeer(node, reason) : { counters: () => [] };
  }

  after(action) {
    this.#undo.push(action);
  }

  async finish() {
    for (const action of this.#undo.toReversed()) await action();
    const remove = (service) =>
      service.delete().catch((error) => assert.equal(error.status, 404, error.message));
    await each(this.#services, remove);
  }

  /** A LoadBalancer Service, unless `type` says otherwise, with its frontends on n1 as `at`. `keep` outlives the trial. */
  async service(endpoints, { name = 'svc', keep = false, ...options } = {}) {
    const fields = { type: 'LoadBalancer', endpoints, ...options };
    const service = await this.lab.service(`${name}-${++names}`, fields);
    if (!keep) this.#services.push(service);
    return Object.defineProperty(service, 'at', { get: () => frontendsOf(service, this.lab.n1) });
  }

  /** Like `service`, once every proxy serves it. */
  async served(endpoints, options) {
    const service = await this.service(endpoints, options);
    await this.settled();
    return service;
  }

  async move(service, endpoints, ports) {
    await service.setEndpoints(endpoints, ports);
    await this.settled();
  }

  async change(service, patch) {
    await service.patch(patch);
    await this.settled();
  }

  /** A pod, once the proxy serves it. */
  async pod(node, options) {
    const pod = await this.lab.addPod(`pod${++names}`, node, options);
    this.after(() => pod.remove());
    await Promise.all([this.settled(), node.hooked(pod)]);
    return pod;
  }

  async host() {
    const host = await this.lab.addHost(`host${++names}`);
    this.after(() => host.destroy());
    return host;
  }

  async serve(host, port, options) {
    const server = await host.serve(port, options);
    this.after(server.close);
    return server;
  }

  sysctl(host, key, value) {
    const before = host.sysctl(key);
    host.sysctl(key, value);
    this.after(() => host.sysctl(key, before));
  }

  /** Adds addresses, routes or rules in each family. `describe(family)` gives "route 10.0.0.1 via ..." and the like. */
  async add(host, describe) {
    for (const family of this.lab.families) {
      const lines = [describe(family)].flat();
      const run = (verb) =>
        host.exec(['ip', `-${family}`, '-batch', '-'], {
          input: lines.map((line) => `${line.replace(' ', ` ${verb} `)}\n`).join(''),
        });
      await run('add');
      this.after(() => run('delete'));
    }
    await host.addressesReady();
  }

  /**
   * Adds an nftables table for both families. The result has `count(name)` for a named counter, `remove()`, and
   * `dropped`: the expectation that one of its rules that say `counter` drops a flow. With `veerMayDrop`, veer's own
   * `firewall` drops count too, as they always do on a node whose programs cannot use conntrack.
   */
  async firewall(host, body, { veerMayDrop = this.setting.mode === 'no-conntrack' } = {}) {
    const table = `trial${++names}`;
    const nft = (input) => host.exec(['nft', '-f', '-'], { input });
    const change = (input) => nft(input).then(() => host.rulesRead?.());
    const remove = () => change(`table inet ${table}\ndelete table inet ${table}\n`);
    await change(`table inet ${table} {\n${body}\n}\n`);
    this.after(remove);
    const count = async (name) =>
      Number((await nft(`list counter inet ${table} ${name}\n`)).stdout.match(/packets (\d+)/)[1]);
    const dropper = veerMayDrop && host.proxyKind === 'veer' ? droppedByRulesOrVeer : droppedByRules;
    return { count, remove, dropped: dropper(host, `inet ${table}`) };
  }

  /** Keeps the CNI from masquerading what matches `match(family)`, a list of iptables arguments. */
  async exempt(node, match) {
    for (const family of this.lab.families) {
      const run = (verb) =>
        node.exec([iptables(family), '-t', 'nat', verb, 'POSTROUTING', ...match(family), '-j', 'ACCEPT']);
      await run('-I');
      this.after(() => run('-D'));
    }
  }

  /**
   * New flows from a client, in every family and protocol, end as `wanted`: exactly these backends, a failure such as
   * 'refused', or a dropper of test/lab/drops.js, which must count each of the flows.
   * A client is a host, or `{ name, host, ip }` for one of its other addresses. `source` is whom a backend sees:
   * a host, a client, a target, or a function from the backend's name to one. A node stands for any of its addresses.
   */
  expect(client, target, wanted, options = {}) {
    const { families = this.lab.families, protocols = PROTOCOLS, ...rest } = options;
    return each(combinations(families, protocols), ([family, protocol]) =>
      this.#expectOne({ client, target, family, protocol }, wanted, rest),
    );
  }

  /** `expect` for each path through n1 to the Service. */
  expectEverywhere(service, wanted, options) {
    return each(pathsTo(this.lab, service), ([client, target]) =>
      this.expect(client, target, wanted, options),
    );
  }

  /**
   * Opens a flow for each path, family and protocol. Each has a `label`, and is closed after the trial.
   * Half of them come right behind a probe, whose verdict they may begin under. The others go through the stack.
   */
  hold(paths, { families = this.lab.families, protocols = PROTOCOLS, ...options } = {}) {
    return each(combinations(paths, families, protocols), async ([path, family, protocol]) => {
      const [client, target] = path;
      const { cluster } = this;
      const follows = (paths.indexOf(path) + Number(family === 6) + PROTOCOLS.indexOf(protocol)) % 2 === 0;
      // An extra probe would disturb a caller that chooses the source port or expects silence.
      if (follows && !options.sourcePort && !options.timeout)
        await cluster.probe(client, target.ip[family], target.port, { protocol, slow: true, ...options });
      const sourcePort = follows ? cluster.cacheablePort(client) : cluster.freshPort(client);
      const all = { protocol, sourcePort, timeout: PATIENCE, ...options };
      const flow = await client.connect(target.ip[family], target.port, all);
      this.after(() => flow.close({ reset: true }));
      const label = describe({ client, target, family, protocol });
      return Object.assign(flow, { label, family, protocol, target });
    });
  }

  /** The next exchange of each held flow ends as `wanted`: a backend, a failure, a dropper, or a function of the flow. */
  expectHeld(flows, wanted, options) {
    return each(flows, async (flow) => {
      const expected = typeof wanted === 'function' ? wanted(flow) : wanted;
      if (isDropper(expected)) {
        const check = () => flow.check({ timeout: this.cluster.silence, ...options });
        return assertFlowDropped(flow.label, expected, flow, check);
      }
      const name = nameOf(expected);
      const result = await flow.check({ timeout: PATIENCE, ...options });
      assert.ok(outcomeOf(result) === name, `${flow.label}: ${outcomeOf(result)}, wanted ${name}`);
      if (result.backend) checkPeer(flow.label, result, flow.target, flow.family);
    });
  }

  async #expectOne(flow, wanted, { source, backendPort, count = 3, ...options }) {
    const { client, target, family, protocol } = flow;
    const label = describe(flow) + (options.size ? `, ${options.size} bytes` : '');
    const probe = (more) =>
      this.cluster.probe(client.host ?? client, target.ip[family], target.port, {
        protocol,
        source: client.host && client.ip[family],
        ...more,
        ...options,
      });

    if (isDropper(wanted))
      return assertFlowDropped(label, wanted, flow, () =>
        probe({ slow: true, timeout: this.cluster.silence }),
      );
    if (typeof wanted === 'string') {
      const outcome = outcomeOf(await probe({ slow: protocol === 'tcp' }));
      return assert.ok(outcome === wanted, `${label}: ${outcome}, wanted ${wanted}`);
    }

    const backends = wanted.map(nameOf);
    const missing = new Set(backends);
    // The probes share one turn of the limiter. Otherwise a cached verdict would expire while the next probe queues.
    await this.cluster.inTurn(async () => {
      for (const tried of range(Math.max(count, MOST_PROBES * backends.length))) {
        if (tried >= count && missing.size === 0) break;
        const result = await probe({ slow: true });
        assert.ok(backends.includes(result.backend), `${label}: ${outcomeOf(result)}, wanted ${backends}`);
        missing.delete(result.backend);
        checkPeer(label, result, target, family);
        if (backendPort)
          assert.equal(result.backendPort, backendPort, `${label}: port ${result.backendPort}`);
        if (source) await this.#checkSource(label, result, source, family);
      }
    });
    assert.ok(missing.size === 0, `${label}: never reached ${[...missing]}`);
  }

  async #checkSource(label, result, source, family) {
    const wanted = typeof source === 'function' ? source(result.backend) : source;
    const matches = wanted.uplink
      ? (await this.cluster.nodesWith(result.source)).includes(wanted.name)
      : result.source === wanted.ip[family];
    assert.ok(matches, `${label}: ${result.backend} saw ${result.source}, wanted ${wanted.name}`);
  }
}

const nameOf = (backend) => backend.name ?? backend;

function isDropper(wanted) {
  assert.notEqual(wanted, 'dropped', 'silence does not prove a drop; name the dropper');
  return Boolean(wanted.counters);
}

const assertFlowDropped = (label, dropper, { family, protocol, target }, probe) =>
  assertDropped(label, dropper, { family, protocol, service: target.service }, probe);

const describe = ({ client, target, family, protocol }) =>
  `${client.name} to ${target.name} (${protocol} ${target.ip[family]} port ${target.port})`;

function checkPeer(label, { peer, peerPort }, target, family) {
  const wanted = [target.ip[family].replace(/^::ffff:/, ''), target.port];
  assert.deepEqual([peer, peerPort], wanted, `${label}: the client's peer is ${peer} port ${peerPort}`);
}
