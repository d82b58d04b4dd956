// Renders a probe as text: a row for each backend, then each cause once, with its fix.
import { formatHostPort } from '../../support/address.js';
import { listOf } from '../../support/words.js';
import { describePing } from '../explain/ping.js';
import { describe as describeExplanation } from '../explain/sentences.js';
import { paint, table } from '../output/output.js';
import type { BackendProbe, Probe } from './report.js';

const nameOf = ({ address, port }: BackendProbe): string => formatHostPort(address, port);

function rowOf(backend: BackendProbe) {
  const { node = '-', result, cause, milliseconds, tries, size, forwarding } = backend;
  const retried = result === 'answered' && tries > 1 ? `, at try ${tries}` : '';
  return [
    nameOf(backend),
    node,
    { text: result + retried, style: cause === 'none' ? 'green' : 'red' } as const,
    milliseconds === undefined ? '-' : `${milliseconds.toFixed(2)} ms`,
    size?.largest ?? '-',
    ...(forwarding
      ? [forwarding.peer ? `${forwarding.by} to ${forwarding.peer}` : forwarding.by, forwarding.sees ?? '-']
      : []),
    cause === 'none' ? '' : cause,
  ];
}

export function describeProbe(probe: Probe): string[] {
  const { ok, summary, backends, explanation, notes, source, destination } = probe;
  const noted = (each: readonly string[]): string[] => each.flatMap((note) => ['', paint(note, 'yellow')]);
  if (explanation) {
    const fix = probe.fix && ` Fix: ${probe.fix}.`;
    const added = notes.filter((note) => !explanation.notes.includes(note));
    return [...describeExplanation(explanation), '', paint(`No packet was sent.${fix}`), ...noted(added)];
  }
  const from =
    source.arrival === 'node'
      ? (probe.node ?? 'this node')
      : `${source.address} on ${probe.node ?? 'this node'}`;
  const to = `${formatHostPort(destination.address, destination.port)} (${destination.protocol})`;
  const forwarded = backends.some(({ forwarding }) => forwarding) ? ['FORWARDING', 'SEES'] : [];
  const lines = [
    paint(summary, ok ? 'green' : 'red'),
    paint(`From ${from} to ${to}${probe.portRange ? `, in the port range ${probe.portRange}` : ''}.`),
    ...(probe.ping && probe.ping.reason !== 'off'
      ? [paint(describePing(destination.address, probe.ping))]
      : []),
    '',
    ...table([
      ['BACKEND', 'NODE', 'RESULT', 'TIME', 'MTU', ...forwarded, ok ? '' : 'CAUSE'],
      ...backends.map(rowOf),
    ]),
  ];
  for (const message of new Set(backends.flatMap((each) => each.message || []))) {
    const alike = backends.filter((each) => each.message === message);
    lines.push(
      '',
      paint(`${listOf(alike.map(nameOf))}:`, 'bold'),
      `  ${paint(message)}`,
      `  Fix: ${paint(alike[0]!.fix)}.`,
    );
  }
  return [...lines, ...noted(notes)];
}
