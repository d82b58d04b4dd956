// Edits the chain `inet t c` over netlink. nft reads every rule before each edit, which is too slow for a race.
import assert from 'node:assert/strict';
import { addon } from '../../../dist/native/addon.js';
import { attribute, encodeMessage, Flag, NETLINK_NETFILTER } from '../../../dist/node/netlink/message.js';

const [BEGIN, END, NEW_RULE, DELETE_RULE] = [0x10, 0x11, 0x0a06, 0x0a08];
const [CREATE, APPEND] = [0x400, 0x800];
const [HANDLE, EXPRESSIONS, POSITION] = [3, 4, 6];

const nested = (type, ...attributes) => attribute(type | 0x8000, Buffer.concat(attributes));
const handleAttribute = (type, handle) =>
  attribute(type, Buffer.from(BigUint64Array.of(BigInt(handle)).buffer).reverse());
const NOTRACK = nested(EXPRESSIONS, nested(1, attribute(1, 'notrack')));

function message(type, flags, ...attributes) {
  const body = Buffer.concat([Buffer.of(1, 0, 0, 0), attribute(1, 't'), attribute(2, 'c'), ...attributes]);
  return encodeMessage({ type, flags: Flag.REQUEST | flags, body });
}

export const edit = {
  insert: () => message(NEW_RULE, CREATE, NOTRACK),
  append: () => message(NEW_RULE, CREATE | APPEND, NOTRACK),
  addAfter: (handle) => message(NEW_RULE, CREATE | APPEND, handleAttribute(POSITION, handle), NOTRACK),
  replace: (handle) => message(NEW_RULE, Flag.REPLACE, handleAttribute(HANDLE, handle), NOTRACK),
  delete: (handle) => message(DELETE_RULE, 0, handleAttribute(HANDLE, handle)),
};

/** Returns a function that commits edits. The kernel replies only to refuse one, so any reply fails the test. */
export function openEditor(t) {
  const onData = (reply) => assert.fail(`an edit was refused with ${reply.readInt32LE(16)}`);
  const socket = addon().openNetlink({
    protocol: NETLINK_NETFILTER,
    onData,
    onOverflow: assert.fail,
    onError: assert.fail,
  });
  t.after(() => socket.close());
  const boundary = (type) => encodeMessage({ type, flags: Flag.REQUEST, body: Buffer.of(0, 0, 0, 10) });
  return (edits) => socket.send(Buffer.concat([boundary(BEGIN), ...edits, boundary(END)]));
}
