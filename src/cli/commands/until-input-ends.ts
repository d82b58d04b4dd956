// `kubectl exec` without a terminal passes on no signal, so a command would outlive the plugin that started it. Its
// standard input does end, even if the plugin is killed.
import { Option } from 'commander';

export const UNTIL_INPUT_ENDS = '--until-input-ends';

/** Time for the last lines. If nobody reads them, they would keep the process for ever. */
const GRACE_MS = 3000;

function endWithInput(): true {
  const { stdin } = process;
  stdin.resume().once('end', () => {
    // A command that does not listen for the signal has nothing to finish.
    if (!process.emit('SIGTERM', 'SIGTERM')) process.exit();
    setTimeout(() => process.exit(), GRACE_MS).unref();
  });
  // The command may also end by itself. Only a pipe or a terminal would keep it from that.
  if ('unref' in stdin) stdin.unref();
  return true;
}

export function untilInputEndsOption(): Option {
  return new Option(UNTIL_INPUT_ENDS).hideHelp().argParser(endWithInput);
}
