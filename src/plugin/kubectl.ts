// Reaches the API server through `kubectl proxy`, so that kubeconfigs, flags and credential plugins are kubectl's own.
import { Option, type Command } from 'commander';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { Agent, request, type IncomingMessage } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import type { Transport } from '../migration/api.js';
import { OperatorError } from '../support/errors.js';
import { runTool } from './tools.js';

const SILENCE_TIMEOUT_MS = 30_000;

const SWITCHES = [
  'insecure-skip-tls-verify',
  'disable-compression',
  'match-server-version',
  'warnings-as-errors',
];
const VALUED = [
  ...['kubeconfig', 'context', 'cluster', 'user', '-s server', 'tls-server-name', 'certificate-authority'],
  ...['client-certificate', 'client-key', 'token', 'username', 'password'],
  ...['as', 'as-group', 'as-uid', 'as-user-extra', 'request-timeout', 'cache-dir', 'kuberc', '-v v'],
];

/** What every command of the plugin takes. */
export interface GlobalOptions {
  readonly kubectlFlags: readonly string[];
  /** --namespace: veer's for the migration's commands, and the workload's for the others. */
  readonly namespace: string | undefined;
}

/**
 * Makes the program take kubectl's global flags, before or after its command. The list that this returns holds them once
 * the arguments are parsed.
 */
export function addKubectlFlags(program: Command): string[] {
  const given: string[] = [];
  const add = (short: string | undefined, name: string, value: string): void => {
    program.addOption(new Option(`${short ? `${short}, ` : ''}--${name} ${value}`).hideHelp());
    program.on(`option:${name}`, (text: string | null) =>
      given.push(`--${name}=${text?.replace(/^=/, '') ?? true}`),
    );
  };
  for (const name of SWITCHES) add(undefined, name, '[bool]');
  for (const words of VALUED.map((each) => each.split(' '))) add(words.at(-2), words.at(-1)!, '<value>');
  return given;
}

/**
 * The shell removes the directory in $0 and ends the proxy when this process's end of the pipe closes, which even SIGKILL
 * brings about.
 */
const WHILE_PARENT_LIVES =
  'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null';

export interface Connection {
  /** The Unix socket on which the proxy listens. */
  readonly socketPath: string;
  readonly transport: Transport;
  /** The server's, such as v1.34.3. */
  readonly version: string;
}

function transportTo(socketPath: string): Transport {
  const agent = new Agent({ keepAlive: true });
  return async ({ body, ...options }) => {
    const outgoing = request({ ...options, socketPath, agent, timeout: SILENCE_TIMEOUT_MS });
    outgoing.on('timeout', () => outgoing.destroy(new Error('it has gone silent'))).on('error', () => {});
    const [response] = (await once(outgoing.end(JSON.stringify(body)), 'response')) as [IncomingMessage];
    return { code: response.statusCode ?? 0, text: await text(response) };
  };
}

/** A directory that only this user can enter. It goes when the process exits. */
export function privateDirectory(): string {
  const directory = mkdtempSync(join(tmpdir(), 'kubectl-veer-'));
  process.once('exit', () => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** The namespace in which kubectl would look. */
export async function contextNamespace(flags: readonly string[]): Promise<string> {
  const args = ['config', 'view', '--minify', '--output=jsonpath={.contexts[0].context.namespace}', ...flags];
  // This fails where --server stands in for a kubeconfig.
  return (await runTool('kubectl', args, { fix: 'give --namespace' }).catch(() => '')) || 'default';
}

/** `directory` must come from `privateDirectory`: whoever reaches the socket acts as this user, and it is removed. */
export async function connect(flags: readonly string[], directory: string): Promise<Connection> {
  // This first call has the terminal, for a credential plugin that asks questions, and gives kubectl's own errors.
  const { gitVersion } = JSON.parse(
    await runTool('kubectl', ['get', '--raw=/version', ...flags], {
      interactive: true,
      fix: 'check the kubeconfig and its context',
    }),
  ) as { gitVersion: string };
  const socketPath = join(directory, 'api');
  const command = ['kubectl', 'proxy', `--unix-socket=${socketPath}`, '--append-server-path', ...flags];
  // In a process group of its own, the proxy outlives a Ctrl-C, after which there is cleaning up to do.
  const proxy = spawn('sh', ['-c', WHILE_PARENT_LIVES, directory, ...command], { detached: true });
  let errors = '';
  proxy.stderr.on('data', (chunk: Buffer) => (errors = chunk.toString()));
  const hasStarted = await Promise.race([
    once(proxy.stdout, 'data').then(() => true),
    once(proxy, 'close').then(() => false),
  ]);
  if (!hasStarted) throw new OperatorError(`kubectl proxy did not start: ${errors.trim()}`, 'check kubectl');
  return { socketPath, transport: transportTo(socketPath), version: gitVersion };
}
