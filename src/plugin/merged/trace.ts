// Prints the traces of several nodes as one stream.
import { UNTIL_INPUT_ENDS } from '../../cli/commands/until-input-ends.js';
import {
  describeLosses,
  FIRST_WIDTHS,
  HEADING,
  rowOf,
  TRACING,
  type Lost,
  type TraceEvent,
} from '../../cli/monitor/trace-view.js';
import { writeLines } from '../../cli/output/list.js';
import { table, toJson } from '../../cli/output/output.js';
import { listOf } from '../../support/words.js';
import type { Agents } from '../agents.js';
import { Fleet, type FleetOptions } from '../fleet.js';
import { note } from '../notes.js';
import { ENDING_MS, type RemoteCommand } from '../remote-command.js';

export interface TraceOptions extends FleetOptions {
  readonly count?: number;
  readonly duration?: number;
}

type Line = TraceEvent | { readonly time: string; readonly lost: Lost };

/** The nodes' commands, from their start until each has printed its last line. */
class Traces {
  readonly #commands = new Set<RemoteCommand>();
  readonly #starting: Set<string>;
  readonly #tracing: string[] = [];
  #isEnding = false;

  constructor(
    private readonly agents: Agents,
    private readonly fleet: Fleet,
    private readonly options: TraceOptions,
  ) {
    this.#starting = new Set(fleet.names);
  }

  get hasStarted(): boolean {
    return this.#tracing.length > 0;
  }

  lines(args: readonly string[]): AsyncIterable<Line & { readonly node: string }> {
    return this.fleet.merge(
      (node) => this.#linesOf(node, args),
      (node) => this.#settle(node),
    );
  }

  /** Each node then prints what it still has, and frees its trace for the next user. */
  end(): void {
    this.#isEnding = true;
    for (const command of this.#commands) {
      command.closeInput();
      command.expectWithin(ENDING_MS);
    }
  }

  async *#linesOf(node: string, args: readonly string[]) {
    const { timeout, duration } = this.options;
    const command = await this.agents.start(node, ['trace', '--output=json', UNTIL_INPUT_ENDS, ...args]);
    this.#commands.add(command);
    command.expectWithin(timeout);
    command.onErrorLine = (line) => {
      if (line !== TRACING) return;
      // A quiet trace prints nothing, so from here on only its end can be late.
      if (!this.#isEnding) command.expectWithin(duration && duration + timeout);
      this.#tracing.push(node);
      this.#settle(node);
    };
    for await (const line of command.lines) yield { node, ...(await command.parse<Line>(line)) };
    const failure = await command.failure;
    if (failure) throw failure;
  }

  /** The node has begun to trace, or has ended. Failures at the start wait for each other, to be named together. */
  #settle(node: string): void {
    const wasStarting = this.#starting.delete(node);
    if (this.#starting.size > 0) return;
    this.fleet.reportFailures();
    if (wasStarting && this.hasStarted && !this.#isEnding)
      note(`Tracing on ${listOf(this.#tracing.sort())}. Press Ctrl-C to end.`);
  }
}

/** `args` are for the nodes' command. */
export async function trace(agents: Agents, args: readonly string[], options: TraceOptions): Promise<void> {
  const { output, count = Infinity } = options;
  const fleet = (await Fleet.open(agents, options)).watched();
  const traces = new Traces(agents, fleet, options);
  agents.onInterrupt = () => traces.end();
  const widths = [Math.max(0, ...fleet.names.map(({ length }) => length)), ...FIRST_WIDTHS];
  let shown = 0;
  let lost = 0;

  for await (const line of traces.lines(args)) {
    if ('lost' in line) {
      lost += line.lost.overRate + line.lost.overflowed;
      if (output === 'json') await writeLines([toJson(line, 0)]);
      else for (const text of describeLosses(line.lost)) note(`${line.node}: ${text}`);
    } else if (shown < count) {
      const heading = shown === 0 ? [['NODE', ...HEADING]] : [];
      await writeLines(
        output === 'json' ? [toJson(line, 0)] : table([...heading, [line.node, ...rowOf(line)]], widths),
      );
      if (++shown === count) traces.end();
    }
  }
  fleet.reportFailures();
  if (traces.hasStarted) note(`${shown} shown, ${lost} lost.`);
}
