#!/usr/bin/env node
// Runs the cluster benchmark on an existing cluster, whatever its proxy.
import { program } from 'commander';
import { BENCH_IMAGE, buildBenchImage } from './cluster/image.js';
import { formatResults, measureCluster, withMeasureOptions } from './cluster/measure.js';

async function main({ writeImage, label, ...options }) {
  if (writeImage) return console.log(`${writeImage}: ${(await buildBenchImage(writeImage)).name}`);
  // Do not default to the current context: the benchmark saturates a link between two nodes.
  if (!options.kubeconfig) throw new Error('name the cluster to load with --kubeconfig');
  const rows = await measureCluster(options);
  console.log(formatResults(rows.map((row) => ({ proxy: label, ...row }))));
}

await withMeasureOptions(program)
  .name('npm run bench:cluster --')
  .description(
    'Measure throughput and connection rate between two pods: directly, by cluster IP and by node port.',
  )
  .option('--kubeconfig <file>', 'the cluster to measure')
  .option('--image <name>', "the benchmark's image, as the nodes find it", BENCH_IMAGE)
  .option('--label <text>', "the table's name for the cluster's proxy", '-')
  .option('--write-image <file>', "only write the benchmark's image, as an OCI archive")
  .action((options) => main(options).catch((error) => program.error(error.message)))
  .parseAsync();
