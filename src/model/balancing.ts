// The balancing options that go beyond kube-proxy's random choice, and the annotations that set them.

import type { Protocol, ServiceRecord } from '../kube/records.js';
import { parsePeriod, PERIOD_EXPECTED } from '../support/duration.js';
import { hasAny, oneOf, readAnnotation, SWITCH, type AnnotationName, type Syntax } from './annotations.js';
import type { Report } from './problems.js';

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

const ALGORITHM = oneOf(ALGORITHMS);
const PERIOD: Syntax<number> = { expected: PERIOD_EXPECTED, parse: parsePeriod };

/** Picks the balancing fields out of a larger object, such as the settings. */
export function balancingIn(source: Balancing): Balancing {
  const { algorithm, sideline, weights, slowStartSeconds, drainDeadlineSeconds } = source;
  return { algorithm, sideline, weights, slowStartSeconds, drainDeadlineSeconds };
}

export function balancingOf(
  { annotations }: ServiceRecord,
  defaults: Balancing | undefined,
  report: Report,
): Balancing {
  const base = defaults ?? PLAIN_BALANCING;
  if (!hasAny(annotations)) return base;
  const read = <T>(name: AnnotationName, syntax: Syntax<T>) =>
    readAnnotation(annotations, name, syntax, report);
  return {
    algorithm: read('algorithm', ALGORITHM) ?? base.algorithm,
    sideline: read('sideline', SWITCH) ?? base.sideline,
    weights: read('weights', SWITCH) ?? base.weights,
    slowStartSeconds: read('slow-start', PERIOD) ?? base.slowStartSeconds,
    drainDeadlineSeconds: read('drain-deadline', PERIOD) ?? base.drainDeadlineSeconds,
  };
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
