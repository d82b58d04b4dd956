import { familyOf } from './addresses.js';

// Builders of API objects. A port is a number or an object; its name defaults to "tcp-80" and the like.

/** The Service ports that most tests want: every backend of the lab answers on both. */
export const DEFAULT_PORTS = [
  { port: 80, targetPort: 8080, protocol: 'TCP' },
  { port: 80, targetPort: 8080, protocol: 'UDP' },
];

function namedPort(given) {
  const port = typeof given === 'number' ? { port: given } : given;
  const protocol = port.protocol ?? 'TCP';
  return { name: `${protocol.toLowerCase()}-${port.port}`, ...port, protocol };
}

/** A Service without a selector. Any other option is a field of its spec. */
export function service(name, options = {}) {
  const { namespace = 'default', labels, annotations, ports = DEFAULT_PORTS, ...spec } = options;
  return {
    apiVersion: 'v1',
    kind: 'Service',
    metadata: { name, namespace, labels, annotations },
    // endpointPort is the lab's own: the number behind a named targetPort.
    spec: { ...spec, ports: ports.map((port) => ({ ...namedPort(port), endpointPort: undefined })) },
  };
}

/** The ports of the slices that belong to a Service with these ports. */
export function slicePorts(servicePorts) {
  return servicePorts.map(namedPort).map(({ name, protocol, port, targetPort, endpointPort }) => ({
    name,
    protocol,
    port: endpointPort ?? targetPort ?? port,
  }));
}

/** An address, or `{ address, nodeName, zone, ready, serving, terminating, forZones, forNodes }`. */
function endpoint(given) {
  const fields = typeof given === 'string' ? { address: given } : given;
  const { address, terminating = false, ready = !terminating, forZones, forNodes, ...rest } = fields;
  const { serving = ready || terminating, ...others } = rest;
  const named = (names) => names?.map((name) => ({ name }));
  return {
    addresses: [address],
    conditions: { ready, serving, terminating },
    hints: (forZones ?? forNodes) && { forZones: named(forZones), forNodes: named(forNodes) },
    ...others,
  };
}

/** An EndpointSlice of the Service `serviceName`. `ports` are the slice's own, as `slicePorts` gives them. */
export function endpointSlice(serviceName, options = {}) {
  const { namespace = 'default', labels, annotations, ports = slicePorts(DEFAULT_PORTS) } = options;
  const endpoints = (options.endpoints ?? []).map(endpoint);
  const family = options.family ?? familyOf(endpoints[0]?.addresses[0]);
  return {
    apiVersion: 'discovery.k8s.io/v1',
    kind: 'EndpointSlice',
    metadata: {
      name: options.name ?? `${serviceName}-ipv${family}`,
      namespace,
      labels: { 'kubernetes.io/service-name': serviceName, ...labels },
      annotations,
    },
    addressType: `IPv${family}`,
    ports: ports.map(namedPort),
    endpoints,
  };
}

export function node(name, { addresses = [], podCIDRs, labels } = {}) {
  return {
    apiVersion: 'v1',
    kind: 'Node',
    metadata: { name, labels: { 'kubernetes.io/hostname': name, ...labels } },
    spec: { podCIDR: podCIDRs?.[0], podCIDRs },
    status: { addresses: addresses.map((address) => ({ type: 'InternalIP', address })) },
  };
}
