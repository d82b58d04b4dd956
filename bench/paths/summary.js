// Turns the samples into medians, ratios, tables and a chart.
import { barChart } from '../chart.js';
import { formatNumber, markdownTable, quantile } from '../../test/support/report.js';
import { CONTENDERS } from './contenders.js';
import { MEASURES } from './measures.js';
import { PATHS } from './paths.js';
import { HEADLINES } from './cases.js';

const FIGURES = Object.assign({}, ...Object.values(MEASURES).map(({ figures }) => figures));
const CHARTED = [
  ['connections', 'pod-local'],
  ['throughput', 'pod-local'],
  ['connections', 'outside-remote'],
  ['packets', 'outside-remote'],
];
const HEADLINE_CONTENDERS = ['veer', 'other', 'stack', 'fast', 'tunnel', 'direct', 'none'];

const spreadOf = (values) => ({
  median: quantile(values, 0.5),
  low: quantile(values, 0.25),
  high: quantile(values, 0.75),
});

/** The spread of the ratios within each round. `error` is half of their median's 95 % confidence interval, by ranks. */
function ratioOf(values, baseline) {
  const ratios = values.map((value, round) => value / baseline[round]);
  const reach = Math.min(0.5, 0.98 / Math.sqrt(ratios.length));
  return { ...spreadOf(ratios), error: (quantile(ratios, 0.5 + reach) - quantile(ratios, 0.5 - reach)) / 2 };
}

function baselineOf(figure, path, samples) {
  const candidates = PATHS[path].baseline ? [PATHS[path].baseline] : ['iptables', 'nftables'];
  const [first, second] = candidates.filter((name) => samples[name]);
  if (!second) return first;
  const firstIsHigher = ratioOf(samples[first], samples[second]).median > 1;
  return firstIsHigher === Boolean(FIGURES[figure].lowerIsBetter) ? second : first;
}

/** `samples[figure][path][contender]` has a value for each round. A ratio is taken within each round. */
export function summarise(samples) {
  return Object.entries(samples).flatMap(([figure, byPath]) =>
    Object.entries(byPath).flatMap(([path, byContender]) =>
      Object.keys(CONTENDERS)
        .filter((name) => byContender[name])
        .map((contender) => {
          const values = byContender[contender];
          const baseline =
            CONTENDERS[contender].crowded && byContender.veer
              ? 'veer'
              : baselineOf(figure, path, byContender);
          const ratio = baseline && ratioOf(values, byContender[baseline]);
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

const ratioCell = (ratio) => (ratio ? `${ratio.median.toFixed(2)} ±${ratio.error.toFixed(2)}` : '-');

/** A caption and one table of the headline cases' ratios, or nothing if none of them ran. */
export function headlineTableOf(results) {
  const ran = (name) => results.some(({ contender }) => contender === name);
  const contenders = HEADLINE_CONTENDERS.filter(ran);
  const twoBuilds = ran('veer') && ran('other');
  const rows = HEADLINES.flatMap(({ label, measure, path }) => {
    const [figure] = Object.keys(MEASURES[measure].figures);
    const own = results.filter((result) => result.figure === figure && result.path === path);
    if (own.length === 0) return [];
    const of = (name) => own.find(({ contender }) => contender === name);
    const ratios = contenders.map((name) => of(name)?.ratio);
    if (twoBuilds) ratios.push(ratioOf(of('veer').values, of('other').values));
    return [[label, own[0].values.length, ...ratios.map(ratioCell)]];
  });
  if (rows.length === 0) return [];
  const labels = [
    ...contenders.map((name) => CONTENDERS[name].label),
    ...(twoBuilds ? ['veer / other veer'] : []),
  ];
  return [
    'Median ratios to the faster kube-proxy mode, ± half the 95 % confidence interval.',
    markdownTable(['Measure', 'Rounds', ...labels], rows),
  ];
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
