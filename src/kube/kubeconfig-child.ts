// A short-lived process that prints what a kubeconfig says as JSON, or one line of error.
// Importing all of @kubernetes/client-node takes half a second and 75 MB, so even here only the two small
// modules that most kubeconfigs need are loaded.

import { newClusters, newContexts, newUsers, type User } from '@kubernetes/client-node/dist/config_types.js';
import { readFileSync } from 'node:fs';
import type { RequestOptions } from 'node:https';
import { dirname, resolve } from 'node:path';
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

/** Runs the user's exec plugin or auth provider. */
async function authenticate(user: User): Promise<Partial<Access>> {
  const options: RequestOptions & { headers: Record<string, string> } = { headers: {} };
  let expiresAt = Date.now() + 60_000;
  if (user.exec) {
    const exec = new Fields(user.exec, 'exec.');
    const command = exec.text('command');
    process.env.KUBERNETES_EXEC_INFO = JSON.stringify({
      apiVersion: exec.text('apiVersion'),
      kind: 'ExecCredential',
      spec: { interactive: false },
    });
    const { ExecAuth } = await import('@kubernetes/client-node/dist/exec_auth.js');
    const plugin = new ExecAuth();
    const located = {
      ...(user.exec as object),
      command: command.includes('/') ? besideKubeconfig(command) : command,
    };
    await plugin.applyAuthentication({ ...user, exec: located }, options).catch((error: unknown) => {
      throw new Error(`its exec plugin ${command} failed: ${messageOf(error)}`);
    });
    // The library keeps the expiry to itself.
    const status = new Fields(plugin['tokenCache']).object(user.name).object('status');
    expiresAt = Date.parse(status.text('expirationTimestamp'));
  } else {
    const { KubeConfig } = await import('@kubernetes/client-node');
    const config = new KubeConfig();
    config.loadFromFile(path);
    await config.applyToHTTPSOptions(options);
  }
  const token = options.headers.Authorization?.replace(/^Bearer /, '');
  return {
    ...(token && { token: { text: token } }),
    ...(typeof options.cert === 'string' && { cert: { text: options.cert } }),
    ...(typeof options.key === 'string' && { key: { text: options.key } }),
    ...(expiresAt && { expiresAt }),
  };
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
    ...(user.exec || user.authProvider ? await authenticate(user) : {}),
  };
}

try {
  process.stdout.write(JSON.stringify(await readAccess()));
} catch (error) {
  // Later lines of a YAML error quote the file, secrets included.
  process.stdout.write(messageOf(error).trim().split('\n')[0]!.replace(/:$/, ''));
  process.exitCode = 1;
}
