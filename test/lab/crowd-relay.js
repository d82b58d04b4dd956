// A relay that adds made-up Services to the real ones, more than the lab's API server could hold.
import protobuf from 'protobufjs/minimal.js';
import { LengthFramer } from '../../dist/kube/framing.js';
import { endpointSlices, services } from '../../dist/kube/resources.js';
import { isStreamingList, startRelay } from './relay.js';

const SLICE_SIZE = 100;
const FRAMES_PER_CHUNK = 200;

const tag = (number, type) => protobuf.Writer.create().uint32((number << 3) | type);
const integer = (number, value) => tag(number, 0).uint32(value).finish();
const field = (number, ...parts) =>
  tag(number, 2)
    .bytes(Buffer.concat(parts.map((part) => (typeof part === 'string' ? Buffer.from(part) : part))))
    .finish();

function framed(frame) {
  const length = Buffer.alloc(4);
  length.writeUInt32BE(frame.length);
  return Buffer.concat([length, frame]);
}

/** The field numbers are those of generated.proto in k8s.io/api. */
const event = (type, ...object) =>
  framed(Buffer.concat([field(1, type), field(2, field(1, 'k8s\0', field(2, ...object)))]));
const pair = (number, key, value) => field(number, field(1, key), field(2, value));
const END_OF_LIST = event('BOOKMARK', field(1, field(6, '1'), pair(12, 'k8s.io/initial-events-end', 'true')));
const port = (number) => Buffer.concat([field(1, 'http'), field(2, 'TCP'), integer(3, number)]);
const address = (first, index) => `10.${first + (index >> 16)}.${(index >> 8) & 255}.${index & 255}`;
const nameOf = (index) => `service-${String(index).padStart(6, '0')}`;

function metadata(index, name, ...rest) {
  const uid = String(index).padStart(36, '0');
  return field(1, field(1, name), field(3, 'default'), field(5, uid), field(6, '1234567'), ...rest);
}

function* serviceFrames({ count }) {
  for (let index = 0; index < count; index++)
    yield event(
      'ADDED',
      metadata(index, nameOf(index)),
      field(2, field(1, port(80)), field(3, address(112, index))),
    );
}

function* sliceFrames({ count, endpoints }) {
  const node = field(6, 'n2');
  for (let index = 0; index < count; index++) {
    for (let first = 0; first < endpoints; first += SLICE_SIZE) {
      const listed = Array.from({ length: Math.min(SLICE_SIZE, endpoints - first) }, (_, at) =>
        field(2, field(1, address(128, index * endpoints + first + at)), node),
      );
      const label = pair(11, 'kubernetes.io/service-name', nameOf(index));
      yield event(
        'ADDED',
        metadata(index, `${nameOf(index)}-${first}`, label),
        ...listed,
        field(3, port(8080)),
        field(4, 'IPv4'),
      );
    }
  }
}

function chunksOf(frames) {
  const all = [...frames];
  return Array.from({ length: Math.ceil(all.length / FRAMES_PER_CHUNK) }, (_, index) =>
    Buffer.concat(all.slice(index * FRAMES_PER_CHUNK, (index + 1) * FRAMES_PER_CHUNK)),
  );
}

/**
 * `crowd` is `{ count, endpoints }`: so many Services, with so many endpoints each. They come first in every list,
 * and the real objects last. Changes still come from the real server.
 */
export async function startCrowdRelay(lab, crowd) {
  const relay = await startRelay(lab.controlPlane, { address: lab.switch.ip[4] });
  for (const [{ path }, frames, kind] of [
    [services(), serviceFrames(crowd), ['v1', 'Service']],
    [endpointSlices(), sliceFrames(crowd), ['discovery.k8s.io/v1', 'EndpointSlice']],
  ]) {
    const chunks = chunksOf(frames);
    async function* transform(live) {
      let listed = (await lab.api.list(...kind)).length;
      yield* chunks;
      const framer = new LengthFramer();
      for await (const chunk of live) {
        for (const frame of framer.push(chunk)) {
          yield framed(frame);
          if (--listed === 0) yield END_OF_LIST;
        }
      }
    }
    relay.inject(({ forward }) => forward({ url: `${path}?watch=true&resourceVersion=0`, transform }), {
      when: (request) => request.path === path && isStreamingList(request),
    });
  }
  return { kubeconfig: lab.controlPlane.kubeconfig({ server: relay.url }), close: () => relay.stop() };
}
