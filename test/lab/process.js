// Runs child processes and keeps their output.
import { spawn } from 'node:child_process';
import { until } from './wait.js';

const KEPT_CHARACTERS = 4 << 20;

/** A long-running child whose output is kept. */
export class Process {
  /** The end of stdout and stderr, interleaved. */
  logs = '';
  #ended = new AbortController();
  #wasStopped = false;

  constructor(argv, options = {}) {
    this.argv = argv;
    this.child = spawn(argv[0], argv.slice(1), { stdio: ['ignore', 'pipe', 'pipe'], ...options });
    this.pid = this.child.pid;
    for (const stream of [this.child.stdout, this.child.stderr]) {
      stream?.setEncoding('utf8').on('data', (text) => this.#keep(text));
    }
    this.child.on('error', (error) => this.#keep(error.message));
    /** Resolves to `{ code, signal }`. */
    this.exited = new Promise((resolve) => {
      this.child.on('close', (code, signal) => {
        this.#ended.abort(new Error(`${argv.join(' ')} ended with ${signal ?? code}`));
        resolve({ code, signal });
      });
    });
  }

  get running() {
    return !this.#ended.signal.aborted;
  }

  /** Like `until`, but gives up when the process ends, and shows its last output on failure. */
  async until(what, check, options) {
    try {
      return await until(what, check, { signal: this.#ended.signal, ...options });
    } catch (cause) {
      throw new Error(`${cause.message}\n${this.logs.slice(-3000)}`, { cause });
    }
  }

  /** Waits for output that matches `pattern`, and returns the match. */
  logged(pattern, options) {
    return this.until(`${pattern} in the log`, () => this.logs.match(pattern), options);
  }

  /** From now on, an end that no test asked for is printed with the last output, which a later failure would not show. */
  async reportOwnEnd() {
    const { code, signal } = await this.exited;
    if (!this.#wasStopped)
      console.error(
        `${this.argv.join(' ')} ended by itself with ${signal ?? code}:\n${this.logs.slice(-3000)}`,
      );
  }

  stop(signal = 'SIGTERM') {
    this.#wasStopped = true;
    this.child.kill(signal);
    return this.exited;
  }

  kill() {
    return this.stop('SIGKILL');
  }

  /** Runs `action` while the process is stopped, and gives its result. */
  async whilePaused(action) {
    this.child.kill('SIGSTOP');
    try {
      return await action();
    } finally {
      this.child.kill('SIGCONT');
    }
  }

  #keep(text) {
    this.logs += text;
    if (this.logs.length > 2 * KEPT_CHARACTERS) this.logs = this.logs.slice(-KEPT_CHARACTERS);
  }
}

/** Runs a command to its end and resolves to `{ code, stdout, stderr }`. Failure rejects unless `check` is false. */
export function exec(argv, { input, check = true, timeout = 120_000, ...options } = {}) {
  const child = spawn(argv[0], argv.slice(1).map(String), { timeout, killSignal: 'SIGKILL', ...options });
  const output = { stdout: '', stderr: '' };
  for (const name of Object.keys(output)) {
    child[name].setEncoding('utf8').on('data', (text) => (output[name] += text));
  }
  // A command that exits without reading its input is judged by its exit code.
  child.stdin.on('error', () => {}).end(input);
  return new Promise((resolve, reject) => {
    child.on('error', reject).on('close', (code, signal) => {
      if (code === 0 || !check) return resolve({ code, ...output });
      reject(new Error(`${argv.join(' ')} ended with ${signal ?? code}: ${output.stderr || output.stdout}`));
    });
  });
}
