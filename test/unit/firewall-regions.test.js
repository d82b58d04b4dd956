// A set of flows that is too complex to keep exactly is approximated. The approximation must err on the safe
// side: it may cover more flows than a rule does, but never fewer.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Requirement, AnalysisSize } from '../../dist/layout/layout.generated.js';
import { partition } from '../../dist/node/firewall/matching.js';
import { ADDRESSES, includes, numberOf, only, union } from '../../dist/node/firewall/ranges.js';
import { buildRegions } from '../../dist/node/firewall/regions.js';
import { forSeeds } from '../support/seeded.js';

const EITHER = [[0n, 1n]];
const PORTS = [[0n, 65_535n]];
const EVERY_FLOW = {
  ...{ device: [[1n, 0xffff_ffffn]], protocol: only(6), frontendPort: PORTS, backendPort: PORTS },
  ...{ client: ADDRESSES.IPv4, frontend: ADDRESSES.IPv4, backend: ADDRESSES.IPv4 },
  ...{ frontendIsLocal: EITHER, backendIsLocal: EITHER, masquerades: EITHER, byRoot: EITHER },
};
const CHAIN = { backend: 'nftables', family: 'inet', table: 'host', name: 'rules' };
const FIRST = {
  client: numberOf('10.1.0.0'),
  frontend: numberOf('10.2.0.0'),
  backend: numberOf('10.3.0.0'),
  frontendPort: 1n,
};
const VARYING = Object.keys(FIRST);

const valueOf = (random, dimension, spread) => FIRST[dimension] + BigInt(random.int(spread));
const toBigInt = (bound) => (Array.isArray(bound) ? (bound[0] << 64n) | bound[1] : BigInt(bound));

test('the regions fit the map, and cover every flow that has a requirement', () =>
  forSeeds(30, (random) => {
    const requirements = random.list(500, (_, id) => {
      const box = { ...EVERY_FLOW };
      for (const dimension of [random.pick(VARYING), random.pick(VARYING)])
        box[dimension] = union(
          [0, ...random.list(20, () => 0)].flatMap(() => only(valueOf(random, dimension, 5000))),
        );
      const requirement = random.pick([
        Requirement.CONNTRACK,
        Requirement.CLOSED,
        Requirement.NO_ENTRY,
        Requirement.EVERY_PACKET,
        Requirement.EVERY_CONNECTION,
      ]);
      return { requirement, box, sure: true, chain: CHAIN, rule: { id } };
    });
    const { regions } = buildRegions(requirements);
    assert.ok(regions.length <= AnalysisSize.REGIONS);
    for (const { requirement, box } of requirements) {
      const flow = VARYING.map((dimension) => [dimension, random.pick(box[dimension])[1]]);
      const covers = (region) =>
        flow.every(
          ([each, value]) => toBigInt(region[each].first) <= value && value <= toBigInt(region[each].last),
        );
      assert.ok(regions.some((region) => region.requirement === requirement && covers(region)));
    }
  }));

test('the regions without cached verdicts are few, and get only the capacity that the others leave', () => {
  const apart = (requirement, count) =>
    Array.from({ length: count }, (_, id) => {
      const box = { ...EVERY_FLOW, backend: only(FIRST.backend + BigInt(2 * id)) };
      return { requirement, box, sure: true, chain: CHAIN, rule: { id } };
    });
  for (const [others, uncached, most] of [
    [0, 200, 32],
    [250, 20, 6],
    [255, 20, 1],
  ]) {
    const requirements = apart(Requirement.CONNTRACK, others);
    const { regions } = buildRegions([...apart(Requirement.EVERY_CONNECTION, uncached), ...requirements]);
    assert.deepEqual(regions.slice(0, others), buildRegions(requirements).regions);
    assert.ok(regions.length > others && regions.length <= others + most);
  }
  const { regions } = buildRegions([
    ...apart(Requirement.EVERY_CONNECTION, 5),
    ...apart(Requirement.CONNTRACK, 300),
  ]);
  assert.equal(
    regions.filter(({ requirement }) => requirement === Requirement.EVERY_CONNECTION).length,
    5,
    'capacity is left unused',
  );
});

test('with sets of concatenations, a flow may be undecided but is never decided wrongly', () =>
  forSeeds(60, (random) => {
    const fields = { source: 'client', destination: 'frontend', destinationPort: 'frontendPort' };
    const view = {
      source: { address: 'client' },
      destination: { address: 'frontend', port: 'frontendPort' },
    };
    const element = () =>
      Object.entries(fields).map(([field, dimension]) => ({
        kind: 'value',
        field,
        ranges: only(valueOf(random, dimension, 40)),
      }));
    const set = () => ({
      kind: 'any',
      alternatives: [element(), ...random.list(35, element)],
      negated: random.int(2) === 1,
    });
    const matches = [set(), ...random.list(2, set)];
    const { yes, maybe, no } = partition(EVERY_FLOW, matches, view, { mask: 0, value: 0 }, {});
    assert.ok(yes.length + maybe.length <= 256);
    for (const flow of matches.flatMap(({ alternatives }) => alternatives)) {
      const isIn = (box) => flow.every(({ field, ranges }) => includes(box[fields[field]], ranges[0][0]));
      const isListed = (other) =>
        other.every(({ ranges }, index) => ranges[0][0] === flow[index].ranges[0][0]);
      const holds = matches.every(({ alternatives, negated }) => alternatives.some(isListed) !== negated);
      assert.ok([...(holds ? yes : no), ...maybe].some(isIn));
      assert.ok(!(holds ? no : yes).some(isIn));
    }
  }));
