// Draws the benchmarks' bar charts.
import { formatNumber } from '../test/support/report.js';

const WIDTH = 760;
const LABEL_WIDTH = 230;
const BAR_WIDTH = 420;
const ROW = 20;
const COLOURS = { veer: '#0b7285', other: '#adb5bd' };

const escaped = (text) => text.replaceAll('&', '&amp;').replaceAll('<', '&lt;');

/**
 * An SVG of horizontal bars, each panel on a linear scale from zero. A panel is `{ title, bars }`, and a bar
 * `{ label, value, text, highlight }`, where `text` is printed in place of the value.
 */
export function barChart(panels) {
  const shapes = [];
  let y = 0;
  for (const { title, bars } of panels) {
    y += ROW * 1.5;
    shapes.push(`<text x="12" y="${y}" font-weight="bold">${escaped(title)}</text>`);
    const largest = Math.max(...bars.map(({ value }) => value)) || 1;
    for (const { label, value, text = formatNumber(value), highlight } of bars) {
      y += ROW;
      const width = Math.max(1, Math.round((value / largest) * BAR_WIDTH));
      const fill = highlight ? COLOURS.veer : COLOURS.other;
      shapes.push(
        `<text x="${LABEL_WIDTH - 8}" y="${y}" text-anchor="end">${escaped(label)}</text>`,
        `<rect x="${LABEL_WIDTH}" y="${y - 12}" width="${width}" height="15" fill="${fill}"/>`,
        `<text x="${LABEL_WIDTH + width + 6}" y="${y}">${escaped(text)}</text>`,
      );
    }
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${y + ROW}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...shapes,
    '</svg>',
  ].join('\n');
}
