// Writes a Service and its EndpointSlices to the lab's API server.
import { EXTERNAL_IP_RANGE, familyOf, inFamilies, LOAD_BALANCER_RANGE } from './addresses.js';
import * as objects from './objects.js';

const byFamily = (addresses = []) =>
  Object.fromEntries(addresses.toReversed().map((address) => [familyOf(address), address]));

/** A host, or `{ host, ...fields }`, as an endpoint of one family. A node stands for a host-network pod. */
function endpointsOf(given, family) {
  if (typeof given === 'string') return familyOf(given) === family ? [given] : [];
  const { host, ...fields } = given.netns ? { host: given } : given;
  const address = fields.address ?? host.ip[family];
  if (!address || familyOf(address) !== family) return [];
  const node = host?.node ?? (host?.uplink && host);
  return [{ address, nodeName: node?.name, ...fields }];
}

/** A Service with one EndpointSlice for each of its families. */
export class Service {
  /** The Service as the API server last returned it. */
  object;
  #lab;
  #ports;
  #sliceFields;

  static async create(lab, name, options = {}) {
    const { endpoints = [], ingress, externalIPs, ports = objects.DEFAULT_PORTS, ...fields } = options;
    const families = fields.ipFamilies?.map((family) => Number(family.at(-1))) ?? lab.families;
    const fresh = (range) => inFamilies(families, range.host(lab.nextHostNumber(range)));
    const service = new Service();
    service.#lab = lab;
    service.#ports = ports;
    service.#sliceFields = { namespace: fields.namespace, labels: fields.labels };
    service.object = await lab.api.create(
      objects.service(name, {
        ipFamilyPolicy: families.length > 1 ? 'RequireDualStack' : 'SingleStack',
        externalIPs: externalIPs === true ? fresh(EXTERNAL_IP_RANGE) : externalIPs,
        ports,
        ...fields,
      }),
    );
    if (fields.type === 'LoadBalancer') await service.setIngress(ingress ?? fresh(LOAD_BALANCER_RANGE));
    await service.setEndpoints(endpoints);
    return service;
  }

  get name() {
    return this.object.metadata.name;
  }

  get fullName() {
    return `${this.object.metadata.namespace}/${this.name}`;
  }

  get clusterIP() {
    return byFamily(this.object.spec.clusterIPs);
  }

  get externalIP() {
    return byFamily(this.object.spec.externalIPs);
  }

  get loadBalancerIP() {
    return byFamily(this.object.status.loadBalancer.ingress?.flatMap(({ ip }) => ip ?? []));
  }

  /** The first port's. The default TCP and UDP ports share theirs. */
  get nodePort() {
    return this.object.spec.ports[0].nodePort;
  }

  get healthCheckNodePort() {
    return this.object.spec.healthCheckNodePort;
  }

  /** Replaces the endpoints, and the slices' ports if the Service's `ports` are given. */
  async setEndpoints(endpoints, ports = this.#ports) {
    this.#ports = ports;
    await Promise.all(this.#slices(endpoints).map((slice) => this.#lab.api.put(slice)));
  }

  async setIngress(entries) {
    this.object = await this.#lab.api.setIngress(this.object, entries);
  }

  /** A merge patch of the Service, such as `{ spec: { externalTrafficPolicy: 'Local' } }`. */
  async patch(change) {
    this.object = await this.#lab.api.patch(this.object, change);
  }

  async delete() {
    await Promise.all([this.object, ...this.#slices([])].map((object) => this.#lab.api.delete(object)));
  }

  #slices(endpoints) {
    return this.object.spec.ipFamilies.map((addressType) => {
      const family = Number(addressType.at(-1));
      return objects.endpointSlice(this.name, {
        ...this.#sliceFields,
        family,
        ports: objects.slicePorts(this.#ports),
        endpoints: endpoints.flatMap((endpoint) => endpointsOf(endpoint, family)),
      });
    });
  }
}
