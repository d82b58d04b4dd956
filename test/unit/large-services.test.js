// One Service, however large, has a bounded cost: it is refused from its counts, or handled in linear time.
import assert from 'node:assert/strict';
import { hash } from 'node:crypto';
import { describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { DrainDeadlines } from '../../dist/agent/drain-deadlines.js';
import { Problems } from '../../dist/agent/problems.js';
import { Reconciler } from '../../dist/agent/reconciler.js';
import { compileService } from '../../dist/compile/compile.js';
import { FrontendClaims } from '../../dist/compile/frontend-claims.js';
import { serviceIdOf } from '../../dist/compile/ids.js';
import { maglevTable } from '../../dist/compile/maglev.js';
import { loadSettings } from '../../dist/config/load.js';
import { NOTHING } from '../../dist/dataplane/service-tables.js';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { planService } from '../../dist/model/service.js';
import { parseCidr } from '../../dist/support/address.js';
import { until } from '../lab/wait.js';
import { assertCostsLike, assertLinear, megabytesKeptBy, times } from '../support/unit/cost.js';
import { CONTEXT, Harness, serviceRecord, sliceRecord } from '../support/unit/reconciler-harness.js';

const addresses = (count, first = 11) =>
  times(count, (index) => `${first}.${index >> 16}.${(index >> 8) & 255}.${index & 255}`);
const ports = (count, prefix = 'p') =>
  times(count, (index) => ({ name: prefix + index, protocol: 'TCP', port: index + 1, nodePort: 0 }));
const service = (fields, name = 'web') => serviceRecord(name, { clusterIPs: ['10.96.0.1'], ...fields });
const plan = (fields, slices = [], context = CONTEXT) => planService(service(fields), slices, context);
const planGrid = (portCount, endpoints, fields) =>
  plan({ ports: ports(portCount), ...fields }, [sliceRecord('web', endpoints, { ports: ports(portCount) })]);

describe('limits', () => {
  const ranges = (count) => ({ sourceRanges: addresses(count).map((address) => `${address}/32`) });
  const cases = {
    'ports times external IPs': [
      (more) => plan({ ports: ports(128), externalIPs: addresses(255 + more) }),
      /^spec\.ports \(128\) .* \(257\) make 32896 frontends, .* is 32768$/,
    ],
    'ports times load-balancer IPs, with node ports': [
      (more) =>
        plan({
          ports: ports(128).map((port) => ({ ...port, nodePort: 30_000 + port.port })),
          ingress: addresses(254 + more).map((ip) => ({ ip, mode: 'VIP' })),
        }),
      /make 32896 frontends/,
    ],
    'ports times endpoints': [
      (more) => planGrid(256, addresses(512 + more)),
      /^spec\.ports \(256\) .* EndpointSlices make 131328 backends, .* is 131072$/,
    ],
    'source ranges': [
      (more) => plan(ranges(16_384 + more)),
      /^spec\.loadBalancerSourceRanges has 16385 entries, .* is 16384$/,
    ],
  };
  for (const [name, [planWith, message]] of Object.entries(cases)) {
    test(`${name}: planned at the limit, and not at all past it`, () => {
      assert.equal(planWith(0).excess, undefined);
      const refused = planWith(1);
      assert.equal(refused.ports.length, 0);
      assert.match(refused.excess, message);
    });
  }

  test('the largest backend set fits in both families', () => {
    const v6 = times(65_535, (index) => `fd00::${(index + 1).toString(16)}`);
    const planned = plan({ clusterIPs: ['10.96.0.1', 'fd00:96::1'] }, [
      sliceRecord('web', addresses(65_535)),
      sliceRecord('web', v6, { name: 'v6', addressType: 'IPv6' }),
    ]);
    assert.deepEqual(
      planned.ports.map(({ cluster }) => cluster.length),
      [65_535, 65_535],
    );
  });

  test('a refused Service keeps its entries', async () => {
    const harness = new Harness();
    harness.put(service(), sliceRecord('web', addresses(2)));
    await harness.settled();
    harness.put(service({ ports: ports(200), externalIPs: addresses(200) }));
    assert.equal(await harness.settled(), 0);
    assert.deepEqual([...harness.refusals], [['default/web', 'TooLarge']]);
  });

  test('a refused Service still answers health checks', () => {
    const local = [
      { address: '12.0.0.1', nodeName: 'here' },
      { address: '12.0.0.2', nodeName: 'here', ready: false },
    ];
    const balancer = { type: 'LoadBalancer', externalLocal: true, healthCheckNodePort: 31_000 };
    const { excess, healthCheck } = planGrid(256, [...addresses(512), ...local], balancer);
    assert.ok(excess);
    assert.deepEqual(healthCheck, { port: 31_000, localEndpoints: 1 });
  });

  test('explain names the limit', async () => {
    const { settings } = await loadSettings(new Map());
    const services = [service({ ports: ports(200), externalIPs: addresses(200) })];
    const snapshot = { name: 'f', services, slices: [], nodes: [], serviceCidrs: [], notes: [] };
    const ask = (destination) => {
      const query = parseQuery('node', destination);
      return explain(query, new OfflineSource(snapshot, { settings, nodeName: 'here' }, query));
    };
    await assert.rejects(ask('default/web:1'), /too large: .* 40200 frontends/);
    assert.match((await ask('10.96.0.1:1')).notes.join(), /keeps its last state.* 40200 frontends/);
  });
});

describe('linear cost', () => {
  test("a Service's ports and its slices' ports", () =>
    assertLinear(8000, (count) => {
      const fields = { ports: ports(count) };
      const slices = times(8, (index) =>
        sliceRecord('web', ['11.0.0.1'], { name: `s${index}`, ports: ports(count, 'other') }),
      );
      return () => plan(fields, slices);
    }));

  test('ports that each have a slice of their own', () =>
    assertLinear(3000, (count) => {
      const own = ports(count);
      const slices = own.map((port) => sliceRecord('web', ['11.0.0.1'], { name: port.name, ports: [port] }));
      return () => plan({ ports: own }, slices);
    }));

  test('slices that come and go', () =>
    assertLinear(10_000, (count) => {
      const slices = times(count, (index) => sliceRecord('web', [], { name: `s${index}` }));
      return () => {
        const reconciler = new Reconciler({});
        for (const slice of slices) reconciler.upsertSlice(slice, undefined);
        for (const slice of slices) reconciler.upsertSlice({ ...slice }, slice);
        assert.equal(reconciler.inputsOf('default/web').slices.length, count);
        for (const slice of slices.slice(1)) reconciler.removeSlice(slice);
        assert.deepEqual(reconciler.inputsOf('default/web').slices, [slices[0]]);
      };
    }));

  test('ServiceCIDRs add little to the cost of external IPs', () => {
    const fields = { externalIPs: addresses(3000) };
    const serviceCidrs = addresses(60, 12).map((address) => parseCidr(`${address}/32`));
    assertCostsLike(
      () => plan(fields, [], { ...CONTEXT, serviceCidrs }),
      () => plan(fields),
    );
  });

  test('a slice does not keep its endpoints once for each port', () => {
    const slice = sliceRecord('web', addresses(1000), { ports: ports(500) });
    const kept = megabytesKeptBy(() => slice.ports.forEach((port) => plan({ ports: [port] }, [slice])));
    assert.ok(kept < 5, `${kept} MB for ${slice.endpoints.length} endpoints`);
  });
});

describe('problems', () => {
  test('ten of each reason are listed, and they are short', () => {
    const annotations = Object.fromEntries(times(500, (index) => [`veer.io/a${index}`, '']));
    const invalid = times(500, (index) => String(index).padEnd(1000, 'x'));
    const fields = { annotations, sourceRanges: invalid, externalIPs: [...invalid, ...addresses(500, 127)] };
    const { problems } = plan(fields, [sliceRecord('web', [], { annotations })]);
    for (const reason of ['InvalidAnnotation', 'InvalidAddress', 'ForbiddenAddress', 'InvalidSourceRange']) {
      const alike = problems.filter((problem) => problem.reason === reason);
      assert.equal(alike.length, 11, reason);
      assert.match(alike.at(-1).message, /only the first 10/);
    }
    assert.ok(problems.every(({ message }) => message.length < 200));
  });

  function contestEveryPort() {
    const claims = new FrontendClaims();
    const compilations = { owner: 0, other: 0 };
    const claim = (name, fields) => {
      const record = service({ ports: ports(100), ...fields }, name);
      const entries = compileService(`default/${name}`, planService(record, [], CONTEXT));
      const claimant = { service: record, entries: () => (compilations[name]++, entries) };
      claims.replace(NOTHING, { owner: claimant, entries });
    };
    claim('owner');
    claim('other', { clusterIPs: ['10.96.0.2'], externalIPs: ['10.96.0.1'] });
    return { claims, compilations };
  }

  test('a Service is compiled once, however many of its frontends another claims', () =>
    assert.equal(contestEveryPort().compilations.owner, 1));

  test('ten conflicts of a Service are logged', () => {
    const logged = [];
    const problems = new Problems(
      { warn: (_, message) => logged.push(message) },
      assert.fail,
      () => undefined,
    );
    problems.setConflicts(contestEveryPort().claims.conflicts());
    assert.equal(logged.length, 11);
    assert.match(logged.at(-1), /only the first 10 FrontendConflict/);
  });
});

describe('Maglev', () => {
  const weighted = (weightOf) =>
    addresses(800).map((address, index) => ({ address, port: 80, weight: weightOf(index) }));
  const lopsided = weighted((index) => (index === 0 ? 1000 : 1));

  test('a Service with over 32 ports gets random choice', () => {
    const planWith = (count) =>
      planGrid(count, addresses(2), { annotations: { 'veer.io/algorithm': 'maglev' } });
    assert.equal(planWith(32).ports[0].balancing.algorithm, 'maglev');
    const { ports: planned, problems } = planWith(33);
    assert.equal(planned[0].balancing.algorithm, 'random');
    assert.match(problems[0].message, /at most 32 ports/);
  });

  test('unequal weights add little to the cost of a table', () => {
    const equal = weighted(() => 1);
    assertCostsLike(
      () => times(10, () => maglevTable(lopsided)),
      () => times(10, () => maglevTable(equal)),
    );
  });

  test('tables never change, since nodes that run different releases must agree', () => {
    const sets = [lopsided, weighted(() => 100), weighted((index) => ((index * 37) % 1000) + 1)];
    assert.equal(
      hash('sha256', sets.map((set) => maglevTable(set).join()).join()),
      'e3f8d043c6e91656bf3f83545be3147a126191510bfc817d6524b6d82571f436',
    );
  });
});

describe('drain deadlines', () => {
  const annotations = { 'veer.io/drain-deadline': '24h' };

  test('removed backends take bounded memory', () => {
    const deadlines = new DrainDeadlines(assert.fail, {});
    const kept = megabytesKeptBy(() => {
      for (let first = 11; first < 21; first++)
        deadlines.follow('default/web', planGrid(50, addresses(1000, first), { annotations }));
    });
    assert.ok(kept < 25, `${kept} MB`);
    deadlines.follow('default/web', undefined);
  });

  test('deleted ports take bounded memory', () => {
    const deadlines = new DrainDeadlines(assert.fail, {});
    const kept = megabytesKeptBy(() => {
      for (let round = 0; round < 10; round++)
        deadlines.follow('default/web', plan({ annotations, ports: ports(10_000, `r${round}-`) }));
    });
    assert.ok(kept < 25, `${kept} MB`);
    deadlines.follow('default/web', undefined);
  });

  test('a backend that is removed when no more can be remembered is still reset, and not early', async () => {
    const planOf = (endpoints) =>
      plan({ annotations: { 'veer.io/drain-deadline': '1s' } }, [sliceRecord('web', endpoints)]);
    const id = serviceIdOf('default/web', planOf([]).ports[0]);
    let resetAt;
    const deadlines = new DrainDeadlines(async (overdue) => {
      if (overdue(id)('11.0.0.1', 8080)) resetAt ??= performance.now();
      return 0;
    }, {});
    deadlines.follow('default/filler', planGrid(70, addresses(1000), { annotations }));
    deadlines.follow('default/filler', undefined);
    deadlines.follow('default/web', planOf(['11.0.0.1']));
    // Remove the backend half a deadline after its port appeared. A deadline that counted from the port's
    // appearance would then reset it early.
    await sleep(500);
    const removedAt = performance.now();
    deadlines.follow('default/web', planOf([]));
    await until('the reset', () => resetAt);
    assert.ok(resetAt - removedAt >= 1000);
  });
});
