// When doctor blames a node, and when its backends.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { findingsOn } from '../../dist/cli/doctor/backends.js';
import { Handshake } from '../../dist/layout/layout.generated.js';
import { judge } from '../../dist/model/evidence.js';

const NOW = 1000;

/** A backend whose last three handshakes ended alike, `ago` seconds ago. The address's third byte is its node. */
function backend(address, result, ago, { service = 'shop/web', takesFlows = true } = {}) {
  const [answeredSecond, failedSecond] = result === 'ANSWERED' ? [NOW - ago, 0] : [0, NOW - ago];
  const recent = BigInt(Handshake[result] * 0b010101);
  const entry = { recent, answeredSecond, failedSecond, failingSince: failedSecond, sourceFailures: 1 };
  const servicePort = { service, port: 80, protocol: 'TCP' };
  return {
    servicePort,
    address,
    port: 8080,
    onNode: address.startsWith('10.0.1.'),
    evidence: judge(entry, takesFlows, NOW),
  };
}

function blamed(...called) {
  const nodes = new Map(called.map(({ address }) => [address, `n${address.split('.')[2]}`]));
  return findingsOn(called, nodes).map(({ problem }) =>
    /^no backend on (\w+)|^\S+(?=:80:)|^\d+ more/.exec(problem).findLast(Boolean),
  );
}

const silent = (node) => [1, 2].map((host) => backend(`10.0.${node}.${host}`, 'UNANSWERED', 10));
const elsewhere = backend('10.0.3.1', 'ANSWERED', 1);

for (const [name, called, wanted] of [
  ['two silent backends show a silent node', [...silent(2), elsewhere], ['n2']],
  [
    'an answer from before the silence does not excuse it',
    [...silent(2), backend('10.0.2.3', 'ANSWERED', 60), elsewhere],
    ['n2'],
  ],
  ['a later answer does', [...silent(2), backend('10.0.2.3', 'ANSWERED', 5), elsewhere], ['shop/web']],
  [
    'so does a later refusal',
    [...silent(2), backend('10.0.2.3', 'REFUSED', 5), elsewhere],
    ['shop/web', 'shop/web'],
  ],
  ['one silent backend does not show a silent node', [silent(2)[0], elsewhere], ['shop/web']],
  ['no node is blamed while none answers', [...silent(2), ...silent(3)], ['shop/web']],
  ['this node is never the silent one', [...silent(1), elsewhere], ['shop/web']],
  ['a terminating backend is not failing', [backend('10.0.2.1', 'REFUSED', 1, { takesFlows: false })], []],
  ['old failures are forgotten', [backend('10.0.2.1', 'REFUSED', 301)], []],
]) {
  test(name, () => assert.deepEqual(blamed(...called), wanted));
}

test('the findings are limited', () => {
  const many = Array.from({ length: 25 }, (_, index) =>
    backend('10.0.2.1', 'REFUSED', 1, { service: `shop/web${index}` }),
  );
  assert.deepEqual(blamed(...many).slice(10), ['15 more']);
});
