// Flows that must last: through loss, through TIME-WAIT, and through changes to the node's addresses and routes.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { deleteConntrackEntries } from '../../lab/conntrack.js';
import { outcomeOf, until } from '../../lab/index.js';
import { sendRaw } from '../../lab/raw.js';
import {
  backendEndOf,
  closeFromBackend,
  halfClose,
  loseReplies,
  patientBackend,
  SILENCE_SECONDS,
} from '../../support/parity/closing.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { combinations, each, range } from '../../support/concurrency.js';
import { backendBehindLinks, ORDERS } from '../../support/parity/renumbering.js';
import { pathsTo } from '../../support/parity/targets.js';
import { behaviour } from '../../support/parity/trial.js';
import { addCable, untilServed } from '../../support/parity/wiring.js';

const ALONE = { alone: true };
const TCP = { protocols: ['tcp'] };
/** A backend in TIME-WAIT takes another client's SYN if its timestamp happens to be later, so half the time. */
const SHARED_PORTS = 8;

/** Runs `action(backend, service)` for a `patientBackend` on the entry node and for one on another. */
const nearAndFar = (t, action) =>
  each([t.lab.n1, t.lab.n2], async (node) => {
    const backend = await patientBackend(t, node);
    await action(backend, await t.served([backend]));
  });

/** A proxy needs a moment to notice a change, so a UDP flow may lose datagrams until then. */
const untilAnswered = (flow, isWanted = () => true, options = {}) =>
  until(
    `${flow.label} to go on`,
    async () => {
      const result = await flow.check({ timeout: 200, ...options });
      assert.ok(result.backend, result);
      assert.ok(isWanted(result), `the backend saw ${result.source}`);
      return true;
    },
    { timeout: PATIENCE },
  );

const NEWS = Buffer.from('news');

const newsFrom = (backend, { protocol, family, first }) => ({
  protocol,
  payload: NEWS,
  source: backend.ip[family],
  sourcePort: first.backendPort,
  destination: first.source,
  destinationPort: first.sourcePort,
});

/** The client stays silent until it has heard from the backend. Only TCP needs the `server`. */
async function speakFirst(backend, server, flow) {
  const { protocol } = flow;
  let heard = false;
  flow.socket.once(protocol === 'tcp' ? 'data' : 'message', (data) => (heard = data.equals(NEWS)));
  if (protocol === 'tcp') backendEndOf(server, flow).write(NEWS);
  const hasHeard = () => {
    if (protocol === 'udp' && !heard) sendRaw(backend, [newsFrom(backend, flow)]);
    return heard;
  };
  await until(`${flow.label} to hear from its backend`, hasHeard, { timeout: PATIENCE });
}

/** Gives n1 a NIC with a default route that wins over the one it has. */
async function preferredNic(t, device) {
  const { n1, families } = t.lab;
  const [, gateway] = await addCable(t, [n1, await t.host()], device, 5);
  const routes = {
    4: `route prepend default via ${gateway[4]}`,
    // An IPv6 address stops being local when its device goes down, which no connection survives.
    6: `route add default via ${gateway[6]} metric 1 src ${n1.ip[6]}`,
  };
  await n1.configure(families.map((family) => routes[family]));
}

export const behaviours = [
  behaviour(
    'the answer to a half-close arrives although it is lost for several seconds',
    (t, lab) =>
      nearAndFar(t, (_, service) =>
        each([lab.c1, lab.n1, lab.ext], async (client) => {
          const paths = pathsTo(lab, service).filter(([host]) => host === client);
          const flows = await t.hold(paths, TCP);
          const loss = await loseReplies(t, client, flows);
          const outcomes = flows.map(halfClose);
          await loss.lost();
          await loss.end();
          await each(flows, async ({ label }, index) => {
            const outcome = await outcomes[index]();
            assert.ok(outcome === 'answered', `${label}: ${outcome}`);
          });
        }),
      ),
    { tags: ['core'] },
  ),

  behaviour(
    "a second client may use a source port during the backend's TIME-WAIT",
    (t, { ext }) =>
      nearAndFar(t, async (backend, { at }) => {
        const paths = [at.nodePort, at.loadBalancerIP].map((to) => [ext, to]);
        const flows = (
          await each(combinations(paths, range(SHARED_PORTS / 2)), ([path]) => t.hold([path], TCP))
        ).flat();
        await each(flows, (flow) => closeFromBackend(backend, flow));
        await sleep(SILENCE_SECONDS * 1000);
        await each(flows, async ({ label, target, family, first }) => {
          const options = { source: ext.otherIp[family], sourcePort: first.localPort, reset: true };
          const outcome = outcomeOf(await t.cluster.probe(ext, target.ip[family], target.port, options));
          assert.ok(outcome === backend.name, `the client after ${label}: ${outcome}`);
        });
      }),
    { tags: ['core'] },
  ),

  behaviour(
    "a masqueraded UDP flow goes on when the node's address changes",
    async (t, lab) => {
      const { n1, ext } = lab;
      const backend = await backendBehindLinks(t, [n1]);
      const service = await t.served([backend]);
      await untilServed(t, ext, service.at.nodePort);
      const flows = await t.hold(pathsTo(lab, service), { protocols: ['udp'] });
      const seenAtPresentAddress = (flow) =>
        untilAnswered(flow, ({ source }) => source === backend.addressOf(n1)[flow.family]);
      await each(flows, seenAtPresentAddress);
      for (const order of ORDERS) {
        await backend.renumber(n1, order);
        await each(flows, seenAtPresentAddress);
      }
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    'a masqueraded UDP flow goes on when the route to its backend moves to another device',
    async (t, lab) => {
      const { n1, ext } = lab;
      const backend = await backendBehindLinks(t, [n1]);
      const service = await t.served([backend]);
      await untilServed(t, ext, service.at.nodePort);
      const [whole, fragmented, forgotten] = await each(range(3), () =>
        t.hold(pathsTo(lab, service), { protocols: ['udp'] }),
      );
      const own = await backend.reroute(n1);
      const goOn = (flows, options) =>
        each(flows, (flow) => untilAnswered(flow, ({ source }) => source === own[flow.family], options));
      await goOn(whole);
      await goOn(fragmented, { size: 3000 });
      // These flows' first packets on the new route find no conntrack entry.
      await each(lab.families, (family) => deleteConntrackEntries(n1, '-f', `ipv${family}`, '-p', 'udp'));
      await goOn(forgotten);
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    "the node's own UDP gives up a borrowed source once the device has an address",
    async (t, { n1, ext }) => {
      const backend = await backendBehindLinks(t, [n1]);
      const { at } = await t.served([backend]);
      await untilServed(t, ext, at.nodePort);
      const held = await t.hold(
        [
          [n1, at.clusterIP],
          [n1, at.nodePort],
        ],
        { protocols: ['udp'] },
      );
      const flows = held.filter(({ family }) => family === 4);
      const isOwn = ({ source }) => source === backend.addressOf(n1)[4];
      await each(flows, (flow) => untilAnswered(flow, isOwn));
      await backend.whileUnnumbered(n1, () =>
        each(flows, (flow) => untilAnswered(flow, (result) => !isOwn(result))),
      );
      await each(flows, (flow) => untilAnswered(flow, isOwn));
    },
    // The test waits for veer to borrow an address, which says nothing of kube-proxy.
    { ...ALONE, tags: ['core'], when: ({ proxy, families }) => proxy === 'veer' && families.includes(4) },
  ),

  behaviour(
    "the node's own flows go on when the default route's NIC goes down",
    async (t, { a1, b1, n1 }) => {
      const port = 8094;
      const ports = ['TCP', 'UDP'].map((protocol) => ({ port: 80, targetPort: port, protocol }));
      const services = await each([a1, b1], (backend) => t.served([backend], { ports }));
      const servers = await each([a1, b1], (backend) => t.serve(backend, port));
      await preferredNic(t, 'eth3');
      const held = await each([a1, b1], async (backend, index) => {
        const path = [n1, services[index].at.clusterIP];
        await untilServed(t, ...path);
        const [asking, listening] = await each(range(2), () => t.hold([path]));
        await t.expectHeld([...asking, ...listening], backend);
        return { backend, server: servers[index], asking, listening };
      });

      await n1.configure('link set eth3 down');
      await each(held, ({ backend, server, asking, listening }) =>
        each([...listening, ...asking], (flow) => {
          if (listening.includes(flow)) return speakFirst(backend, server, flow);
          return flow.protocol === 'udp' ? untilAnswered(flow) : t.expectHeld([flow], backend);
        }),
      );
    },
    { ...ALONE, tags: ['core'] },
  ),

  behaviour(
    "after a failover, the node's UDP hears from a backend that spoke while conntrack had no entry",
    async (t, { b1, n1 }) => {
      const path = [n1, (await t.served([b1])).at.clusterIP];
      await preferredNic(t, 'eth3');
      await untilServed(t, ...path);
      const flows = await t.hold([path], { protocols: ['udp'] });
      for (const flow of flows) {
        const conntrack = (verb, ...filter) =>
          n1.exec(['conntrack', verb, '-f', `ipv${flow.family}`, '-p', 'udp', ...filter]);
        await conntrack('-D', '--sport', flow.first.localPort);
        sendRaw(b1, [newsFrom(b1, flow)]);
        await until('its entry', async () => (await conntrack('-L', '--dport', flow.first.localPort)).stdout);
      }
      await n1.configure('link set eth3 down');
      await each(flows, (flow) => speakFirst(b1, undefined, flow));
    },
    // kube-proxy's translation goes with the entry. Only on this flavour does the CNI masquerade the node.
    { ...ALONE, when: ({ proxy, flavour }) => proxy === 'veer' && flavour === 'ptp' },
  ),
];
