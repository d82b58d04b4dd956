// What CI checks on the oldest supported kernel. `npm run test:kernels` does much more.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { NODE } from '../lab/tools.js';
import { IS_LONG_RUN } from '../support/long.js';
import { runOnKernel } from '../support/vm/machine.js';

/**
 * This script changes machine-wide values, so it is only ever given to a guest. The directory is mounted before the modules
 * are loaded, as the chart's is.
 */
const TUNE_CONNTRACK = `
  echo "netfilter modules at boot: $(grep -c ^nf /proc/modules)"
  mkdir /run/netfilter
  mount --bind /proc/sys/net/netfilter /run/netfilter
  setpriv --bounding-set=-all,+net_admin $0 dist/cli/main.js run --init-only --conntrack-min=1048576
  (cd /run/netfilter && echo tuned: $(cat nf_conntrack_max nf_conntrack_buckets nf_conntrack_tcp_timeout_close_wait))`;
/** veer.bpf.o is veer-conntrack.bpf.o less the calls to conntrack, so a short run verifies only the larger one. */
const VERIFIED = IS_LONG_RUN ? ['veer', 'veer-conntrack'] : ['veer-conntrack'];
const GUEST_TESTS = [
  'kernels/confined.guest.js',
  ...[...VERIFIED, 'probe'].map((object) => `kernels/verify.js ${object}.bpf.o`),
  'native/own-table.test.js',
];

test('Linux 6.1 verifies the programs, and a confined agent uses conntrack and serves there', async (t) => {
  const script = `${TUNE_CONNTRACK}\nfor file; do $0 test/$file; done`;
  const argv = ['sh', '-ec', script, NODE.join(' '), ...GUEST_TESTS];
  // The guest has one thread, which gets a small share of the cores beside the kubelets' many.
  const { code, output } = await runOnKernel('6.1', argv, { modules: [], timeout: 840_000 });
  assert.equal(code, 0, output);
  assert.match(output, /^netfilter modules at boot: 0$/m);
  assert.match(output, /^tuned: 1048576 262144 3600$/m);
  assert.deepEqual(output.match(/(?<=^(#|ℹ) pass )\d+$/gm), ['1', '3']);
  for (const object of VERIFIED) {
    assert.match(output, new RegExp(`^${object}.bpf.o ingress: \\d+ instructions verified$`, 'm'));
  }
  for (const line of output.match(/^Linux .*|.* verified$/gm)) t.diagnostic(line);
});
