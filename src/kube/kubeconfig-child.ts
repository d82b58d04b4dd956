// A short-lived process that prints what a kubeconfig says as JSON, or one line of error.
// Importing all of @kubernetes/client-node takes half a second and 75 MB, so even here only the small module
// that most kubeconfigs need is loaded. Its path is internal, so package.json pins the version.

import { newClusters, newContexts, newUsers } from '@kubernetes/client-node/dist/config_types.js';
import { execFile, type ExecFileException } from 'node:child_process';
import { readFileSync } from 'node:fs';
import type { RequestOptions } from 'node:https';
import { dirname, resolve } from 'node:path';
import { promisify } from 'node:util';
import { messageOf } from '../support/errors.js';
import type { Access, Source } from './credentials.js';
import { Fields } from './json.js';

const [path = ''] = process.argv.slice(2);
const besideKubeconfig = (file: string) => resolve(dirname(path), file);

function sourceOf(base64: string | undefined, file: string | undefined): Source | undefined {
  if (base64) return { text: Buffer.from(base64, 'base64').toString() };
  return file ? { file: besideKubeconfig(file) } : undefined;
}

async function parseDocument(text: string): Promise<unknown> {
  try {
    return JSON.parse(text);
  } catch {
    return (await import('yaml')).parse(text, { logLevel: 'error' });
  }
}

function named<T extends { name: string }>(entries: T[], kind: string, name: string): T {
  const entry = entries.find((candidate) => candidate.name === name);
  if (!entry) throw new Error(`it has no ${kind} named "${name}"`);
  return entry;
}

/** YAML reads an unquoted argument or variable such as 1 or true as a number or a boolean. */
const textOf = (value: unknown): string =>
  typeof value === 'string' ? value : (JSON.stringify(value) ?? '');

/** Runs the user's exec plugin, and reads the ExecCredential that it prints. */
async function runExecPlugin(exec: Fields): Promise<Partial<Access>> {
  const command = exec.text('command');
  const request = {
    apiVersion: exec.text('apiVersion'),
    kind: 'ExecCredential',
    spec: { interactive: false },
  };
  const env: NodeJS.ProcessEnv = { ...process.env, KUBERNETES_EXEC_INFO: JSON.stringify(request) };
  for (const variable of exec.objects('env')) env[variable.text('name')] = textOf(variable.raw('value'));
  const program = command.includes('/') ? besideKubeconfig(command) : command;
  const failure = (why: string) => new Error(`its exec plugin ${command} failed: ${why}`);
  const { stdout } = await promisify(execFile)(program, exec.list('args').map(textOf), { env }).catch(
    // The error's own message is not used, because it starts with the arguments, which may hold secrets.
    ({ stderr, code, signal }: ExecFileException) => {
      if (typeof code === 'string') throw failure(`cannot run ${program} (${code})`);
      throw failure(
        stderr?.trim() || (signal ? `it was killed by ${signal}` : `it exited with status ${code}`),
      );
    },
  );
  const access = readExecCredential(stdout);
  if (!access.token && !access.cert)
    throw failure('it printed no ExecCredential with a token or a certificate');
  return access;
}

function readExecCredential(output: string): Partial<Access> {
  try {
    const status = new Fields(JSON.parse(output)).object('status');
    return accessOf({
      token: status.text('token'),
      cert: status.text('clientCertificateData'),
      key: status.text('clientKeyData'),
      expiresAt: Date.parse(status.text('expirationTimestamp')),
    });
  } catch {
    // The parser's message would quote the output, which may hold secrets.
    return {};
  }
}

/** An auth provider, such as oidc, tells no expiry, so it is asked again every minute. */
async function runAuthProvider(): Promise<Partial<Access>> {
  const { KubeConfig } = await import('@kubernetes/client-node');
  const options: RequestOptions & { headers: Record<string, string> } = { headers: {} };
  const config = new KubeConfig();
  config.loadFromFile(path);
  await config.applyToHTTPSOptions(options);
  const token = options.headers.Authorization?.replace(/^Bearer /, '');
  return accessOf({ token, cert: options.cert, key: options.key, expiresAt: Date.now() + 60_000 });
}

/** Leaves out what is missing, so that the kubeconfig's own values stay in force for it. */
function accessOf(found: {
  token: unknown;
  cert: unknown;
  key: unknown;
  expiresAt: number;
}): Partial<Access> {
  const sources = (['token', 'cert', 'key'] as const).flatMap((name) => {
    const text = found[name];
    return typeof text === 'string' && text !== '' ? [[name, { text }] as const] : [];
  });
  return { ...Object.fromEntries(sources), ...(found.expiresAt && { expiresAt: found.expiresAt }) };
}

async function readAccess(): Promise<Access> {
  const config = new Fields(await parseDocument(readFileSync(path, 'utf8')));
  const current = config.text('current-context');
  if (current === '') throw new Error('it sets no current-context');
  const context = named(newContexts(config.list('contexts')), 'context', current);
  const cluster = named(newClusters(config.list('clusters')), 'cluster', context.cluster);
  if (cluster.proxyUrl) throw new Error('veer does not support proxy-url');
  const user = context.user ? named(newUsers(config.list('users')), 'user', context.user) : { name: '' };

  // The library misses tokenFile, which kubeadm writes.
  const entry = config.objects('users').find((candidate) => candidate.text('name') === user.name);
  const tokenFile = entry?.object('user').text('tokenFile');
  return {
    server: cluster.server,
    serverName: cluster.tlsServerName,
    insecure: cluster.skipTLSVerify,
    ca: sourceOf(cluster.caData, cluster.caFile),
    cert: sourceOf(user.certData, user.certFile),
    key: sourceOf(user.keyData, user.keyFile),
    token: sourceOf(undefined, tokenFile) ?? (user.token ? { text: String(user.token) } : undefined),
    impersonate: user.impersonateUser ?? undefined,
    ...(user.exec ? await runExecPlugin(new Fields(user.exec, 'exec.')) : {}),
    ...(!user.exec && user.authProvider ? await runAuthProvider() : {}),
  };
}

try {
  process.stdout.write(JSON.stringify(await readAccess()));
} catch (error) {
  // Later lines of a YAML error quote the file, secrets included.
  process.stdout.write(messageOf(error).trim().split('\n')[0]!.replace(/:$/, ''));
  process.exitCode = 1;
}
