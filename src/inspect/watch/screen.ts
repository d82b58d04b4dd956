// A full-screen view that leaves the terminal as it found it.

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

/** It lasts until the process ends, which a quit key makes it do. */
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
      .map((line) => CLEAR_LINE + line);
    const rest = lines.length < height ? `\r\n${CLEAR_BELOW}` : '';
    process.stdout.write(HOME + lines.join('\r\n') + rest);
  }
}
