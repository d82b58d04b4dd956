import { execFile } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { createSecureContext, type SecureContext } from 'node:tls';
import { fileURLToPath } from 'node:url';
import { formatHostPort } from '../support/address.js';
import { messageOf, OperatorError } from '../support/errors.js';
import type { Logger } from '../support/log.js';
import { certificatesIn, systemAuthorities } from './authorities.js';
import { parseProxyUrl } from './proxy.js';

const SERVICE_ACCOUNT = '/var/run/secrets/kubernetes.io/serviceaccount';
const CHILD = fileURLToPath(new URL('../kube/kubeconfig-child.js', import.meta.url));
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
  readonly proxyUrl?: string;
  readonly ca?: Source;
  /** The kubeconfig names no authority, so the machine's are trusted. */
  readonly trustsSystem?: boolean;
  readonly cert?: Source;
  readonly key?: Source;
  readonly token?: Source;
  /** As "username:password". */
  readonly basic?: string;
  /** The Impersonate- headers. */
  readonly impersonation?: Readonly<Record<string, string[]>>;
  /** The kubeconfig sets no current-context. */
  readonly lacksContext?: boolean;
  /** In milliseconds since the epoch. */
  readonly expiresAt?: number;
}

export interface Secrets {
  readonly authorization: string | undefined;
  /** Stays the same object until a certificate or another setting of the connection changes, so that connections can be reused. */
  readonly tls: SecureContext;
}

function readKubeconfig(path: string, server = ''): Promise<Access> {
  return new Promise((resolve, reject) => {
    execFile(process.execPath, [CHILD, path, server], { timeout: CHILD_TIMEOUT_MS }, (error, output) => {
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

function authorizationOf(access: Access): string | undefined {
  const token = read(access.token)?.trim();
  if (token === '' && !access.cert) throw new Error('its token is empty');
  if (token && /[^ -~]/.test(token)) throw new Error('its token is not one line of text');
  if (token) return `Bearer ${token}`;
  return access.basic && `Basic ${Buffer.from(access.basic).toString('base64')}`;
}

function secureContextOf({ trustsSystem }: Access, [ca, cert, key]: (string | undefined)[]): SecureContext {
  const authorities =
    ca === undefined ? (trustsSystem ? systemAuthorities() : undefined) : certificatesIn(ca);
  try {
    // Go trusts every certificate of a bundle, also an intermediate or the server's own.
    return createSecureContext({ ca: authorities, cert, key, allowPartialTrustChain: true });
  } catch (cause) {
    throw new Error(`its client certificate and key are not a pair in PEM (${messageOf(cause)})`, { cause });
  }
}

/** Credentials from a kubeconfig or the pod's service account, kept fresh. */
export class Credentials {
  access: Access = {};
  private secrets: Secrets | undefined;
  private connection = '';
  private kubeconfigText = '';
  private loadedAt = -Infinity;
  private rejected = false;
  private loading: Promise<Secrets> | undefined;

  private constructor(
    private readonly kubeconfig: string | undefined,
    private readonly log: Logger,
    private readonly server: string | undefined,
  ) {}

  /** `server` replaces the kubeconfig's. */
  static async load(kubeconfig: string | undefined, log: Logger, server?: string): Promise<Credentials> {
    const credentials = new Credentials(kubeconfig, log, server);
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
    const files = [access.ca, access.cert, access.key].map(read);
    const connection = [...files, access.serverName, access.insecure, access.proxyUrl].join();
    const tls =
      this.secrets && connection === this.connection ? this.secrets.tls : secureContextOf(access, files);
    const authorization = authorizationOf(access);
    this.connection = connection;
    return (this.secrets = { authorization, tls });
  }

  /** Without a context, client-go calls a given server anonymously, and otherwise uses the service account. */
  private accessWithoutContext(): Access {
    const access: Access = this.server ? { trustsSystem: true } : serviceAccountAccess();
    // A file that had a context before is being rewritten.
    const isUsable = this.secrets ? this.access.lacksContext : this.server || (access.server && access.token);
    if (!isUsable) throw new Error('it sets no current-context');
    const used = this.server ? 'no credentials are' : "the pod's service account is";
    if (!this.secrets) this.log.warn(`the kubeconfig sets no current-context, so ${used} used`);
    return { ...access, lacksContext: true };
  }

  private async reloadIfStale(kubeconfig: string): Promise<void> {
    const text = readFileSync(kubeconfig, 'latin1');
    const expired = this.rejected || Date.now() >= (this.access.expiresAt ?? Infinity);
    const due = expired && performance.now() - this.loadedAt >= MIN_RELOAD_MS;
    if (this.secrets && text === this.kubeconfigText && !due) return;
    this.kubeconfigText = text;
    this.loadedAt = performance.now();
    // The flag stays set if the child process fails, so that the next request tries again.
    this.rejected = true;
    const access = await readKubeconfig(kubeconfig, this.server);
    if (access.proxyUrl && !parseProxyUrl(access.proxyUrl))
      throw new Error('its proxy-url is not an http://, https:// or socks5:// URL');
    this.access = access.lacksContext ? this.accessWithoutContext() : access;
    this.rejected = false;
  }
}
