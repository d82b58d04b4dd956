// Declares `veer trace`.
import type { Command } from 'commander';
import { selectServices, type EndSelection } from '../monitor/selection.js';
import { addTraceOptions, serviceCommand, VERDICTS, type CommonOptions } from './filters.js';
import { examples } from './options.js';
import { untilInputEndsOption } from './until-input-ends.js';

interface Options extends CommonOptions, EndSelection {
  readonly verdict?: readonly string[];
  readonly rate: number;
  readonly count?: number;
  readonly duration?: number;
}

export function addTraceCommand(program: Command): void {
  addTraceOptions(serviceCommand(program, 'trace'))
    .addOption(untilInputEndsOption())
    .summary('Stream new flows, refusals and drops')
    .description(
      'Print each new flow, refusal and drop on this node as it happens. The kernel applies the filters and the' +
        ' rate limit, and counts what is lost. One trace runs at a time, with or without the agent.',
    )
    .addHelpText(
      'after',
      examples(
        ['What is turned away, and why', 'veer trace --verdict=refused,dropped'],
        ["One pod's connections to one Service", 'veer trace shop/cart --address=10.244.1.7'],
        ['Ten seconds of DNS, as lines of JSON', 'veer trace --port=53 --duration=10s -o json'],
      ),
    )
    .action(async (service: string | undefined, options: Options) => {
      const { pinDir, output, address, port, verdict = VERDICTS, rate, count, duration } = options;
      const selection = selectServices(service, options.namespace);
      const { TraceVerdict } = await import('../../layout/layout.generated.js');
      const { trace } = await import('../monitor/trace.js');
      const verdicts = Object.entries(TraceVerdict).reduce(
        (bits, [name, bit]) => (verdict.includes(name.toLowerCase()) ? bits | bit : bits),
        0,
      );
      const filter = { ...selection, address, port, verdicts, recordsPerSecond: rate };
      await trace(pinDir, filter, { output, count, durationMs: duration });
    });
}
