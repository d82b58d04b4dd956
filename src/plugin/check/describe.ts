// Prints a check: a matrix of the nodes, or on a large cluster the probes that failed, and then the findings.
import { paint, table, type Cell } from '../../cli/output/output.js';
import type { Family } from '../../support/address.js';
import { counted } from '../../support/words.js';
import { FULL_MESH } from './pairs.js';
import { hasFailed, type CheckFinding, type CheckReport, type Trial } from './report.js';

const MOST_LISTED = 20;
/** Longer names would make the matrix wider than a terminal, so its columns are numbered instead. */
const LONGEST_HEADING = 10;

const resultOf = ({ cause, result, size }: Trial): string =>
  cause === 'large_packets' ? `mtu ${size?.largest}` : result;

function cellOf(trials: readonly Trial[]): Cell {
  const failures = trials.filter(hasFailed);
  if (trials.length === 0) return { text: '-', style: 'dim' };
  if (failures.length === trials.length) return { text: resultOf(failures[0]!), style: 'red' };
  if (failures.length > 0) return { text: `${failures.length} of ${trials.length} fail`, style: 'red' };
  const slowest = Math.max(...trials.map(({ milliseconds = 0 }) => milliseconds));
  return { text: `${slowest.toFixed(1)}ms`, style: 'green' };
}

function matrixOf({ nodes, pairs, dns }: CheckReport, family: Family): string[] {
  const isNumbered = nodes.some((node) => node.length > LONGEST_HEADING);
  const hasDns = dns.some((trial) => trial.family === family);
  const rows = nodes.map((node, index): Cell[] => {
    const isOfRow = (trial: Trial): boolean => trial.from === node && trial.family === family;
    return [
      isNumbered ? `${index + 1} ${node}` : node,
      ...nodes.map((to) => cellOf(pairs.filter((pair) => isOfRow(pair) && pair.to === to))),
      ...(hasDns ? [cellOf(dns.filter(isOfRow))] : []),
    ];
  });
  const headings = nodes.map((node, index) => (isNumbered ? index + 1 : node));
  return [...table([[`${family} FROM \\ TO`, ...headings, ...(hasDns ? ['DNS'] : [])], ...rows]), ''];
}

function failuresOf({ pairs, dns }: CheckReport): string[] {
  const rowOf = (trial: Trial, to: string): Cell[] => [trial.from, to, trial.family, cellOf([trial])];
  const rows = [
    ...pairs.filter(hasFailed).map((pair) => rowOf(pair, pair.to)),
    ...dns.filter(hasFailed).map((query) => rowOf(query, `DNS at ${query.address}`)),
  ];
  if (rows.length === 0) return [];
  const more = rows.length - MOST_LISTED;
  return [
    ...table([['FROM', 'TO', 'FAMILY', 'RESULT'], ...rows.slice(0, MOST_LISTED)]),
    ...(more > 0 ? [`and ${more} more, which -o json lists`] : []),
    '',
  ];
}

const linesOf = ({ problem, evidence, fix }: CheckFinding): string[] => [
  paint(problem, 'red'),
  ...evidence.map((line) => paint(`  ${line}`)),
  paint(`  Fix: ${fix}.`),
  '',
];

export function describeCheck(report: CheckReport): string[] {
  const { nodes, families, sampled, pairs, dns, findings, notes } = report;
  const trials = [...pairs, ...dns];
  const probes = `${counted(trials.length, 'probe')}${sampled ? ', a sample of the pairs' : ''}`;
  const outcome = report.ok
    ? 'all answered'
    : `${trials.filter(hasFailed).length} failed, ${counted(findings.length, 'finding')}`;
  return [
    ...(nodes.length > FULL_MESH
      ? failuresOf(report)
      : families.flatMap((family) => matrixOf(report, family))),
    ...findings.flatMap(linesOf),
    ...notes.map((note) => paint(`Note: ${note}`, 'dim')),
    paint(`${counted(nodes.length, 'node')}, ${probes}: ${outcome}.`, report.ok ? 'green' : undefined),
  ];
}
