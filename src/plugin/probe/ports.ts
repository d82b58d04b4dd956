// Says which ports a refusing pod declares, and which one its Service calls. A node knows neither.
import type { V1EndpointSlice, V1Pod, V1Service } from '@kubernetes/client-node';
import type { Probe } from '../../cli/probe/report.js';
import { pathOf, type Api } from '../../migration/api.js';
import { canonicalAddress } from '../../support/address.js';
import { listOf } from '../../support/words.js';

const MOST_PODS = 3;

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

function declaredBy({ metadata, spec }: V1Pod, address: string): string {
  const ports = [...(spec?.initContainers ?? []), ...(spec?.containers ?? [])]
    .flatMap((container) => container.ports ?? [])
    .map(({ containerPort, protocol, name }) => `${containerPort}/${protocol}${name ? ` (${name})` : ''}`);
  return `${address} is the pod ${metadata?.namespace}/${metadata?.name}, which declares ${listOf(ports) || 'no port'}.`;
}

/** Notes for a probe. None unless nothing listens at some backend. */
export async function notesOnPorts(api: Api, probe: Probe): Promise<string[]> {
  const refusing = probe.backends.filter(({ cause }) => cause === 'target_port' || cause === 'not_listening');
  if (refusing.length === 0 || !probe.service) return [];
  const [namespace, name] = probe.service.split('/');
  const [service, slices] = await Promise.all([
    api.find<V1Service>(pathOf('services', namespace, name)),
    api.list<V1EndpointSlice>(pathOf('endpointslices', namespace), {
      labelSelector: `kubernetes.io/service-name=${name}`,
    }),
  ]);
  const endpoints = slices.flatMap((slice) => slice.endpoints ?? []);
  const pods = refusing.slice(0, MOST_PODS).map(async ({ address }) => {
    const { targetRef } =
      endpoints.find(({ addresses: [own = ''] }) => canonicalAddress(own) === address) ?? {};
    if (targetRef?.kind !== 'Pod' || !targetRef.name) return [];
    const pod = await api.find<V1Pod>(pathOf('pods', targetRef.namespace ?? namespace, targetRef.name));
    return pod ? declaredBy(pod, address) : [];
  });
  return [...targetPortOf(probe, service), ...(await Promise.all(pods)).flat()];
}
