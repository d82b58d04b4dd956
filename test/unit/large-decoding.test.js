// Decoding takes time in proportion to an object's size, and keeps nothing of an object that is gone.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import protobuf from 'protobufjs';
import { serviceFromJson } from '../../dist/kube/json.js';
import { readMetadata, readSlice } from '../../dist/kube/protobuf.js';
import { Wire } from '../../dist/kube/wire.js';
import { assertLinear, megabytesKeptBy, times } from '../support/unit/cost.js';

const Slice = protobuf
  .parse(
    `syntax = "proto3";
    message Meta { map<string, string> annotations = 12; }
    message Named { string name = 1; }
    message Hints { repeated Named forZones = 1; repeated Named forNodes = 2; }
    message Endpoint { repeated string addresses = 1; Hints hints = 8; }
    message Slice { Meta metadata = 1; repeated Endpoint endpoints = 2; }`,
  )
  .root.lookupType('Slice');

const encode = (slice) => Buffer.from(Slice.encode(slice).finish());

function decode(bytes) {
  const wire = new Wire(bytes);
  return readSlice(wire, readMetadata(wire));
}

const annotated = (count) => ({
  metadata: { annotations: Object.fromEntries(times(count, (index) => [`veer.io/a${index}`, 'x'])) },
});

test('annotations in protobuf', () =>
  assertLinear(4000, (count) => {
    const bytes = encode(annotated(count));
    return () => assert.equal(decode(bytes).annotations[`veer.io/a${count - 1}`], 'x');
  }));

test('annotations in JSON', () =>
  assertLinear(4000, (count) => {
    const object = annotated(count);
    return () => assert.equal(serviceFromJson(object).annotations[`veer.io/a${count - 1}`], 'x');
  }));

test('hints', () =>
  assertLinear(20_000, (count) => {
    const names = times(count, () => ({ name: 'a' }));
    const bytes = encode({
      endpoints: [{ addresses: ['10.0.0.1'], hints: { forZones: names, forNodes: names } }],
    });
    return () => assert.equal(decode(bytes).endpoints[0].forNodes.length, count);
  }));

test('the old values of a long annotation are not kept', () => {
  const kept = megabytesKeptBy(() => {
    for (let version = 0; version < 200; version++) {
      decode(encode({ metadata: { annotations: { 'veer.io/a': String(version).padEnd(200_000, 'x') } } }));
    }
  });
  assert.ok(kept < 5, `${kept} MB`);
});
