// The balancing options: their annotations, weights, Maglev tables and drain deadlines.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { DrainDeadlines } from '../../dist/agent/drain-deadlines.js';
import { aliasesOf } from '../../dist/compile/aliases.js';
import { compileService } from '../../dist/compile/compile.js';
import { serviceIdOf } from '../../dist/compile/ids.js';
import { maglevTable } from '../../dist/compile/maglev.js';
import { serviceFromJson, sliceFromJson } from '../../dist/kube/json.js';
import { optionsInForce, PLAIN_BALANCING } from '../../dist/model/balancing.js';
import { planService } from '../../dist/model/service.js';
import { annotated } from '../lab/balancing.js';
import * as objects from '../lab/objects.js';
import { until } from '../lab/wait.js';

const CONTEXT = { nodeName: 'here', zone: '', nodeAddresses: [], apiServers: [], serviceCidrs: [] };
const addresses = (count) => Array.from({ length: count }, (_, at) => `10.0.${at >> 8}.${at & 255}`);
const backends = (count) => addresses(count).map((address) => ({ address, port: 80 }));

function plan(options, { endpoints = addresses(2), onSlice = {}, defaults } = {}) {
  const service = objects.service('web', {
    clusterIP: '10.96.0.10',
    ports: [80],
    annotations: annotated(options),
  });
  const slice = objects.endpointSlice('web', { endpoints, ports: [{ name: 'tcp-80', port: 8080 }] });
  slice.metadata.annotations = annotated(onSlice);
  const balancing = { ...PLAIN_BALANCING, ...defaults };
  return planService(serviceFromJson(service), [sliceFromJson(slice)], { ...CONTEXT, balancing });
}

function assertProblem({ problems }, pattern) {
  if (pattern) assert.match(problems.map(({ message }) => message).join('\n'), pattern);
  else assert.deepEqual(problems, []);
}

describe("a Service's annotations", () => {
  const table = [
    [{}, {}, []],
    [{ algorithm: ' Maglev ', sideline: 'true' }, {}, ['maglev', 'sideline']],
    [{ sideline: 'false', 'drain-deadline': '0' }, { sideline: true, drainDeadlineSeconds: 9 }, []],
    [{ 'slow-start': '1m30s', algorithm: 'maglev' }, {}, ['maglev']],
    [
      { algorithm: 'fastest' },
      { algorithm: 'maglev' },
      ['maglev'],
      /"fastest" is ignored; give random, maglev/,
    ],
    [{ 'slow-start': '30' }, {}, [], /such as 30s/],
    [{ 'drain-deadline': '25h' }, {}, [], /1s to 24h/],
    [{ sidline: 'true' }, {}, [], /did you mean veer.io\/sideline/],
  ];
  for (const [options, defaults, inForce, problem] of table) {
    test(JSON.stringify(options), () => {
      const result = plan(options, { defaults });
      assert.deepEqual(optionsInForce(result.ports[0].balancing), inForce);
      assertProblem(result, problem);
    });
  }
});

describe("a slice's weights", () => {
  const table = [
    [{ weight: 5 }, [5, 5]],
    [{ weight: 5, 'endpoint-weights': '10.0.0.1 = 7,\n' }, [5, 7]],
    [{ 'endpoint-weights': '10.0.0.0=0' }, [100]],
    [{ weight: -1 }, [100, 100], /from 0 to 1000/],
    [{ 'endpoint-weights': '10.0.0.0=1,pod=2' }, [100, 100], /because of "pod=2"/],
  ];
  for (const [onSlice, weights, problem] of table) {
    test(JSON.stringify(onSlice), () => {
      const result = plan({ weights: true }, { onSlice });
      assert.deepEqual(
        result.ports[0].cluster.map(({ weight = 100 }) => weight),
        weights,
      );
      assert.equal(result.ports[0].serving.length, 2);
      assertProblem(result, problem);
    });
  }

  test('count only where they are switched on', () => {
    const result = plan({}, { onSlice: { weight: 0 } });
    assert.equal(result.ports[0].cluster.length, 2);
    assertProblem(result, /its weights are ignored/);
  });

  test('become aliases that give each backend its exact share', () => {
    const weights = [1, 1000, 100, 37, 37, 250, 3];
    const total = weights.reduce((sum, weight) => sum + weight);
    const shares = weights.map(() => 1);
    aliasesOf(weights.map((weight) => ({ weight }))).forEach(({ slot, share }, index) => {
      shares[index] -= share / 2 ** 32;
      shares[slot] += share / 2 ** 32;
    });
    weights.forEach((weight, slot) =>
      assert.ok(Math.abs(shares[slot] / weights.length - weight / total) < 1e-8),
    );
  });
});

describe('Maglev', () => {
  const shares = (set) => {
    const table = maglevTable(set);
    return set.map((_, slot) => table.filter((each) => each === slot).length / table.length);
  };

  for (const count of [1, 3, 100, 800]) {
    test(`${count} backends are within 5 % of even`, () =>
      shares(backends(count)).forEach((share) => assert.ok(Math.abs(share * count - 1) < 0.05)));
  }

  test('removing any one of 100 moves under 3 % of the other flows', () => {
    const all = backends(100);
    const before = maglevTable(all);
    for (const gone of all.keys()) {
      const rest = all.toSpliced(gone, 1);
      const after = maglevTable(rest);
      const moved = before.filter((slot, at) => slot !== gone && all[slot] !== rest[after[at]]).length;
      assert.ok(moved / before.length < 0.03);
    }
  });

  test('follows weights', () =>
    assert.deepEqual(
      shares(backends(2).map((backend, at) => ({ ...backend, weight: [100, 300][at] }))).map((share) =>
        share.toFixed(2),
      ),
      ['0.25', '0.75'],
    ));

  test('has a table only where it is asked for, and not past its limit', () => {
    const entryCount = (result) => compileService('default/web', result).backends.length;
    assert.equal(entryCount(plan({})), 2);
    assert.equal(entryCount(plan({ algorithm: 'maglev' })), 822);
    const large = plan({ algorithm: 'maglev' }, { endpoints: addresses(801) });
    assert.equal(entryCount(large), 801);
    assertProblem(large, /at most 800/);
  });
});

test('a drain deadline expires for removed endpoints and deleted Services, but not for one that came back', async () => {
  const [stays, returns, leaves, unlisted] = addresses(4);
  const withEndpoints = (...endpoints) => plan({ 'drain-deadline': '1s' }, { endpoints });
  const id = serviceIdOf('default/web', withEndpoints().ports[0]);
  const cut = new Set();
  const deadlines = new DrainDeadlines(async (overdue) => {
    for (const address of [stays, returns, leaves, unlisted])
      if (overdue(id)(address, 8080)) cut.add(address);
    return 0;
  });
  deadlines.follow('default/web', withEndpoints(stays, returns, leaves));
  deadlines.follow('default/web', withEndpoints(stays));
  deadlines.follow('default/web', withEndpoints(stays, returns));
  await until('the first deadline', () => cut.has(leaves));
  assert.deepEqual(cut, new Set([leaves, unlisted]));
  deadlines.follow('default/web', undefined);
  await until('the second deadline', () => cut.size === 4);
});
