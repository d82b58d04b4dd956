// Looks up the pods, workloads and Services that an operator names.
import type { V1Deployment, V1LabelSelector, V1Pod, V1Service } from '@kubernetes/client-node';
import { serviceNamed } from '../cli/explain/query.js';
import { hasCode, pathOf, selectorOf, type Api, type Stored } from '../migration/api.js';
import { nameOf } from '../migration/nodes.js';
import { OperatorError } from '../support/errors.js';
import { nearestName } from '../support/nearest.js';
import { listOf } from '../support/words.js';

export type Pod = Stored<V1Pod>;
export type Service = Stored<V1Service>;

/** kubectl's short name for each kind. It also takes the singular and the plural. */
const SHORT_NAMES = {
  pods: 'po',
  services: 'svc',
  deployments: 'deploy',
  statefulsets: 'sts',
  daemonsets: 'ds',
  replicasets: 'rs',
  jobs: 'job',
} as const;
type Kind = keyof typeof SHORT_NAMES;

/** One thing that a name may stand for. */
export interface Reference {
  readonly kind: Kind;
  readonly namespace: string;
  readonly name: string;
}

export type Found = Reference & {
  /** The other workloads have a Deployment's selector and template. */
  readonly object: Pod | Service | Stored<V1Deployment>;
};

const NAME = /^(?:([a-z\d][a-z\d.-]*)\/)?([a-z\d][a-z\d.-]*)$/;
/** A suggestion is not worth a long list. */
const MOST_GUESSES = 500;

export const titleOf = ({ kind, namespace, name }: Reference): string =>
  `${kind.slice(0, -1)} ${namespace}/${name}`;

function kindNamed(word: string): Kind | undefined {
  const typed = word.replace(/\.(apps|batch)$/, '');
  return (Object.keys(SHORT_NAMES) as Kind[]).find((kind) =>
    [kind, kind.slice(0, -1), SHORT_NAMES[kind]].includes(typed),
  );
}

/**
 * What a name may stand for, the likeliest first. `kinds` are tried where it names none. A Service's bare name is in
 * `dnsNamespace`, and any other in `namespace`.
 */
export function referencesOf(
  text: string,
  kinds: readonly Kind[],
  namespace: string,
  dnsNamespace = namespace,
): Reference[] {
  const [, prefix, name] = NAME.exec(text) ?? [];
  if (name === undefined) return [];
  const plain = kinds.flatMap((kind): Reference[] => {
    if (kind !== 'services')
      return name.endsWith('.') ? [] : [{ kind, namespace: prefix ?? namespace, name }];
    const [own, service] = serviceNamed(text, dnsNamespace)?.split('/') ?? [];
    return own && service ? [{ kind, namespace: own, name: service }] : [];
  });
  const kind = prefix && kindNamed(prefix);
  // A namespace may have a kind's name, such as "jobs".
  return kind ? [{ kind, namespace, name }, ...plain] : plain;
}

async function notFound(api: Api, references: readonly Reference[]): Promise<OperatorError> {
  const [{ kind, namespace, name }] = references as [Reference];
  const likely = references.filter((each) => each.namespace === namespace && each.name === name);
  const kinds = listOf(likely.map((each) => each.kind.slice(0, -1))).replace(' and ', ' or ');
  const problem = `there is no ${kinds} ${name} in the namespace ${namespace}`;
  const some = (path: string, query = '') =>
    api.get<{ items: Pod[] }>(`${path}?limit=${MOST_GUESSES}${query}`).then(
      ({ items }) => items,
      () => [],
    );
  const [[elsewhere], ...nearby] = await Promise.all([
    some(pathOf(kind), `&fieldSelector=metadata.name%3D${name}`),
    ...likely.map((each) => some(pathOf(each.kind, namespace))),
  ]);
  if (elsewhere)
    return new OperatorError(problem, `there is one in the namespace ${elsewhere.metadata.namespace}`);
  const guess = nearestName(name, nearby.flat().map(nameOf));
  return new OperatorError(problem, guess ? `did you mean ${guess}?` : 'check its name and namespace');
}

/** Those of the references that exist, in their order. It rejects if none does. */
export async function findAll(api: Api, references: readonly Reference[]): Promise<[Found, ...Found[]]> {
  const results = await Promise.allSettled(
    references.map(({ kind, namespace, name }) => api.find<Pod>(pathOf(kind, namespace, name))),
  );
  const found: Found[] = [];
  for (const [index, result] of results.entries()) {
    if (result.status === 'fulfilled') {
      if (result.value) found.push({ ...references[index]!, object: result.value });
    } else if (index === 0 || !hasCode(result.reason, 403)) {
      // A user need not have the right to read what the name is less likely to stand for.
      throw result.reason;
    }
  }
  if (found.length === 0) throw await notFound(api, references);
  return found as [Found, ...Found[]];
}

function selectorText({ matchLabels, matchExpressions = [] }: V1LabelSelector): string {
  const terms = matchExpressions.map(({ key, operator, values }) => {
    if (values?.length) return `${key} ${operator.toLowerCase()} (${values.join()})`;
    return operator === 'Exists' ? key : `!${key}`;
  });
  return [selectorOf(matchLabels), ...terms].filter(Boolean).join();
}

/** The pod itself, or the pods that a workload or a Service selects. */
export async function podsBehind(api: Api, { kind, namespace, object }: Found): Promise<Pod[]> {
  if (kind === 'pods') return [object as Pod];
  const labelSelector =
    kind === 'services'
      ? selectorOf((object as Service).spec?.selector)
      : selectorText((object as V1Deployment).spec!.selector);
  return labelSelector ? api.list<V1Pod>(pathOf('pods', namespace), { labelSelector }) : [];
}

/** The Services that select a pod, or a workload's pods. */
export async function servicesBefore(api: Api, { kind, namespace, object }: Found): Promise<Service[]> {
  const { labels = {} } = (kind === 'pods' ? object : (object as V1Deployment).spec!.template).metadata ?? {};
  return (await api.list<V1Service>(pathOf('services', namespace))).filter(({ spec }) => {
    const wanted = Object.entries(spec?.selector ?? {});
    return wanted.length > 0 && wanted.every(([key, value]) => labels[key] === value);
  });
}

/** Says which one was taken, if a name stands for two things that a reader could confuse. */
export function ambiguity([first, ...others]: readonly [Found, ...Found[]]): string[] {
  const other = others.find(({ kind }) => kind === 'pods' || first.kind === 'pods');
  if (!other) return [];
  const spelled = `${other.kind.slice(0, -1)}/${other.name}`;
  return [`Taking the ${titleOf(first)}. For the ${titleOf(other)}, write ${spelled}.`];
}
