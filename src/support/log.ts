import { pino, type Logger } from 'pino';

export type { Logger };

/** JSON lines on standard error, so that text from API objects can never forge a line or steer a terminal. */
export function createLogger(level: string): Logger {
  return pino(
    {
      level,
      base: null,
      timestamp: pino.stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }) },
    },
    process.stderr,
  );
}
