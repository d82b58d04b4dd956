// The paths that are measured: which client calls which backend, and by which address.
const direct =
  ({ pod }) =>
  (port) => [pod.ip[4], port];
const clusterIP = ({ proxy }, target) =>
  proxy === 'none' ? direct(target) : (port) => [target.service.clusterIP[4], port];
const nodePort = ({ proxy, entry }, target) =>
  proxy === 'none'
    ? direct(target)
    : (port) => [entry.ip[4], target.service.object.spec.ports.find((each) => each.port === port).nodePort];

const fromPod = (contender) => contender.client;
const fromOutside = (contender) => contender.entry.lab.ext;

/** Calico's fixture opens one port, so the guarded backend serves on that whatever the measure. */
const policyPort = (contender, target) => () => clusterIP(contender, target)(target.port);

/**
 * `from` gives the client. `via` gives a function from a server's port to the address and port to call.
 * `target` names the contender's backend: `near` on its entry node, `far` on its other one, or one that
 * the `scenario` adds.
 */
export const PATHS = {
  'pod-local': { label: 'Pod to cluster IP, same node', from: fromPod, via: clusterIP, target: 'near' },
  'pod-remote': { label: 'Pod to cluster IP, across nodes', from: fromPod, via: clusterIP, target: 'far' },
  node: { label: 'Node to cluster IP', from: ({ entry }) => entry, via: clusterIP, target: 'far' },
  'outside-local': { label: 'Node port, local backend', from: fromOutside, via: nodePort, target: 'near' },
  'outside-remote': { label: 'Node port, remote backend', from: fromOutside, via: nodePort, target: 'far' },
  hairpin: {
    label: 'Hairpin',
    from: ({ near }) => near.pod,
    via: clusterIP,
    target: 'near',
    without: ['none'],
  },
  direct: {
    label: "Not a Service's: pod to pod",
    from: fromPod,
    via: (_, target) => direct(target),
    target: 'near',
    baseline: 'none',
  },
  uncached: {
    label: 'Pod to cluster IP, no verdict cached',
    from: fromPod,
    via: clusterIP,
    target: 'near',
    scenario: 'uncached',
  },
  policy: {
    label: 'Pod to cluster IP, Calico policy',
    from: fromPod,
    via: policyPort,
    target: 'guarded',
    scenario: 'policy',
  },
};

/** The client of a path, and its `to(port)`. */
export function endsOf(path, contender, target = contender[PATHS[path].target]) {
  return { client: PATHS[path].from(contender), to: PATHS[path].via(contender, target) };
}
