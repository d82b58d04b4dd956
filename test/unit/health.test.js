// The agent's health, the servers that report it, and the Services' health-check node ports.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { text } from 'node:stream/consumers';
import { describe, test } from 'node:test';
import { HealthCheckPorts } from '../../dist/health/health-check-ports.js';
import { Metrics } from '../../dist/metrics/kube-proxy.js';
import { ProxyHealth } from '../../dist/health/proxy-health.js';
import { startServers } from '../../dist/health/servers.js';
import { recordingLog } from '../lab/recording-log.js';
import { until } from '../lab/wait.js';

// Not 127.0.0.1, where another test's client could take a port that this one has just freed.
const HOST = '127.10.2.56';
const OTHER_HOST = '127.10.2.57';
const WEB = { namespace: 'default', name: 'web' };

async function heldPort() {
  const server = createServer().listen(0, HOST).unref();
  await once(server, 'listening');
  return { port: server.address().port, release: () => once(server.close(), 'close') };
}

async function freePorts(count) {
  const held = await Promise.all(Array.from({ length: count }, heldPort));
  await Promise.all(held.map(({ release }) => release()));
  return held.map(({ port }) => port);
}

/** The response, or the error's code. */
function get(port, path = '/', host = HOST) {
  const headers = { connection: 'close' };
  return fetch(`http://${host}:${port}${path}`, { headers }).catch((error) => error.cause.code);
}

function answered(port, path, host) {
  return until(`port ${port}`, async () => {
    const response = await get(port, path, host);
    return response instanceof Response && response;
  });
}

describe('ProxyHealth', () => {
  function programmed() {
    const clock = { ms: 0 };
    const health = new ProxyHealth(() => clock.ms);
    health.setNode({ leaving: false });
    health.synced();
    return { health, clock };
  }
  const statuses = (health) => [health.healthz().status, health.livez().status];
  const reason = (health) => JSON.parse(health.healthz().body).reason;

  test('is alive but not ready while the first lists are awaited, however long', () => {
    let now = 0;
    const health = new ProxyHealth(() => now);
    health.queued();
    now = 3_600_000;
    assert.deepEqual(statuses(health), [503, 200]);
    assert.match(reason(health), /not been programmed.*Node has not been found/);
  });

  test('a reason for not being ready, or a leaving Node, fails only /healthz', () => {
    const { health } = programmed();
    health.setNotReadyReason('hooks', 'eth0 has no hook');
    assert.deepEqual([...statuses(health), reason(health)], [503, 200, 'eth0 has no hook']);
    health.setNotReadyReason('hooks', undefined);
    assert.deepEqual([...statuses(health), reason(health)], [200, 200, undefined]);
    health.setNode({ leaving: true });
    assert.deepEqual(statuses(health), [503, 200]);
  });

  test('idling is healthy, and a change that waits a minute is not', () => {
    const { health, clock } = programmed();
    clock.ms = 1e9;
    health.queued();
    clock.ms += 59_999;
    health.queued();
    assert.deepEqual(statuses(health), [200, 200]);
    clock.ms += 1;
    assert.deepEqual(statuses(health), [503, 503]);
    health.synced();
    assert.deepEqual(statuses(health), [200, 200]);
  });
});

describe('the two servers', () => {
  function start(healthzPort, metricsPort, bindAddressHardFail, log = recordingLog()) {
    const settings = {
      healthzBindAddress: { host: HOST, port: healthzPort },
      metricsBindAddress: metricsPort && { host: HOST, port: metricsPort },
      bindAddressHardFail,
      configz: {},
    };
    return startServers({ settings, health: new ProxyHealth(), metrics: new Metrics(log), log, retryMs: 10 });
  }

  test('a taken port is reported once and bound when it comes free', async (t) => {
    const [held, log] = [await heldPort(), recordingLog()];
    const servers = await start(held.port, undefined, false, log);
    t.after(servers.close);
    await held.release();
    assert.equal((await answered(held.port, '/livez?verbose')).status, 200);
    assert.equal(log.warnings.length, 1);
    assert.match(log.warnings[0], /EADDRINUSE.*kube-proxy.*--healthz-bind-address/);
  });

  test('bindAddressHardFail makes it fatal, and leaves nothing open', async () => {
    const held = await heldPort();
    const [free] = await freePorts(1);
    await assert.rejects(start(free, held.port, true), { name: 'OperatorError', message: /--metrics-bind/ });
    assert.equal(await get(free), 'ECONNREFUSED');
  });

  test('a bare probe is answered and counted, and garbage harms nothing', async (t) => {
    const [healthz, metrics] = await freePorts(2);
    t.after((await start(healthz, metrics, true)).close);
    const send = (bytes) => {
      const socket = connect(healthz, HOST);
      socket.write(bytes);
      return text(socket);
    };
    assert.match(await send('\0nonsense\r\n\r\n'), /^HTTP\/1.1 400/);
    assert.match(await send('GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n'), /^HTTP\/1.1 503/);
    assert.match(
      await (await get(metrics, '/metrics')).text(),
      /^kubeproxy_proxy_healthz_total{code="503"} 1$/m,
    );
  });
});

describe('health-check node ports', () => {
  function open(t) {
    const [health, failures] = [{ healthy: true }, []];
    const onBindFailure = (service, message) => failures.push([service, message]);
    const ports = new HealthCheckPorts({ health, onBindFailure, retryMs: 10 });
    ports.setAddresses([HOST]);
    t.after(() => ports.close());
    return { ports, health, failures };
  }

  test("follow the endpoints, the agent's health, the port and the Service", async (t) => {
    const { ports, health } = open(t);
    const [first, second] = await freePorts(2);
    ports.set(WEB, { port: first, localEndpoints: 0 });
    assert.equal((await answered(first)).status, 503);
    ports.set(WEB, { port: first, localEndpoints: 2 });
    assert.equal((await get(first, '/any/path')).status, 200);
    health.healthy = false;
    assert.equal((await get(first)).status, 503);
    ports.set(WEB, { port: second, localEndpoints: 2 });
    await answered(second);
    ports.set(WEB, undefined);
    assert.deepEqual([await get(first), await get(second)], ['ECONNREFUSED', 'ECONNREFUSED']);
  });

  test('a port that passes to another Service outlives its first owner', async (t) => {
    const { ports, failures } = open(t);
    const [port] = await freePorts(1);
    ports.set(WEB, { port, localEndpoints: 0 });
    ports.set({ ...WEB, name: 'successor' }, { port, localEndpoints: 1 });
    ports.set(WEB, { port, localEndpoints: 3 });
    ports.remove(WEB);
    assert.equal((await (await answered(port)).json()).service.name, 'successor');
    assert.deepEqual(failures, []);
  });

  test('a port that is closed before it has bound does not stay open', async (t) => {
    const { ports } = open(t);
    const [port] = await freePorts(1);
    ports.set(WEB, { port, localEndpoints: 1 });
    ports.remove(WEB);
    assert.equal(await get(port), 'ECONNREFUSED');
  });

  test('move with the node-port addresses', async (t) => {
    const { ports } = open(t);
    const [port] = await freePorts(1);
    ports.set(WEB, { port, localEndpoints: 1 });
    await answered(port);
    assert.equal(await get(port, '/', OTHER_HOST), 'ECONNREFUSED');
    ports.setAddresses([OTHER_HOST]);
    await answered(port, '/', OTHER_HOST);
    assert.equal(await get(port), 'ECONNREFUSED');
  });

  test('a taken port is reported with its Service, and bound later', async (t) => {
    const { ports, failures } = open(t);
    const held = await heldPort();
    ports.set(WEB, { port: held.port, localEndpoints: 1 });
    await until('the failure', () => failures.length > 0);
    await held.release();
    assert.equal((await answered(held.port)).status, 200);
    assert.deepEqual(failures, [
      [WEB, `cannot listen for health checks on ${HOST}:${held.port} (EADDRINUSE); trying again`],
    ]);
  });
});
