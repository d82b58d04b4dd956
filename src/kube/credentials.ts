import { execFile } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { createSecureContext, type SecureContext } from 'node:tls';
import { fileURLToPath } from 'node:url';
import { formatHostPort } from '../support/address.js';
import { messageOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';

const SERVICE_ACCOUNT = '/var/run/secrets/kubernetes.io/serviceaccount';
const CHILD = fileURLToPath(new URL('kubeconfig-child.js', import.meta.url));
const CHILD_TIMEOUT_MS = 30_000;
/** However often the server says 401, an exec plugin runs no more often than this. */
const MIN_RELOAD_MS = 1000;

/** A file is read again before every request, because it may rotate. */
export type Source = { readonly file: string } | { readonly text: string };

/** The API server's address, and the credentials for it. */
export interface Access {
  readonly server?: string;
  readonly serverName?: string;
  readonly insecure?: boolean;
  readonly ca?: Source;
  readonly cert?: Source;
  readonly key?: Source;
  readonly token?: Source;
  readonly impersonate?: string;
  /** In milliseconds since the epoch. */
  readonly expiresAt?: number;
}

export interface Secrets {
  readonly headers: Readonly<Record<string, string>>;
  /** Stays the same object until a certificate changes, so that connections can be reused. */
  readonly tls: SecureContext;
}

function readKubeconfig(path: string): Promise<Access> {
  return new Promise((resolve, reject) => {
    execFile(process.execPath, [CHILD, path], { timeout: CHILD_TIMEOUT_MS }, (error, output) => {
      if (!error) return resolve(JSON.parse(output) as Access);
      const cause = error.killed ? 'its credential plugin did not finish' : output || 'its reader crashed';
      reject(new Error(cause));
    });
  });
}

function serviceAccountAccess(): Access {
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port = '443' } = process.env;
  const server = host ? `https://${formatHostPort(host, Number(port))}` : undefined;
  if (!existsSync(`${SERVICE_ACCOUNT}/token`)) return { server };
  return { server, ca: { file: `${SERVICE_ACCOUNT}/ca.crt` }, token: { file: `${SERVICE_ACCOUNT}/token` } };
}

function read(source: Source | undefined): string | undefined {
  return source && ('file' in source ? readFileSync(source.file, 'utf8') : source.text);
}

/** Credentials from a kubeconfig or the pod's service account, kept fresh. */
export class Credentials {
  access: Access = {};
  private secrets: Secrets | undefined;
  private certificates = '';
  private kubeconfigText = '';
  private loadedAt = -Infinity;
  private rejected = false;
  private loading: Promise<Secrets> | undefined;

  private constructor(
    private readonly kubeconfig: string | undefined,
    private readonly log: Logger,
  ) {}

  static async load(kubeconfig: string | undefined, log: Logger): Promise<Credentials> {
    const credentials = new Credentials(kubeconfig, log);
    try {
      await credentials.current();
    } catch (error) {
      const what = kubeconfig ? `the kubeconfig ${kubeconfig}` : "the pod's service account";
      throw new OperatorError(
        `cannot use ${what}: ${messageOf(error)}`,
        'correct it, or name another file with --kubeconfig',
      );
    }
    return credentials;
  }

  /** Call this after a 401, so that the exec plugin runs again. */
  reject(): void {
    this.rejected = true;
  }

  /** Falls back on the last good secrets, because a file that is being rotated may be half written. */
  current(): Promise<Secrets> {
    return (this.loading ??= this.refresh()
      .catch((error: unknown) => {
        if (!this.secrets) throw error;
        this.log.warn({ error: messageOf(error) }, 'cannot refresh the credentials; keeping the last ones');
        return this.secrets;
      })
      .finally(() => (this.loading = undefined)));
  }

  private async refresh(): Promise<Secrets> {
    if (this.kubeconfig) await this.reloadIfStale(this.kubeconfig);
    else this.access = serviceAccountAccess();

    const { access } = this;
    const [ca, cert, key] = [access.ca, access.cert, access.key].map(read);
    if (ca !== undefined && !ca.includes('-----BEGIN'))
      throw new Error('its certificate authority is not PEM');
    const certificates = [ca, cert, key].join();
    const tls =
      this.secrets && certificates === this.certificates
        ? this.secrets.tls
        : createSecureContext({ ca, cert, key });
    const token = read(access.token)?.trim();
    if (token && /[^ -~]/.test(token)) throw new Error('its token is not one line of text');
    const headers = {
      ...(token && { authorization: `Bearer ${token}` }),
      ...(access.impersonate && { 'impersonate-user': access.impersonate }),
    };
    this.certificates = certificates;
    return (this.secrets = { headers, tls });
  }

  private async reloadIfStale(kubeconfig: string): Promise<void> {
    const text = readFileSync(kubeconfig, 'utf8');
    const expired = this.rejected || Date.now() >= (this.access.expiresAt ?? Infinity);
    const due = expired && performance.now() - this.loadedAt >= MIN_RELOAD_MS;
    if (this.secrets && text === this.kubeconfigText && !due) return;
    this.kubeconfigText = text;
    this.loadedAt = performance.now();
    // The flag stays set if the child process fails, so that the next request tries again.
    this.rejected = true;
    this.access = await readKubeconfig(kubeconfig);
    this.rejected = false;
  }
}
