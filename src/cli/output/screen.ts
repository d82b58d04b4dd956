// A full-screen view that leaves the terminal as it found it.

const ESCAPE = '\x1b';
/** The alternate screen, with no cursor and no wrapping of long lines. */
const ENTER = '\x1b[?1049h\x1b[?25l\x1b[?7l';
const LEAVE = '\x1b[?7h\x1b[?25h\x1b[?1049l';
const HOME = '\x1b[H';
const CLEAR_LINE = '\x1b[2K';
const CLEAR_BELOW = '\x1b[J';
/** q, Ctrl-C and Ctrl-D. */
const QUIT_KEYS = ['q', '\x03', '\x04'];
/** `kubectl exec -t` may start a command before its terminal has a size. */
const FALLBACK_HEIGHT = 24;

/**
 * Ends a line that is too long with an ellipsis, so that a clipped number is not mistaken for a smaller
 * number.
 */
export function clip(line: string, width: number): string {
  // The split puts colour codes at the odd indexes. They take up no columns.
  const parts = line.split(new RegExp(`(${ESCAPE}\\[\\d+m)`));
  if (parts.reduce((length, part, at) => length + (at % 2 ? 0 : part.length), 0) <= width) return line;
  let columnsLeft = width - 1;
  const kept = parts.map((part, at) => {
    if (at % 2) return part;
    const fitting = part.slice(0, columnsLeft);
    columnsLeft -= fitting.length;
    return fitting;
  });
  return `${kept.join('')}…`;
}

/** The screen stays open until the process exits. A quit key exits the process. */
export class Screen {
  constructor(
    private readonly frame: (height: number) => readonly string[],
    onKey: (key: string) => void,
  ) {
    const { stdin, stdout } = process;
    stdout.write(ENTER);
    process.once('exit', () => stdout.write(LEAVE));
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, () => process.exit());
    stdout.on('resize', () => this.draw());
    if (stdin.isTTY) {
      stdin.setRawMode(true).setEncoding('utf8');
      stdin.on('data', (keys: string) => {
        for (const key of keys) {
          if (QUIT_KEYS.includes(key)) process.exit();
          onKey(key);
        }
        this.draw();
      });
    }
    this.draw();
  }

  draw(): void {
    const height = process.stdout.rows || FALLBACK_HEIGHT;
    const lines = this.frame(height)
      .slice(0, height)
      .map((line) => CLEAR_LINE + clip(line, process.stdout.columns || Infinity));
    const rest = lines.length < height ? `\r\n${CLEAR_BELOW}` : '';
    process.stdout.write(HOME + lines.join('\r\n') + rest);
  }
}
