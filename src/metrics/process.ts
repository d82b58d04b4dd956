// The standard metrics of the agent's process, and its version.

import { readdirSync, readFileSync } from 'node:fs';
import { packageVersion } from '../support/version.js';
import type { MetricRegistry } from './registry.js';

function numberIn(file: string, pattern: RegExp): number {
  return Number(pattern.exec(readFileSync(`/proc/self/${file}`, 'utf8'))?.[1]);
}

/** Replaces prom-client's default set, which keeps an event-loop timer and a garbage-collection observer running. */
export function addProcessMetrics(registry: MetricRegistry): void {
  const gauge = (name: string, help: string, read: () => number): void =>
    registry.collect('gauge', { name, help }, read);

  registry.collect(
    'counter',
    { name: 'process_cpu_seconds_total', help: 'User and system CPU time.' },
    () => {
      const { user, system } = process.cpuUsage();
      return (user + system) / 1e6;
    },
  );
  gauge('process_resident_memory_bytes', 'Resident memory.', () => process.memoryUsage.rss());
  gauge(
    'process_virtual_memory_bytes',
    'Virtual memory.',
    () => numberIn('status', /^VmSize:\s*(\d+)/m) * 1024,
  );
  gauge('process_open_fds', 'Open file descriptors.', () => readdirSync('/proc/self/fd').length - 1);
  gauge('process_max_fds', 'Limit on open file descriptors.', () =>
    numberIn('limits', /^Max open files\s*(\d+)/m),
  );
  gauge('process_start_time_seconds', 'When the agent started.', () => performance.timeOrigin / 1000);
  gauge('nodejs_heap_size_used_bytes', 'JavaScript heap in use.', () => process.memoryUsage().heapUsed);
  registry.collect(
    'gauge',
    { name: 'veer_build_info', help: 'Always 1.', labelNames: ['version', 'node_version'] },
    () => [[{ version: packageVersion(), node_version: process.version }, 1]],
  );
}
