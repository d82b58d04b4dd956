// The situations that the balancing options are for. The tests and the benchmark both play them.
import { outcomeOf } from './client.js';
import { endpointSlice } from './objects.js';

const TCP_ONLY = [{ port: 80, targetPort: 8080 }];

/** `{ algorithm: 'maglev' }` as annotations. */
export const annotated = (options) =>
  Object.fromEntries(Object.entries(options).map(([name, value]) => [`veer.io/${name}`, String(value)]));

export function tally(results) {
  const counts = {};
  for (const result of results) counts[outcomeOf(result)] = (counts[outcomeOf(result)] ?? 0) + 1;
  return counts;
}

/** `count` results of `action(index)`, so many at a time. */
export async function repeat(count, atOnce, action) {
  const results = [];
  let next = 0;
  const work = async () => {
    for (let index = next++; index < count; index = next++) results[index] = await action(index);
  };
  await Promise.all(Array.from({ length: atOnce }, work));
  return results;
}

export async function balancedService(lab, name, options, fields) {
  const service = await lab.service(name, {
    type: 'NodePort',
    ports: TCP_ONLY,
    annotations: annotated(options),
    ...fields,
  });
  await lab.settled();
  return service;
}

/** The pod ignores TCP, as if its node had died, until the returned function is called. */
export async function silence(pod) {
  const rules =
    'table inet silent { chain input { type filter hook input priority 0; tcp dport 8080 drop; }; }';
  await pod.exec(['nft', '-f', '-'], { input: rules });
  return () => pod.exec(['nft', 'delete', 'table', 'inet', 'silent']);
}

/** Writes the IPv4 slice again, with annotations. */
export async function annotateSlice(lab, service, pods, options) {
  const endpoints = pods.map((pod) => ({ address: pod.ip[4], nodeName: pod.node.name }));
  const slice = endpointSlice(service.name, {
    family: 4,
    ports: [{ name: service.object.spec.ports[0].name, port: 8080 }],
    endpoints,
  });
  await lab.api.put({ ...slice, metadata: { ...slice.metadata, annotations: annotated(options) } });
  await lab.settled();
}

/** A Service with `count` backends, which are ports of b1: one slice for each. */
export async function manyBackends(lab, name, options, count) {
  const service = await balancedService(lab, name, options, {
    ports: [{ name: 'udp', port: 80, protocol: 'UDP' }],
  });
  const slices = await repeat(count, 8, async (index) => {
    const port = 9000 + index;
    const server = await lab.b1.serve(port, { protocols: ['udp'], addresses: [lab.b1.ip[4]] });
    const slice = endpointSlice(name, {
      family: 4,
      ports: [{ name: 'udp', port, protocol: 'UDP' }],
      endpoints: [lab.b1.ip[4]],
    });
    slice.metadata.name = `${name}-${port}`;
    await lab.api.put(slice);
    return { slice, server };
  });
  await lab.settled();
  return {
    /** The backend's port for each of ext's source ports, through a node's node port. */
    choices: (node, flows) =>
      repeat(flows, 16, async (index) => {
        const answer = await lab.ext.probe(node.ip[4], service.nodePort, {
          protocol: 'udp',
          sourcePort: 10_000 + index,
        });
        return answer.backendPort ?? answer;
      }),
    async removeFirst() {
      await lab.api.delete(slices[0].slice);
      await lab.settled();
      return 9000;
    },
    close: () => slices.forEach(({ server }) => server.close()),
  };
}

/** Every fourth connection stays open. Returns how many each backend then holds. */
export async function mixLongAndShort(client, address, long) {
  const held = [];
  for (let index = 0; index < long * 4; index++) {
    if (index % 4 === 0) held.push(await client.connect(address, 80));
    else await client.probe(address, 80);
  }
  await Promise.all(held.map((connection) => connection.close()));
  return tally(held.map(({ first }) => first));
}
