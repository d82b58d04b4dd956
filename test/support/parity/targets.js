// A target is where a client connects: `{ name, ip: { 4, 6 }, port }`. A frontend also has its `service`.

export const target = (name, ip, port) => ({ name, ip, port });

/** The frontends of one port of a Service, with the node port on `node`. */
export function frontendsOf(service, node, portIndex = 0) {
  const { port, nodePort } = service.object.spec.ports[portIndex];
  const named = (kind, ip, number) => ({
    ...target(`${kind} of ${service.name}`, ip, number),
    service: service.fullName,
  });
  return {
    clusterIP: named('cluster IP', service.clusterIP, port),
    externalIP: named('external IP', service.externalIP, port),
    loadBalancerIP: named('load-balancer IP', service.loadBalancerIP, port),
    nodePort: named(`node port on ${node.name}`, node.ip, nodePort),
  };
}

/** One `[client, target]` for each path that a flow can take through n1 to a LoadBalancer Service. */
export function pathsTo({ c1, n1, ext }, service, portIndex) {
  const { clusterIP, nodePort, loadBalancerIP } = frontendsOf(service, n1, portIndex);
  return [
    [c1, clusterIP],
    [c1, nodePort],
    [n1, clusterIP],
    [n1, nodePort],
    [ext, nodePort],
    [ext, loadBalancerIP],
  ];
}

/** Service ports with one number for TCP and UDP. */
export const bothProtocols = (port, targetPort, fields) =>
  ['TCP', 'UDP'].map((protocol) => ({ port, targetPort, protocol, ...fields }));
