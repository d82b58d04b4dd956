// The Services of the scale benchmark. Names and addresses have one width, so a recording can be renumbered.
import { BACKEND_PORT, objects } from '../../test/lab/index.js';

export const ENDPOINTS_PER_SERVICE = 5;
export const MAX_SERVICES = 250_000;
export const PORT = 80;
const PORTS = [{ name: 'http', port: PORT, targetPort: BACKEND_PORT }];
const SAMPLE_EVERY = 500;
const WRITERS = 16;

const address = (secondOctet, index) =>
  [
    10,
    secondOctet + Math.floor(index / 22_500),
    100 + (Math.floor(index / 150) % 150),
    100 + (index % 150),
  ].join('.');

/** All the text in which one numbered Service differs from another. */
export function identityOf(index) {
  return {
    name: `svc-${String(index).padStart(6, '0')}`,
    namespace: `team-${String(index % 100).padStart(2, '0')}`,
    clusterIP: address(100, index),
    endpoints: Array.from({ length: ENDPOINTS_PER_SERVICE }, (_, n) =>
      address(128, index * ENDPOINTS_PER_SERVICE + n),
    ),
  };
}

/** A sample has one real pod behind it, so a connection can show that it is served. The others have made-up ones. */
export const isSample = (index) => index % SAMPLE_EVERY === 0;

/** The cluster IPs of up to ten samples, spread over `count` Services. */
export function sampleAddresses(count) {
  const samples = Math.ceil(count / SAMPLE_EVERY);
  const spread = Array.from({ length: samples && 10 }, (_, tenth) => Math.round((tenth / 9) * (samples - 1)));
  return [...new Set(spread)].map((sample) => identityOf(sample * SAMPLE_EVERY).clusterIP);
}

function madeUpEndpoint(ip) {
  const targetRef = { kind: 'Pod', namespace: 'team', name: `pod-${ip}`, uid: crypto.randomUUID() };
  return { address: ip, nodeName: 'n2', zone: 'zone-2', targetRef };
}

/** A Service and its slice. */
function objectsOf(lab, index) {
  const { name, namespace, clusterIP, endpoints } = identityOf(index);
  return [
    objects.service(name, { namespace, clusterIP, ports: PORTS }),
    objects.endpointSlice(name, {
      namespace,
      ports: objects.slicePorts(PORTS),
      endpoints: isSample(index)
        ? [{ address: lab.b1.ip[4], nodeName: 'n2' }]
        : endpoints.map(madeUpEndpoint),
    }),
  ];
}

/** Creates the Services numbered from `from` to just below `to`. */
export async function createServices(lab, from, to) {
  let next = from;
  async function write() {
    while (next < to) for (const object of objectsOf(lab, next++)) await lab.api.create(object);
  }
  await Promise.all(Array.from({ length: WRITERS }, write));
}

/** A Service whose first port has one endpoint, which `flip` moves between two pods. */
export async function createFlipper(lab, name, otherPorts = []) {
  const service = await lab.api.create(objects.service(name, { ports: [...PORTS, ...otherPorts] }));
  let pod = lab.b2;
  const flipper = {
    service,
    address: service.spec.clusterIP,
    /** The pod that answers once the write is applied, and the write. */
    flip() {
      pod = pod === lab.b1 ? lab.b2 : lab.b1;
      const endpoints = [{ address: pod.ip[4], nodeName: 'n2' }];
      const slice = objects.endpointSlice(name, { ports: objects.slicePorts(PORTS), endpoints });
      return { backend: pod.name, written: lab.api.put(slice) };
    },
  };
  await flipper.flip().written;
  return flipper;
}

/** A flipper with `endpoints` more on a second port, in slices of 100. `roll` replaces one of them. */
export async function createRollingService(lab, endpoints) {
  const ports = [{ name: 'bulk', port: 81, targetPort: BACKEND_PORT }];
  const flipper = await createFlipper(lab, 'rolling', ports);
  let made = 0;
  const fresh = () => madeUpEndpoint(address(200, made++));
  const pods = Array.from({ length: Math.ceil(endpoints / 100) }, () => Array.from({ length: 100 }, fresh));
  const slice = (index) =>
    objects.endpointSlice('rolling', {
      name: `rolling-${index}`,
      ports: objects.slicePorts(ports),
      endpoints: pods[index],
    });
  await Promise.all(pods.map((_, index) => lab.api.create(slice(index))));
  return {
    ...flipper,
    roll(step) {
      const index = step % pods.length;
      pods[index] = [...pods[index].slice(1), fresh()];
      return lab.api.replace(slice(index));
    },
    remove: () =>
      Promise.all(
        [flipper.service, ...pods.map((_, index) => slice(index))].map((each) => lab.api.delete(each)),
      ),
  };
}
