// nginx under wrk, both from unpacked Debian packages.
import assert from 'node:assert/strict';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { unpacked } from '../../test/lab/neighbours.js';
import { pinned, reusePorts } from './client.js';

export const WEB_PACKAGES = ['nginx-light', 'wrk'];
const FILE_BYTES = 1024;
const CONNECTIONS = 16;
/** wrk takes only whole seconds, but after SIGINT it stops at its next tick of 0.1 s and reports as usual. */
const FOR_TWO_TICKS = ['timeout', '--foreground', '--preserve-status', '--signal=INT', '0.17'];

const configuration = (port) => `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
  ${['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map((use) => `${use}_temp_path temp;`).join(' ')}
  access_log off;
  sendfile on;
  tcp_nopush on;
  server {
    listen ${port};
    root .;
  }
}
`;

export function startNginx({ pod, port }) {
  const directory = join(pod.node.directory, `nginx-${pod.name}-${port}`);
  mkdirSync(directory, { recursive: true });
  writeFileSync(join(directory, 'nginx.conf'), configuration(port));
  writeFileSync(join(directory, 'file'), 'x'.repeat(FILE_BYTES));
  const argv = ['nginx', '-e', 'stderr', '-p', directory, '-c', 'nginx.conf'];
  return pod.spawn(pinned(argv), { env: unpacked('nginx-light').env });
}

/** wrk sometimes closes first, and its TIME-WAIT sockets would use up a narrow range of ports. */
export function widenPorts({ client }) {
  const reuse = client.sysctl('net.ipv4.tcp_tw_reuse');
  client.sysctl('net.ipv4.ip_local_port_range', '32768 60999');
  client.sysctl('net.ipv4.tcp_tw_reuse', 1);
  return () => {
    reusePorts(client);
    client.sysctl('net.ipv4.tcp_tw_reuse', reuse);
  };
}

export async function requestRate({ contender, client, to }, port, ...flags) {
  const url = `http://${to(port).join(':')}/file`;
  const wrk = ['wrk', '--threads=1', `--connections=${CONNECTIONS}`, '--duration=1s', ...flags, url];
  const { stdout } = await client.exec(pinned([...FOR_TWO_TICKS, ...wrk]), { env: unpacked('wrk').env });
  const rate = Number(stdout.match(/^Requests\/sec: +(\S+)/m)?.[1]);
  assert.ok(
    rate > 0 && !/Socket errors|Non-2xx/.test(stdout),
    `wrk failed under ${contender.label}:\n${stdout}`,
  );
  return rate;
}
