// The cluster that the cases share: two kubelets on dual-stack VXLAN, veer from the chart, no kube-proxy, and default/web.
import { join } from 'node:path';
import { buildVeerImage } from '../../../deploy/image/veer.js';
import { CLUSTER_CIDR, exec, REPOSITORY, SCRATCH } from '../../lab/index.js';
import { startKubeletLab } from '../../lab/kubelet-lab.js';
import { AGENT, startWeb } from '../../support/workloads.js';

/** These are set once `startCluster` has run. `web` is the Service. */
export let cluster, lab, web;

export async function startCluster() {
  const building = buildVeerImage(join(SCRATCH, 'veer.tar'), { level: 0 });
  cluster = await startKubeletLab({ flavour: 'vxlan', families: [4, 6] });
  ({ lab } = cluster);
  await cluster.importImage(await building);
  const values = [
    ...[
      'mountBpffs=true',
      `flags.api-servers=${lab.server}`,
      `flags.cluster-cidr=${CLUSTER_CIDR[4]}\\,${CLUSTER_CIDR[6]}`,
    ],
    // The plugin must find this out.
    'flags.pin-dir=/sys/fs/bpf/elsewhere',
  ];
  const chart = join(REPOSITORY, 'deploy/chart');
  await cluster.helm([
    'install',
    'veer',
    chart,
    '--namespace=kube-system',
    ...values.map((value) => `--set=${value}`),
  ]);
  [web] = await Promise.all([startWeb(cluster), cluster.running(AGENT, 2)]);
  for (const client of [lab.c1, lab.c2]) {
    const seen = new Set();
    await cluster.until(`both backends to answer ${client.name}`, async () => {
      const { backend } = await client.probe(web.spec.clusterIP, 80);
      return backend && seen.add(backend).size === 2;
    });
  }
}

/** Runs the plugin, and resolves to `{ code, stdout, stderr }` whatever its exit status. */
export const plugin = (...args) =>
  exec(['kubectl-veer', ...args], { env: cluster.environment, check: false, timeout: 120_000 });

/** The same with `-o json`, which adds `json`. */
export async function pluginJson(...args) {
  const result = await plugin(...args, '--output=json');
  if (!result.stdout) throw new Error(`kubectl veer ${args.join(' ')} printed nothing: ${result.stderr}`);
  return { ...result, json: JSON.parse(result.stdout) };
}
