// Says which ports a refusing pod declares, and which one its Service calls. A node knows neither.
import type { V1ContainerPort, V1EndpointSlice, V1Pod, V1Service } from '@kubernetes/client-node';
import { LISTEN_FIX } from '../../cli/probe/causes.js';
import type { BackendProbe, Probe } from '../../cli/probe/report.js';
import { pathOf, type Api } from '../../migration/api.js';
import { canonicalAddress } from '../../support/address.js';
import { listOf } from '../../support/words.js';

const MOST_PODS = 3;
const NAME_FIX = "set the Service's targetPort to the name or number of a port that its pods declare";

function targetPortOf({ service: name, destination }: Probe, service: V1Service | undefined): string[] {
  const ports = (service?.spec?.ports ?? []).filter(({ protocol }) => protocol === destination.protocol);
  const own =
    ports.find(({ port }) => port === destination.port) ??
    ports.find(({ nodePort }) => nodePort === destination.port);
  // Without a selector, the EndpointSlices give the port.
  return own && service?.spec?.selector
    ? [`Port ${own.port} of ${name} has the targetPort ${own.targetPort}.`]
    : [];
}

const portsOf = ({ spec }: V1Pod): V1ContainerPort[] =>
  [...(spec?.initContainers ?? []), ...(spec?.containers ?? [])].flatMap(
    (container) => container.ports ?? [],
  );

function declaredBy(pod: V1Pod, address: string): string {
  const { metadata } = pod;
  const ports = portsOf(pod).map(
    ({ containerPort, protocol, name }) => `${containerPort}/${protocol}${name ? ` (${name})` : ''}`,
  );
  return `${address} is the pod ${metadata?.namespace}/${metadata?.name}, which declares ${listOf(ports) || 'no port'}.`;
}

/** The endpoints at which nothing listens, or else those that lack the port, as with a named targetPort that no pod has. */
function suspectsOf({
  backends,
  explanation,
}: Probe): readonly { address: string; port: number | undefined }[] {
  const others = explanation?.endpoints?.others;
  if (others)
    return explanation.reason === 'no_backend' ? others.filter(({ port }) => port === undefined) : [];
  return backends.filter(({ cause }) => cause === 'target_port' || cause === 'not_listening');
}

/** The same probe with notes on the ports, and a better fix if they show one. */
export async function withPorts(api: Api, probe: Probe): Promise<Probe> {
  const suspects = suspectsOf(probe).slice(0, MOST_PODS);
  if (suspects.length === 0 || !probe.service) return probe;
  const [namespace, name] = probe.service.split('/');
  const [service, slices] = await Promise.all([
    api.find<V1Service>(pathOf('services', namespace, name)),
    api.list<V1EndpointSlice>(pathOf('endpointslices', namespace), {
      labelSelector: `kubernetes.io/service-name=${name}`,
    }),
  ]);
  const endpoints = slices.flatMap((slice) => slice.endpoints ?? []);
  const found = await Promise.all(
    suspects.map(async ({ address, port }) => {
      const { targetRef } =
        endpoints.find(({ addresses: [own = ''] }) => canonicalAddress(own) === address) ?? {};
      if (targetRef?.kind !== 'Pod' || !targetRef.name) return [];
      const pod = await api.find<V1Pod>(pathOf('pods', targetRef.namespace ?? namespace, targetRef.name));
      return pod
        ? {
            note: declaredBy(pod, address),
            declaresIt: portsOf(pod).some(
              (each) => each.containerPort === port && each.protocol === probe.destination.protocol,
            ),
          }
        : [];
    }),
  );
  const pods = found.flat();
  const notes = [...targetPortOf(probe, service), ...pods.map(({ note }) => note), ...probe.notes];
  if (probe.explanation) return { ...probe, notes, fix: pods.length > 0 ? NAME_FIX : probe.fix };
  const isRightPort = pods.length > 0 && pods.every(({ declaresIt }) => declaresIt);
  if (!isRightPort || probe.backends[0]?.cause !== 'target_port') return { ...probe, notes };
  const backends = probe.backends.map((each): BackendProbe => ({
    ...each,
    cause: 'not_listening',
    fix: LISTEN_FIX,
  }));
  return { ...probe, notes, backends, fix: LISTEN_FIX };
}
