// An API server whose objects never change. The real one takes minutes to start on an emulated CPU.
import http from 'node:http';
import { listen } from '../../lab/sockets.js';

const PORT = 6443;

/** Serves the objects on the host's loopback, and resolves to the URL. */
export async function serveObjects(host, objects) {
  const server = http.createServer((request, response) => {
    const { pathname, searchParams } = new URL(request.url, 'http://api');
    const answer = (code, body) =>
      response.writeHead(code, { 'content-type': 'application/json' }).end(JSON.stringify(body));
    if (request.method !== 'GET') return answer(201, {});
    if (searchParams.has('sendInitialEvents'))
      return answer(422, { kind: 'Status', code: 422, reason: 'Invalid' });
    if (searchParams.has('watch'))
      return response.writeHead(200, { 'content-type': 'application/json' }).flushHeaders();
    const [, name] = /^metadata\.name=(.*)/.exec(searchParams.get('fieldSelector')) ?? [];
    const items = objects
      .filter(({ metadata }) => !name || metadata.name === name)
      .filter(({ kind }) => pathname.endsWith(`/${kind.toLowerCase()}s`))
      .map((object) => ({
        ...object,
        metadata: { ...object.metadata, uid: object.metadata.name, resourceVersion: '1' },
      }));
    return answer(200, { kind: 'List', metadata: { resourceVersion: '1' }, items });
  });
  await listen(host, server, PORT, '127.0.0.1');
  return `http://127.0.0.1:${PORT}`;
}
