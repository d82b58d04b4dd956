// Renders the report of `veer doctor` as text.
import { paint } from '../output/output.js';
import { counted } from '../../support/words.js';
import type { Report } from './doctor.js';
import type { Finding } from './finding.js';

export const INDENT = ' '.repeat('warning  '.length);

export const headline = (severity: Finding['severity'], text: string): string =>
  paint(severity.padEnd(INDENT.length), severity === 'error' ? 'red' : 'yellow') + paint(text);

export const fixLine = (fix: string): string => `${INDENT}${paint('fix:', 'bold')} ${paint(fix)}`;

export function countFindings(findings: readonly Finding[]): string {
  const errors = findings.filter(({ severity }) => severity === 'error').length;
  if (findings.length === 0) return 'No findings';
  return `${counted(errors, 'error')}, ${counted(findings.length - errors, 'warning')}`;
}

export function describe({ findings, unchecked, passed }: Report): string[] {
  const lines = findings.flatMap(({ severity, check, problem, fix }) => [
    headline(severity, `${check}: ${problem}`),
    fixLine(fix),
    '',
  ]);
  for (const reason of new Set(unchecked.map(({ why }) => why))) {
    const checks = unchecked.filter(({ why }) => why === reason).map(({ check }) => check);
    lines.push(paint(`Not checked (${reason}): ${checks.join(', ')}`, 'dim'));
  }
  return [...lines, `${countFindings(findings)}; ${counted(passed.length, 'check')} passed.`];
}
