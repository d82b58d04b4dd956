// Serves more Services than the lab's API server could hold. It records that server's protobuf frames, and
// replays renumbered copies as a streaming list.
import { once } from 'node:events';
import { get } from 'node:https';
import protobuf from 'protobufjs/minimal.js';
import { LengthFramer } from '../../dist/kube/framing.js';
import { endpointSlices, services } from '../../dist/kube/resources.js';
import { isStreamingList, startRelay } from '../../test/lab/relay.js';
import { identityOf, isSample } from './workload.js';

/** A sample and an ordinary Service, which must exist on the real server. */
export const RECORDED_SERVICES = 2;
const FRAMES_PER_CHUNK = 100;

function framed(frame) {
  const length = Buffer.alloc(4);
  length.writeUInt32BE(frame.length);
  return Buffer.concat([length, frame]);
}

const field = (number, ...parts) =>
  protobuf.Writer.create()
    .uint32((number << 3) | 2)
    .bytes(Buffer.concat(parts.map((part) => Buffer.from(part))))
    .finish();

function endOfList() {
  const annotation = field(12, field(1, 'k8s.io/initial-events-end'), field(2, 'true'));
  const object = field(1, field(6, '1'), annotation);
  return framed(Buffer.concat([field(1, 'BOOKMARK'), field(2, field(1, 'k8s\0', field(2, object)))]));
}

const textsOf = (index) => Object.values(identityOf(index)).flat();

/** Records the frame of Service `index`, and returns a function that gives it another number. */
async function record({ server, tls, tokens }, path, index) {
  const headers = { authorization: `Bearer ${tokens.admin}`, accept: 'application/vnd.kubernetes.protobuf' };
  const [body] = await once(
    get(`${server}${path}?watch=true&resourceVersion=0`, { ca: tls.cert, headers }),
    'response',
  );
  const framer = new LengthFramer();
  for await (const chunk of body) {
    const frame = [...framer.push(chunk)].find((each) => each.includes(identityOf(index).name));
    if (!frame) continue;
    const original = framed(frame);
    const occurrences = textsOf(index).flatMap((text, which) =>
      [...original.toString('latin1').matchAll(text.replaceAll('.', '\\.'))].map((match) => [
        which,
        match.index,
      ]),
    );
    return (other) => {
      const copy = Buffer.from(original);
      const texts = textsOf(other);
      for (const [which, offset] of occurrences) copy.write(texts[which], offset, 'latin1');
      return copy;
    };
  }
  throw new Error(`the watch of ${path} ended without Service ${index}`);
}

/** A relay that adds `count` Services to the real ones. Changes still come from the real server. */
export async function startReplay(lab, count) {
  const relay = await startRelay(lab.controlPlane, { address: lab.switch.ip[4] });
  for (const { path } of [services(), endpointSlices()]) {
    const [sample, ordinary] = await Promise.all(
      [0, 1].map((index) => record(lab.controlPlane, path, index)),
    );
    const chunks = [];
    for (let first = 0; first < count; first += FRAMES_PER_CHUNK) {
      const indexes = Array.from({ length: Math.min(FRAMES_PER_CHUNK, count - first) }, (_, n) => first + n);
      chunks.push(Buffer.concat(indexes.map((index) => (isSample(index) ? sample : ordinary)(index))));
    }
    async function* transform(live) {
      yield* chunks;
      yield endOfList();
      yield* live;
    }
    relay.inject(
      ({ forward }) =>
        forward({ url: `${path}?watch=true&resourceVersion=0&allowWatchBookmarks=true`, transform }),
      {
        when: (request) => request.path === path && isStreamingList(request),
      },
    );
  }
  return { kubeconfig: lab.controlPlane.kubeconfig({ server: relay.url }), close: () => relay.stop() };
}
