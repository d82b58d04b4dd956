// The lab's Host class on its own, without a cluster.
import { Host } from '../lab/host.js';

import assert from 'node:assert/strict';
import { test } from 'node:test';

test("a host's IPv6 addresses can be used as soon as they are configured", async (t) => {
  const host = await new Host('alone').create();
  t.after(() => host.destroy());
  // With this many addresses, the kernel is still setting them up when `ip` exits.
  const addresses = Array.from({ length: 2000 }, (_, index) => `fd00:40::${index + 1}`);
  await host.configure(addresses.map((address) => `address add ${address} dev lo`));
  const last = addresses.at(-1);
  await host.serve(80, { name: 'last', addresses: [last] });
  assert.deepEqual(await host.reach(last, 80, { protocol: 'udp' }), ['last']);
});
