// Builds and loads the addon in syscalls.c.
import { execFileSync } from 'node:child_process';
import { createHash, randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, renameSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { getSystemErrorName } from 'node:util';
import ipaddr from 'ipaddr.js';
import { familyOf } from './addresses.js';
import { TOOLS } from './tools.js';

export const DOMAIN = { 4: 2, 6: 10 };
export const SOCKET_TYPE = { tcp: 1, udp: 2, raw: 3 };

const require = createRequire(import.meta.url);

function compiled() {
  const source = fileURLToPath(new URL('syscalls.c', import.meta.url));
  const digest = createHash('sha256').update(readFileSync(source)).digest('hex');
  const path = join(TOOLS, `syscalls-${digest.slice(0, 12)}.node`);
  if (!existsSync(path)) {
    // Other labs may be compiling too. The rename keeps them from loading a half-written file.
    const partial = `${path}.${randomUUID()}`;
    const headers = require('node-api-headers').include_dir;
    mkdirSync(TOOLS, { recursive: true });
    execFileSync('cc', ['-shared', '-fPIC', '-O1', '-Wall', `-I${headers}`, '-o', partial, source]);
    renameSync(partial, path);
  }
  return path;
}

const addon = require(compiled());

/** Makes one of the calls in syscalls.c. A failure throws with errno's name as `code`. */
export function syscall(name, ...args) {
  const result = addon[name](...args);
  if (result >= 0) return result;
  const code = getSystemErrorName(result);
  throw Object.assign(new Error(`${name}: ${code}`), { code });
}

/** A struct sockaddr_in or sockaddr_in6. */
export function socketAddress(address, port = 0) {
  const family = familyOf(address);
  const bytes = Buffer.alloc(family === 4 ? 16 : 28);
  bytes.writeUInt16LE(DOMAIN[family], 0);
  bytes.writeUInt16BE(port, 2);
  bytes.set(ipaddr.parse(address).toByteArray(), family === 4 ? 4 : 8);
  return bytes;
}

export function setSocketOption(fd, level, name, value) {
  const bytes = Buffer.isBuffer(value) ? value : Buffer.from(Int32Array.of(value).buffer);
  syscall('setsockopt', fd, level, name, bytes);
}
