// Which measures run on which paths, with which contenders and for how many rounds.
import { CONTENDERS } from './contenders.js';
import { MEASURES } from './measures.js';
import { PATHS } from './paths.js';

const OTHER_ROUNDS = 11;

const row = (label, measure, path, rounds) => ({ label, measure, path, rounds });

/** The cases that get most of the time. */
export const HEADLINES = [
  row('Pod to cluster IP, connections/s', 'connections', 'pod-local', 101),
  row('The same, under Calico-shaped policy rules', 'connections', 'policy', 101),
  row('The same, when no verdict is ever cached', 'connections', 'uncached', 101),
  row('Node port to a remote backend, connections/s', 'connections', 'outside-remote', 101),
  row('The same, iperf3', 'iperf3', 'outside-remote', 41),
  row("The same, the entry node's CPU for a download", 'download', 'outside-remote', 11),
  row('Pod to cluster IP, round trip', 'latency', 'pod-local', 41),
  row('UDP query and answer, each on a new socket', 'udp', 'pod-local', 101),
  row('Pod to cluster IP, iperf3', 'iperf3', 'pod-local', 101),
  row("Not a Service's, connections/s against no proxy", 'connections', 'direct', 101),
  row('50 clients over 20 backends, connections/s', 'fleet', 'pod-local', 21),
  row('Both cores, connections/s', 'both-cores', 'pod-local', 31),
  row('nginx under wrk, keep-alive', 'nginx-keepalive', 'pod-local', 31),
  row('nginx under wrk, no keep-alive', 'nginx-close', 'pod-local', 31),
];

function participantsOf({ measure, path }, { contenders, other }) {
  const { baseline, without = [] } = PATHS[path];
  const canRun = (name) => {
    const { only = [path], measures = [measure] } = CONTENDERS[name];
    return !without.includes(name) && only.includes(path) && measures.includes(measure);
  };
  const isWanted = (name) => {
    if (name === 'other') return Boolean(other);
    // A path with a baseline of its own needs no kube-proxy.
    return (
      contenders?.includes(name) ?? (!baseline || name === baseline || CONTENDERS[name].proxy === 'veer')
    );
  };
  return Object.keys(CONTENDERS).filter((name) => canRun(name) && isWanted(name));
}

/** Each case is `{ measure, path, scenario, rounds }`. `rounds` has a number for each contender that takes part. */
export function selectCases(options) {
  const cases = [];
  for (const measure of Object.keys(MEASURES).filter((name) => options.measures?.includes(name) ?? true)) {
    const { paths, usualPaths = paths, scenario } = MEASURES[measure];
    for (const path of paths) {
      const headline = HEADLINES.find((each) => each.measure === measure && each.path === path);
      if (options.headline && !headline) continue;
      if (!(options.paths?.includes(path) ?? (headline || usualPaths.includes(path)))) continue;
      const roundsOf = (name) =>
        options.rounds ?? Math.min(headline?.rounds ?? OTHER_ROUNDS, CONTENDERS[name].rounds ?? Infinity);
      const rounds = participantsOf({ measure, path }, options).map((name) => [name, roundsOf(name)]);
      if (rounds.length === 0) continue;
      cases.push({
        measure,
        path,
        scenario: scenario ?? PATHS[path].scenario ?? 'plain',
        rounds: Object.fromEntries(rounds),
      });
    }
  }
  return cases;
}
