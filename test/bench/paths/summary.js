// From samples to medians, ratios, tables and a chart.
import { barChart } from '../chart.js';
import { formatNumber, markdownTable, quantile } from '../report.js';
import { CONTENDERS } from './contenders.js';
import { MEASURES, PATHS } from './measures.js';

const FIGURES = Object.assign({}, ...Object.values(MEASURES).map(({ figures }) => figures));
const CHARTED = [
  ['connections', 'pod-local'],
  ['throughput', 'pod-local'],
  ['connections', 'outside-remote'],
  ['packets', 'outside-remote'],
];

const spreadOf = (values) => ({
  median: quantile(values, 0.5),
  low: quantile(values, 0.25),
  high: quantile(values, 0.75),
});

function baselineOf(figure, path, samples) {
  const sign = FIGURES[figure].lowerIsBetter ? -1 : 1;
  const candidates = PATHS[path].baseline ? [PATHS[path].baseline] : ['iptables', 'nftables'];
  const merit = (name) => sign * quantile(samples[name], 0.5);
  return candidates.filter((name) => samples[name]).sort((a, b) => merit(b) - merit(a))[0];
}

/** `samples[figure][path][contender]` has a value for each round. A ratio is taken within each round. */
export function summarise(samples) {
  return Object.entries(samples).flatMap(([figure, byPath]) =>
    Object.entries(byPath).flatMap(([path, byContender]) =>
      Object.entries(byContender).map(([contender, values]) => {
        const baseline =
          CONTENDERS[contender].crowded && byContender.veer ? 'veer' : baselineOf(figure, path, byContender);
        const ratio =
          baseline && spreadOf(values.map((value, round) => value / byContender[baseline][round]));
        return { figure, path, contender, ...spreadOf(values), baseline, ratio, values };
      }),
    ),
  );
}

function cellOf(result) {
  if (!result) return '-';
  const { median, low, high, ratio, baseline, contender } = result;
  const figure = `${formatNumber(median)} ±${Math.round((50 * (high - low)) / median)}%`;
  return ratio && baseline !== contender ? `${figure} **${ratio.median.toFixed(2)}**` : figure;
}

export function tablesOf(results) {
  const distinct = (items, field) => [...new Set(items.map((item) => item[field]))];
  return distinct(results, 'figure').map((figure) => {
    const own = results.filter((result) => result.figure === figure);
    const contenders = distinct(own, 'contender');
    const rows = distinct(own, 'path').map((path) => [
      PATHS[path].label,
      ...contenders.map((name) =>
        cellOf(own.find((result) => result.path === path && result.contender === name)),
      ),
    ]);
    return markdownTable([FIGURES[figure].label, ...contenders.map((name) => CONTENDERS[name].label)], rows);
  });
}

export function chartOf(results) {
  const panels = CHARTED.map(([figure, path]) => ({
    title: `${PATHS[path].label}: ${FIGURES[figure].label}`,
    bars: results
      .filter(
        (result) => result.figure === figure && result.path === path && !CONTENDERS[result.contender].crowded,
      )
      .map(({ contender, median }) => ({
        label: CONTENDERS[contender].label,
        value: median,
        highlight: CONTENDERS[contender].proxy === 'veer',
      })),
  }));
  return barChart(panels.filter(({ bars }) => bars.length > 0));
}
