// The balancing options that go beyond kube-proxy's random choice, and the annotations that set them.

import { ANNOTATION_PREFIX, type Annotations, type Protocol, type ServiceRecord } from '../kube/records.js';
import { parsePeriod, PERIOD_EXPECTED } from '../support/duration.js';
import { nearestName } from '../support/nearest.js';
import { quoted, type Report } from './problems.js';

export const ALGORITHMS = ['random', 'maglev', 'least-connections'] as const;

export interface Balancing {
  readonly algorithm: (typeof ALGORITHMS)[number];
  readonly sideline: boolean;
  readonly weights: boolean;
  /** For both periods, 0 turns the option off. */
  readonly slowStartSeconds: number;
  readonly drainDeadlineSeconds: number;
}

export const PLAIN_BALANCING: Balancing = {
  algorithm: 'random',
  sideline: false,
  weights: false,
  slowStartSeconds: 0,
  drainDeadlineSeconds: 0,
};

/** With more backends, each has so few positions in the Maglev table that shares differ by more than 5 %. */
const MAX_MAGLEV_BACKENDS = 800;
/** Each port has up to four Maglev tables, and other Services wait while they are filled. */
const MAX_MAGLEV_PORTS = 32;

interface Option {
  readonly field: keyof Balancing;
  readonly expected: string;
  parse(text: string): Balancing[keyof Balancing] | undefined;
}

const SWITCH = {
  expected: 'true or false',
  parse: (text: string) => (text === 'true' || text === 'false' ? text === 'true' : undefined),
};
const PERIOD = { expected: PERIOD_EXPECTED, parse: parsePeriod };

const OPTIONS = new Map<string, Option>(
  Object.entries({
    algorithm: {
      field: 'algorithm',
      expected: ALGORITHMS.join(', '),
      parse: (text) => ALGORITHMS.find((algorithm) => algorithm === text),
    },
    sideline: { field: 'sideline', ...SWITCH },
    weights: { field: 'weights', ...SWITCH },
    'slow-start': { field: 'slowStartSeconds', ...PERIOD },
    'drain-deadline': { field: 'drainDeadlineSeconds', ...PERIOD },
  } satisfies Record<string, Option>).map(([name, option]) => [ANNOTATION_PREFIX + name, option]),
);

/** Picks the balancing fields out of a larger object, such as the settings. */
export function balancingIn(source: Balancing): Balancing {
  const { algorithm, sideline, weights, slowStartSeconds, drainDeadlineSeconds } = source;
  return { algorithm, sideline, weights, slowStartSeconds, drainDeadlineSeconds };
}

export function hasAny(annotations: Annotations): boolean {
  for (const key in annotations) return key !== '';
  return false;
}

/** An annotation that cannot be read is reported, and leaves the default in force. */
export function balancingOf(
  service: ServiceRecord,
  defaults: Balancing | undefined,
  report: Report,
): Balancing {
  let balancing = defaults ?? PLAIN_BALANCING;
  if (!hasAny(service.annotations)) return balancing;
  for (const [key, text] of Object.entries(service.annotations)) {
    const option = OPTIONS.get(key);
    const value = option?.parse(text.trim().toLowerCase());
    if (option && value !== undefined) {
      balancing = { ...balancing, [option.field]: value };
    } else if (option) {
      report('InvalidAnnotation', `${key}: ${quoted(text)} is ignored; give ${option.expected}`);
    } else {
      const nearest = nearestName(key, [...OPTIONS.keys()]);
      report(
        'InvalidAnnotation',
        `${quoted(key)} is no annotation of a Service${nearest ? `; did you mean ${nearest}?` : ''}`,
      );
    }
  }
  return balancing;
}

/**
 * The requested options that can apply to one port. `ports` is the Service's number of ports, and `backends`
 * is the size of this port's largest backend set.
 */
export function forPort(
  requested: Balancing,
  protocol: Protocol,
  { ports, backends }: { ports: number; backends: number },
  report: Report,
): Balancing {
  let balancing = requested;
  if (protocol !== 'TCP' && (requested.sideline || requested.drainDeadlineSeconds > 0)) {
    balancing = { ...balancing, sideline: false, drainDeadlineSeconds: 0 };
  }
  if (requested.algorithm !== 'maglev') return balancing;
  // Maglev turns slow start off: each node would ramp up on its own clock, and nodes would choose
  // differently.
  if (backends <= MAX_MAGLEV_BACKENDS && ports <= MAX_MAGLEV_PORTS)
    return { ...balancing, slowStartSeconds: 0 };
  report(
    'TooManyForMaglev',
    ports > MAX_MAGLEV_PORTS
      ? `Maglev takes at most ${MAX_MAGLEV_PORTS} ports of a Service, so backends are chosen at random`
      : `Maglev takes at most ${MAX_MAGLEV_BACKENDS} backends, so they are chosen at random`,
  );
  return { ...balancing, algorithm: 'random' };
}

/** The options that differ from kube-proxy's behaviour, named as their flags are. */
export function optionsInForce(balancing: Balancing): string[] {
  return [
    balancing.algorithm !== 'random' && balancing.algorithm,
    balancing.sideline && 'sideline',
    balancing.weights && 'weights',
    balancing.slowStartSeconds > 0 && 'slow-start',
    balancing.drainDeadlineSeconds > 0 && 'drain-deadline',
  ].filter((name) => name !== false);
}
