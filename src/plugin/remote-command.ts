// One `veer` command in an agent's pod, run through `kubectl exec`. `kubectl proxy` rejects the path of an exec.
import { spawn, type ChildProcessWithoutNullStreams } from 'node:child_process';
import { createInterface } from 'node:readline';
import { OperatorError } from '../support/errors.js';

const KEPT_ERROR_LINES = 20;
/** What kubectl logs under -v. */
const KUBECTL_LOG = /^[IW]\d{4} /;
/** How long a command may take to end once its standard input has. */
export const ENDING_MS = 10_000;

/** A node gave no answer. The message starts with the node's name. */
export class NodeError extends OperatorError {
  constructor(
    readonly node: string,
    readonly reason: string,
    fix: string,
  ) {
    super(`${node}: ${reason}`, fix);
  }
}

export interface AgentPod {
  readonly node: string;
  readonly namespace: string;
  readonly name: string;
  readonly container: string;
  readonly image: string;
}

/** Makes sense of what a command that failed, or kubectl, wrote to standard error. */
export function failureOf(pod: AgentPod, errors: readonly string[], code: number | null): NodeError {
  const { node, namespace, name, image } = pod;
  const own = errors.findLast((line) => line.startsWith('veer: '))?.slice('veer: '.length);
  if (own !== undefined) {
    const [, reason = own, fix = `see "kubectl logs -n ${namespace} ${name}"`] =
      /^(.*?); (.*)$/.exec(own) ?? [];
    if (!/^unknown (command|flag) /.test(reason)) return new NodeError(node, reason, fix);
    return new NodeError(node, `its veer (${image}) is older than this plugin: ${reason}`, 'upgrade veer');
  }
  const said = errors.at(-1)?.replace(/^(error|Error from server[^:]*): /, '') ?? `exit status ${code}`;
  // Without the pod's name, the refusals of all nodes are one.
  const [refusal] = /User .* resource "pods\/exec"/.exec(said) ?? [];
  if (refusal) return new NodeError(node, refusal, `ask for that right in the namespace ${namespace}`);
  return new NodeError(
    node,
    `kubectl exec failed: ${said}`,
    `check that node's kubelet, and the pod ${name}`,
  );
}

const running = new Set<RemoteCommand>();
process.once('exit', () => running.forEach((command) => command.stop()));

/**
 * `kubectl exec` passes on no signal. But the command's standard input ends when this process does, however it ends, so
 * a command that runs for long must watch that.
 */
export class RemoteCommand {
  /** Standard output. It must be read, or the command blocks. */
  readonly lines: AsyncIterableIterator<string>;
  /** Undefined if the command exited with 0. It never rejects. */
  readonly failure: Promise<NodeError | undefined>;
  /** Gets each line of standard error. */
  onErrorLine: (line: string) => void = () => {};
  readonly #child: ChildProcessWithoutNullStreams;
  #timedOut: NodeError | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly pod: AgentPod,
    args: readonly string[],
    kubectlFlags: readonly string[],
  ) {
    const where = [`--namespace=${pod.namespace}`, `--container=${pod.container}`, pod.name];
    // In a process group of its own, kubectl outlives a Ctrl-C, and delivers the command's last lines.
    const child = spawn('kubectl', ['exec', '--stdin', ...kubectlFlags, ...where, '--', 'veer', ...args], {
      detached: true,
    });
    this.#child = child;
    running.add(this);
    const errors: string[] = [];
    child.on('error', ({ message }) => errors.push(message));
    child.stdin?.on('error', () => {});
    this.lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
    createInterface({ input: child.stderr }).on('line', (line) => {
      if (line.trim() && !KUBECTL_LOG.test(line) && errors.push(line) > KEPT_ERROR_LINES) errors.shift();
      this.onErrorLine(line);
    });
    this.failure = new Promise((resolve) =>
      child.once('close', (code) => {
        running.delete(this);
        this.expectWithin(undefined);
        resolve(code === 0 ? undefined : (this.#timedOut ?? failureOf(pod, errors, code)));
      }),
    );
  }

  /** Stops the command after this long, unless it is called again before. Undefined lifts the limit. */
  expectWithin(milliseconds: number | undefined): void {
    clearTimeout(this.#timer);
    if (milliseconds === undefined || !running.has(this)) return;
    this.#timer = setTimeout(() => {
      const reason = `no answer in ${milliseconds / 1000} s`;
      this.#timedOut = new NodeError(this.pod.node, reason, 'check that node and its kubelet');
      this.stop();
    }, milliseconds);
  }

  /** The lines, each of which must come within this long of being asked for. Throws if the command fails. */
  async *linesWithin(milliseconds: number): AsyncGenerator<string> {
    this.expectWithin(milliseconds);
    for await (const line of this.lines) {
      // A slow reader is not the node's fault.
      this.expectWithin(undefined);
      yield line;
      this.expectWithin(milliseconds);
    }
    const failure = await this.failure;
    if (failure) throw failure;
  }

  /** Parses a line of the command's output. If kubectl's end cut the line short, this throws the reason for that. */
  async parse<T>(line: string): Promise<T> {
    try {
      return JSON.parse(line) as T;
    } catch {
      this.closeInput();
      this.expectWithin(ENDING_MS);
      throw (await this.failure) ?? new NodeError(this.pod.node, 'veer printed no JSON', 'run this again');
    }
  }

  closeInput(): void {
    this.#child.stdin.end();
  }

  /** Ends kubectl at once. The command's standard input ends with it. */
  stop(): void {
    this.#child.kill('SIGKILL');
  }
}
