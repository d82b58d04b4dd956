// Merges the nodes' reports of `veer doctor`, so that a fault that many nodes have is read once.
import type { Report } from '../../cli/doctor/doctor.js';
import { countFindings, fixLine, headline, INDENT } from '../../cli/doctor/report.js';
import { paint } from '../../cli/output/output.js';
import { groupBy } from '../../support/group.js';
import { counted, listOf } from '../../support/words.js';
import type { Gaps } from '../fleet.js';

const MOST_WORDINGS = 3;

type OnNodes<T> = T & { readonly nodes: readonly string[] };
type Finding = OnNodes<Report['findings'][number]>;

export interface ClusterReport extends Gaps {
  /** True when every node answered, and no finding is an error. */
  readonly healthy: boolean;
  /** The nodes that answered. */
  readonly nodes: readonly string[];
  readonly findings: readonly Finding[];
  readonly unchecked: readonly OnNodes<Report['unchecked'][number]>[];
  /** The checks that passed on all of `nodes`. */
  readonly passed: readonly string[];
}

function gather<T extends object>(
  reports: ReadonlyMap<string, Report>,
  itemsOf: (report: Report) => readonly T[],
): OnNodes<T>[] {
  const all = [...reports].flatMap(([node, report]) => itemsOf(report).map((item) => ({ node, item })));
  return groupBy(all, ({ item }) => JSON.stringify(item)).map((same) => ({
    ...same[0].item,
    nodes: [...new Set(same.map(({ node }) => node))],
  }));
}

export function mergeReports(reports: ReadonlyMap<string, Report>, gaps: Gaps): ClusterReport {
  const all = [...reports.values()];
  const isError = ({ severity }: Finding) => Number(severity === 'error');
  return {
    healthy: gaps.failedNodes.length === 0 && all.every(({ healthy }) => healthy),
    nodes: [...reports.keys()],
    findings: gather(reports, ({ findings }) => findings).sort((a, b) => isError(b) - isError(a)),
    unchecked: gather(reports, ({ unchecked }) => unchecked),
    passed: (all[0]?.passed ?? []).filter((check) => all.every(({ passed }) => passed.includes(check))),
    ...gaps,
  };
}

/** One fault reads differently on each node, in the node's name, its addresses and devices, and counts. */
function shapeOf({ severity, check, problem, nodes }: Finding): string {
  const words = problem
    .split(/[\s,;()"]+/)
    .map((word) => (/\d/.test(word) || nodes.includes(word) ? '' : word));
  return [severity, check, ...words].join(' ');
}

export function describeReports({
  nodes,
  findings,
  unchecked,
  passed,
  failedNodes,
}: ClusterReport): string[] {
  const where = (items: readonly OnNodes<object>[]): string => {
    const some = [...new Set(items.flatMap((item) => item.nodes))];
    return some.length === nodes.length && some.length > 2 ? `all ${some.length} nodes` : listOf(some);
  };
  const faults = groupBy(findings, shapeOf);
  const lines = faults.flatMap((alike) => {
    const [{ severity, check, problem, fix }] = alike;
    if (alike.length === 1)
      return [headline(severity, `${check} on ${where(alike)}: ${problem}`), fixLine(fix), ''];
    const [shown, rest] = [alike.slice(0, MOST_WORDINGS), alike.slice(MOST_WORDINGS)];
    return [
      headline(severity, `${check} on ${where(alike)}:`),
      ...shown.flatMap((each, index) => [
        INDENT + paint(`${where([each])}: ${each.problem}`),
        ...(each.fix === shown[index + 1]?.fix ? [] : [fixLine(each.fix)]),
      ]),
      ...(rest.length > 0
        ? [INDENT + paint(`${rest.length} more like these, on ${where(rest)}; -o json has all.`, 'dim')]
        : []),
      '',
    ];
  });
  for (const same of groupBy(unchecked, (each) => [each.why, ...each.nodes].join('\n'))) {
    const checks = same.map(({ check }) => check).join(', ');
    lines.push(paint(`Not checked on ${where(same)} (${same[0].why}): ${checks}`, 'dim'));
  }
  const found = `${countFindings(faults.map(([first]) => first))} on ${counted(nodes.length, 'node')}`;
  const lacking =
    failedNodes.length > 0 ? `${counted(failedNodes.length, 'node')} could not be checked.` : '';
  if (nodes.length === 0) return [lacking];
  return [...lines, `${found}; ${counted(passed.length, 'check')} passed on each. ${lacking}`.trimEnd()];
}
