// The rules and pods that only some cases have. They are the same on every contender's entry node.
import assert from 'node:assert/strict';
import { calico, kubelet, portmap } from '../../test/support/firewall/fixtures/index.js';
import { chain, installNftables, podsOf } from '../../test/support/firewall/fixtures/install.js';
import { BACKEND_PORT, until } from '../../test/lab/index.js';
import { CONNECTIONS } from './measures.js';

const FLEET = { clients: 50, backends: 20 };
const REMOVE_LAB_RULES = `*nat
-D POSTROUTING -m addrtype ! --dst-type LOCAL -j KIND-MASQ-AGENT
-F KIND-MASQ-AGENT
-X KIND-MASQ-AGENT
COMMIT
`;

/** Adds a rule about a source port. No client uses that port, but the rule stops verdicts from being cached. */
async function uncached({ entry }) {
  const forward = chain('forward', 'type filter hook forward priority filter', 'tcp sport 65000 drop');
  return (await installNftables(entry, { 'inet bench': forward })).remove;
}

/** Core 1 comes first, because the shell that starts the clients runs on core 0. */
async function pairs(site) {
  const addPair = async (core) => ({
    core,
    client: await site.addPod(`client-core${core}`),
    target: await site.addBackends(`core${core}`, [CONNECTIONS], { core }),
  });
  site.pairs = await Promise.all([1, 0].map(addPair));
  return () => Promise.all(site.pairs.map(({ target }) => target.service.delete()));
}

async function fleet(site) {
  const clients = await Promise.all(
    Array.from({ length: FLEET.clients }, (_, index) => site.addPod(`caller${index}`)),
  );
  site.fleet = { clients, ...(await site.addBackends('fleet', [CONNECTIONS], { count: FLEET.backends })) };
  return () => site.fleet.service.delete();
}

async function policy(site) {
  const { entry, client } = site;
  // Calico's dispatch chains have a rule for each pod, so every node needs the same pods whatever ran before.
  const others = podsOf(entry).filter((pod) => pod !== client);
  await Promise.all(others.map((pod) => pod.destroy()));
  await until(`the veths of ${entry.name} to go`, async () =>
    (await entry.links()).every(({ ifname }) => !others.some(({ veth }) => veth === ifname)),
  );
  const { pod: otherPod } = await portmap(entry);
  const backends = await site.addBackends('guarded', [{ ...CONNECTIONS, port: BACKEND_PORT }]);
  site.guarded = { ...backends, port: BACKEND_PORT };
  // A flush would remove kube-proxy's rules too.
  await entry.exec(['iptables-restore', '--noflush'], { input: REMOVE_LAB_RULES });
  await kubelet(entry);
  const { pod } = backends;
  await calico(entry, {
    policies: [
      { pod: client, egress: [pod] },
      { pod, ingress: [client] },
    ],
  });
  const outcome = await otherPod.probe(pod.ip[4], BACKEND_PORT, { timeout: 100 });
  assert.equal(outcome, 'dropped', `the policy does not hold under ${site.label}`);
}

/**
 * The scenarios run in this order. Each sets up a site, and may return a function that removes its rules and Services.
 * `policy` is last because it cannot be undone: iptables and portmap leave chains behind that every packet would cross.
 */
export const SCENARIOS = { plain: () => {}, uncached, pairs, fleet, policy };
