// Joins the events of several runs of node:test, so that a reporter sees one run.

const TOTAL = /^(tests|suites|pass|fail|cancelled|skipped|todo|duration_ms) ([\d.]+)$/;

const diagnostic = (message) => ({ type: 'test:diagnostic', data: { nesting: 0, message } });

/** Yields each run's events in turn, and then one plan and one summary, with the lines that `lastLines` returns. */
export async function* joinRuns(runs, lastLines) {
  const start = performance.now();
  const totals = new Map();
  let count = 0;
  for (const events of runs) {
    for await (const { type, data } of events) {
      const isTop = data.nesting === 0;
      const total = isTop && type === 'test:diagnostic' && !data.file && TOTAL.exec(data.message);
      if (total) totals.set(total[1], (totals.get(total[1]) ?? 0) + Number(total[2]));
      else if (isTop && (type === 'test:pass' || type === 'test:fail'))
        yield { type, data: { ...data, testNumber: ++count } };
      else if (type !== 'test:summary' && !(isTop && type === 'test:plan')) yield { type, data };
    }
  }
  totals.set('duration_ms', performance.now() - start);
  yield { type: 'test:plan', data: { nesting: 0, count } };
  yield* [...[...totals].map((total) => total.join(' ')), ...lastLines()].map(diagnostic);
}
