// The agent's metrics, as a scrape shows them.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { Metrics } from '../../dist/metrics/kube-proxy.js';
import { recordingLog } from '../lab/recording-log.js';

describe('metrics', () => {
  async function sampleOf(metrics, series) {
    const line = (await metrics.scrape()).split('\n').find((each) => each.startsWith(`${series} `));
    return line && Number(line.slice(series.length));
  }

  test('changes are pending until a sync', async () => {
    const metrics = new Metrics(recordingLog());
    const changes = (suffix) => sampleOf(metrics, `kubeproxy_sync_proxy_rules_service_changes_${suffix}`);
    metrics.changeQueued('service');
    metrics.changeQueued('service');
    assert.deepEqual([await changes('total'), await changes('pending')], [2, 2]);
    metrics.synced('partial', 0.5);
    assert.deepEqual([await changes('total'), await changes('pending')], [2, 0]);
    const partial = 'kubeproxy_sync_partial_proxy_rules_duration_seconds_sum{ip_family="IPv6"}';
    assert.equal(await sampleOf(metrics, partial), 0.5);
  });

  test('programming latency exists from the start, and ignores changes older than the agent', async () => {
    const metrics = new Metrics(recordingLog());
    const count = () =>
      sampleOf(metrics, 'kubeproxy_network_programming_duration_seconds_count{ip_family="IPv4"}');
    metrics.sliceProgrammed('IPv4', performance.timeOrigin - 1);
    assert.equal(await count(), 0);
    metrics.sliceProgrammed('IPv4', Date.now());
    assert.equal(await count(), 1);
  });

  test('a collected metric is read anew at each scrape, with its labels escaped', async () => {
    const metrics = new Metrics(recordingLog());
    let samples = [[{ why: 'a"\nb' }, 5n]];
    metrics.collect(
      'counter',
      { name: 'veer_test_total', help: 'Test.', labelNames: ['why'] },
      () => samples,
    );
    const series = String.raw`veer_test_total{why="a\"\nb"}`;
    assert.deepEqual([await sampleOf(metrics, series), await sampleOf(metrics, series)], [5, 5]);
    samples = [];
    assert.equal(await sampleOf(metrics, series), undefined);
  });

  for (const [fault, read] of Object.entries({
    throws: () => Promise.reject(new Error('the map is gone')),
    'gives a label that was not declared': () => [[{ stray: 'x' }, 1]],
  })) {
    test(`a metric whose reader ${fault} is left out, and the others stay`, async () => {
      const log = recordingLog();
      const metrics = new Metrics(log);
      metrics.collect('gauge', { name: 'veer_broken', help: 'Test.' }, read);
      assert.equal(await sampleOf(metrics, 'veer_broken'), undefined);
      assert.ok((await sampleOf(metrics, 'process_resident_memory_bytes')) > 1e6);
      assert.match(log.warnings[0], /veer_broken/);
    });
  }
});
