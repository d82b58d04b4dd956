// Declares `veer mount-bpffs`.
import type { Command } from 'commander';
import { paint, print, type Format } from '../output/output.js';
import { examples, outputOption } from './options.js';

export function addMountBpffsCommand(program: Command): void {
  program
    .command('mount-bpffs')
    .summary('Mount a bpffs, if there is none')
    .description(
      'Mount a bpffs unless one is there. For a privileged init container; the image has no mount program.',
    )
    .argument('[dir]', 'Where to mount it.', '/sys/fs/bpf')
    .addOption(outputOption())
    .addHelpText('after', examples(['On a host that has no bpffs', 'veer mount-bpffs']))
    .action(async (directory: string, { output }: { output: Format }) => {
      const { mountBpffs } = await import('../../node/mount-bpffs.js');
      print(output, { directory, mounted: mountBpffs(directory) }, ({ mounted }) => [
        paint(mounted ? `mounted a bpffs on ${directory}` : `${directory} is already a bpffs`),
      ]);
    });
}
