// Builds the image that the cluster benchmark's pods run.
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { buildArchive } from '../../deploy/image/archive.js';
import { addProgram, findProgram, run } from '../../deploy/image/root.js';

export const BENCH_IMAGE = 'localhost/kube-veer-bench:1';

async function stage(root) {
  for (const name of ['iperf3', 'sleep']) await addProgram(root, `/usr/bin/${name}`, findProgram(name));
  const source = fileURLToPath(new URL('connections.c', import.meta.url));
  await run('cc', ['-O2', '-Wall', '-o', join(root, '/usr/bin/connections'), source]);
  // iperf3 keeps its buffers in /tmp.
  await mkdir(join(root, 'tmp'));
}

export function buildBenchImage(file) {
  return buildArchive({ stage, file, name: BENCH_IMAGE, entrypoint: ['sleep', 'infinity'] });
}
