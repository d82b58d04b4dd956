// Turns the scale benchmark's results into tables and a chart.
import { barChart } from '../chart.js';
import { markdownTable } from '../../test/support/report.js';

const MEASURES = {
  startSeconds: 'Start to serving (s)',
  changeMs: 'One change (ms)',
  steadyMb: 'Steady memory (MB)',
  peakMb: 'Peak memory (MB)',
  mapsMb: 'Maps (MB)',
  idleCpuPercent: 'Idle CPU (%)',
  stallMs: 'Longest stall (ms)',
};
const COMPARED = ['startSeconds', 'changeMs', 'steadyMb'];

const sizeOf = ({ services, replayed }) =>
  `${services.toLocaleString('en-US')}${replayed ? ' replayed' : ''}`;
const overLimit = ({ overLimitSeconds }) => overLimitSeconds && `over ${overLimitSeconds} s`;

function sizeTable(sizes) {
  const keys = Object.keys(MEASURES);
  const cell = (row, key) => row[key] ?? (key === 'startSeconds' ? overLimit(row) : undefined);
  return markdownTable(
    ['Services', 'Proxy', ...Object.values(MEASURES)],
    sizes.map((row) => [sizeOf(row), row.proxy, ...keys.map((key) => cell(row, key))]),
  );
}

/** veer's figure over that of the better peer, among those that finished. */
function ratioTable(sizes) {
  const rows = sizes
    .filter((row) => row.proxy === 'veer' && !overLimit(row))
    .flatMap((own) => {
      const peers = sizes.filter(
        (row) => row.proxy !== 'veer' && sizeOf(row) === sizeOf(own) && !overLimit(row),
      );
      const ratio = (key) => own[key] / Math.min(...peers.map((peer) => peer[key]));
      return peers.length > 0 ? [[sizeOf(own), ...COMPARED.map(ratio)]] : [];
    });
  return (
    rows.length > 0 && markdownTable(['veer / better peer', 'Start', 'One change', 'Steady memory'], rows)
  );
}

function rollingTable(rolling) {
  return markdownTable(
    ['Rolling', 'Updates a second', 'CPU (%)', 'Backlog (ms)'],
    rolling.map((row) => [row.proxy, row.updatesPerSecond, row.cpuPercent, row.backlogMs ?? overLimit(row)]),
  );
}

export function tablesOf({ machine, sizes, rolling }) {
  const tables = [sizeTable(sizes), ratioTable(sizes), rolling.length > 0 && rollingTable(rolling)];
  return [machine, ...tables.filter(Boolean)].join('\n\n');
}

export function chartOf({ sizes }) {
  const barsOf = (row, key) => {
    const bar = { label: `${row.proxy}, ${sizeOf(row)}`, highlight: row.proxy === 'veer' };
    if (!overLimit(row)) return { ...bar, value: row[key] };
    return key === 'startSeconds' ? { ...bar, value: row.overLimitSeconds, text: overLimit(row) } : [];
  };
  const rows = sizes.filter(({ services }) => services > 0);
  return barChart(
    COMPARED.map((key) => ({ title: MEASURES[key], bars: rows.flatMap((row) => barsOf(row, key)) })),
  );
}
