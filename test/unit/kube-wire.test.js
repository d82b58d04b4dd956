// Seeded property tests of the watch stream's framing and decoding. VEER_FUZZ_RUNS and VEER_FUZZ_SEED widen them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import protobuf from 'protobufjs';
import { encodingOf } from '../../dist/kube/encoding.js';
import { MAX_FRAME_BYTES } from '../../dist/kube/framing.js';
import { serviceFromJson } from '../../dist/kube/json.js';
import { endpointSlices, nodes, serviceCidrs, services } from '../../dist/kube/resources.js';
import { forSeeds } from '../support/seeded.js';

const PROTOBUF = encodingOf('application/vnd.kubernetes.protobuf;stream=watch');
const JSON_LINES = encodingOf('application/json');

// The objects are encoded by protobufjs from this schema. Fields named "unread" stand for all that veer skips.
const { root } = protobuf.parse(`syntax = "proto3";
  message Event { string type = 1; Raw object = 2; }
  message Raw { bytes raw = 1; }
  message Envelope { Named typeMeta = 1; bytes raw = 2; string unread = 4; }
  message Named { string name = 1; }
  message Meta {
    string name = 1; string namespace = 3; string uid = 5; string resourceVersion = 6; int64 unreadInt = 7;
    map<string, string> labels = 11; map<string, string> annotations = 12; repeated Named unread = 17;
  }
  message Port {
    optional string name = 1; optional string protocol = 2; optional int32 port = 3; Named unread = 4;
    int32 nodePort = 5;
  }
  message Service {
    message Timeout { int32 timeoutSeconds = 1; }
    message Affinity { Timeout clientIP = 1; }
    message Spec {
      repeated Port ports = 1; string clusterIP = 3; string type = 4; repeated string externalIPs = 5;
      string sessionAffinity = 7; repeated string loadBalancerSourceRanges = 9;
      string externalTrafficPolicy = 11; int32 healthCheckNodePort = 12; Affinity sessionAffinityConfig = 14;
      repeated string clusterIPs = 18; string internalTrafficPolicy = 22; fixed64 unreadInt = 900;
    }
    message Ingress { string ip = 1; string ipMode = 3; }
    message Balancer { repeated Ingress ingress = 1; }
    message Status { Balancer loadBalancer = 1; repeated Named unread = 2; }
    Meta metadata = 1; Spec spec = 2; Status status = 3;
  }
  message Slice {
    message Conditions { optional bool ready = 1; optional bool serving = 2; optional bool terminating = 3; }
    message Hints { repeated Named forZones = 1; repeated Named forNodes = 2; }
    message Endpoint {
      repeated string addresses = 1; Conditions conditions = 2; Named unread = 4; string nodeName = 6;
      Hints hints = 8; fixed32 unreadInt = 20;
    }
    Meta metadata = 1; repeated Endpoint endpoints = 2; repeated Port ports = 3; string addressType = 4;
  }
  message Node {
    message Taint { string key = 1; }
    message Spec { string podCIDR = 1; repeated Taint taints = 5; repeated string podCIDRs = 7; }
    message Address { string type = 1; string address = 2; }
    message Status { repeated Address addresses = 5; repeated Named unread = 8; }
    Meta metadata = 1; Spec spec = 2; Status status = 3;
  }
  message ServiceCidr {
    message Spec { repeated string cidrs = 1; }
    Meta metadata = 1; Spec spec = 2;
  }`);
root.resolveAll();

const RESOURCES = {
  Service: services(),
  Slice: endpointSlices(),
  Node: nodes(),
  ServiceCidr: serviceCidrs(),
};
const MEANINGFUL = {
  protocol: ['TCP', 'UDP', 'SCTP'],
  type: ['NodePort', 'LoadBalancer', 'ExternalName', 'InternalIP', 'ExternalIP'],
  clusterIP: ['None'],
  sessionAffinity: ['ClientIP'],
  externalTrafficPolicy: ['Local'],
  internalTrafficPolicy: ['Local'],
  ipMode: ['VIP', 'Proxy'],
  addressType: ['IPv4', 'IPv6'],
  key: ['ToBeDeletedByClusterAutoscaler'],
  labels: [
    'kubernetes.io/service-name',
    'topology.kubernetes.io/zone',
    'service.kubernetes.io/service-proxy-name',
    'service.kubernetes.io/headless',
  ],
  annotations: ['veer.io/a', 'veer.io/b'],
};

/** "Aa" and "BB" have the same hash in the table of shared words. */
const SYLLABLES = ['Aa', 'BB', 'é', 'Ã©', '✓', '\n', '\0', '10.0.', 'x'.repeat(130)];

function randomText(random, name) {
  if (MEANINGFUL[name] && random.int(4) > 0) return random.pick(MEANINGFUL[name]);
  return random.list(3, () => random.pick(SYLLABLES)).join('');
}

function randomMessage(random, type) {
  const one = ({ resolvedType, type: scalar, name }) => {
    if (resolvedType) return randomMessage(random, resolvedType);
    if (scalar === 'string') return randomText(random, name);
    return scalar === 'bool' ? random.int(2) === 0 : random.pick([0, 80, 65535, 2 ** 31 - 1, -1]);
  };
  const value = (field) => {
    if (field.map) return Object.fromEntries(random.list(3, () => [one(field), randomText(random)]));
    return field.repeated ? random.list(3, () => one(field)) : one(field);
  };
  return Object.fromEntries(
    type.fieldsArray.filter(() => random.int(5) > 0).map((field) => [field.name, value(field)]),
  );
}

function randomEvent(random) {
  const kind = random.pick(Object.keys(RESOURCES));
  const encode = (name, message) => root.lookupType(name).encode(message).finish();
  const object = randomMessage(random, root.lookupType(kind));
  object.metadata = { ...object.metadata, namespace: `n${randomText(random)}` };
  const envelope = encode('Envelope', { typeMeta: { name: 'v1' }, raw: encode(kind, object), unread: 'x' });
  const raw = Buffer.concat([Buffer.from('k8s\0'), envelope]);
  return { resource: RESOURCES[kind], object, frame: encode('Event', { type: 'ADDED', object: { raw } }) };
}

function decode(frame, resource) {
  const { object } = PROTOBUF.event(frame);
  return object.record(resource, object.metadata());
}

function withLength(frame, length = frame.length) {
  const header = Buffer.alloc(4);
  header.writeUInt32BE(length);
  return Buffer.concat([header, frame]);
}

test('protobuf and JSON give the same record', () =>
  forSeeds(2000, (random) => {
    const { resource, object, frame } = randomEvent(random);
    assert.deepEqual(decode(frame, resource), resource.fromJson(object));
  }));

test('a damaged frame gives a record or a plain error, and never disturbs the next', () =>
  forSeeds(2000, (random) => {
    const { resource, object, frame } = randomEvent(random);
    const damaged = Buffer.from(frame.subarray(0, random.int(4) ? undefined : random.int(frame.length)));
    for (let left = 1 + random.int(3); left > 0; left--) damaged[random.int(frame.length)] = random.int(256);
    const expected = resource.fromJson(object);
    let outcome;
    try {
      outcome = decode(damaged, resource);
    } catch (error) {
      outcome = error;
    }
    if (outcome instanceof Error)
      assert.match(outcome.message, /wire type|past its message|envelope|range|invalid|tag|group|depth/);
    else assert.deepEqual(Object.keys(outcome), Object.keys(expected));
    assert.deepEqual(decode(frame, resource), expected);
  }));

const FRAMINGS = {
  protobuf: [PROTOBUF, withLength],
  JSON: [JSON_LINES, (frame) => Buffer.concat([frame, Buffer.from('\n')])],
};
for (const [name, [encoding, wrap]] of Object.entries(FRAMINGS)) {
  test(`${name} frames come out whole however the stream is split, and a cut is noticed`, () =>
    forSeeds(2000, (random) => {
      const frames = random.list(6, () => Buffer.from(`{${randomText(random).replaceAll('\n', '')}`));
      const ends = [0];
      for (const frame of frames) ends.push(ends.at(-1) + wrap(frame).length);
      const stream = Buffer.concat(frames.map((frame) => wrap(frame)));
      const framer = encoding.framer();
      const received = [];
      for (let at = 0; at < stream.length;) {
        const chunk = stream.subarray(at, at + random.int(random.pick([3, 20, 600])));
        received.push(...framer.push(chunk));
        at += chunk.length;
        assert.equal(framer.between, ends.includes(at));
        assert.equal(received.length, ends.filter((end) => end <= at).length - 1);
      }
      assert.deepEqual(received, frames);
    }));
}

test('an overlong frame is refused', () => {
  assert.throws(
    () => [...PROTOBUF.framer().push(withLength(Buffer.alloc(0), MAX_FRAME_BYTES + 1))],
    /longer/,
  );
  assert.throws(() => [...JSON_LINES.framer().push(Buffer.alloc(MAX_FRAME_BYTES + 1))], /longer/);
});

test('a JSON field of the wrong type is named', () => {
  assert.throws(
    () => serviceFromJson({ spec: { ports: [{ port: '80' }] } }),
    /spec.ports\[0\].port must be an integer/,
  );
});
