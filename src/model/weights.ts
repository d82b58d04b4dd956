// Endpoints' weights, from the annotations of their EndpointSlice.

import { ANNOTATION_PREFIX, type Endpoint, type SliceRecord } from '../kube/records.js';
import { canonicalAddress } from '../support/address.js';
import { hasAny } from './annotations.js';
import type { Balancing } from './balancing.js';
import { MAX_PROBLEMS_PER_REASON, quoted, type Report } from './problems.js';

export const DEFAULT_WEIGHT = 100;
const MAX_WEIGHT = 1000;

const SLICE_WEIGHT = `${ANNOTATION_PREFIX}weight`;
const ENDPOINT_WEIGHTS = `${ANNOTATION_PREFIX}endpoint-weights`;
const A_WEIGHT = `a whole number from 0 to ${MAX_WEIGHT}`;

interface WeightedSlice {
  readonly slice: SliceRecord;
  readonly problems: readonly string[];
}

const known = new WeakMap<SliceRecord, WeightedSlice>();

function parseWeight(text: string): number | undefined {
  return /^\d{1,4}$/.test(text.trim()) && Number(text) <= MAX_WEIGHT ? Number(text) : undefined;
}

/** Returns the weights by address, or the text of the first entry that cannot be parsed. */
function parseEndpointWeights(text: string): Map<string, number> | string {
  const weights = new Map<string, number>();
  for (const entry of text.split(/[,\n]/)) {
    if (entry.trim() === '') continue;
    const [addressText = '', weightText = '', ...more] = entry.split('=');
    const address = canonicalAddress(addressText.trim());
    const weight = parseWeight(weightText);
    if (address === undefined || weight === undefined || more.length > 0) return entry;
    weights.set(address, weight);
  }
  return weights;
}

/** An endpoint of weight 0 is in no backend set, so it gets no new flows, but it keeps its open flows. */
function withWeight(endpoint: Endpoint, weight: number): Endpoint {
  if (weight === DEFAULT_WEIGHT) return endpoint;
  if (weight > 0) return { ...endpoint, weight };
  return {
    ...endpoint,
    weight,
    ready: false,
    terminating: false,
    serving: endpoint.serving || endpoint.ready,
  };
}

function readWeights(slice: SliceRecord): WeightedSlice {
  const problems: string[] = [];
  let common = DEFAULT_WEIGHT;
  let byAddress = new Map<string, number>();
  for (const [key, text] of Object.entries(slice.annotations)) {
    if (key === SLICE_WEIGHT) {
      const weight = parseWeight(text);
      if (weight === undefined) problems.push(`${key}: ${quoted(text)} is ignored; give ${A_WEIGHT}`);
      else common = weight;
    } else if (key === ENDPOINT_WEIGHTS) {
      const weights = parseEndpointWeights(text);
      if (typeof weights !== 'string') byAddress = weights;
      else
        problems.push(
          `${key} is ignored because of ${quoted(weights)}; give ADDRESS=WEIGHT, with ${A_WEIGHT}`,
        );
    } else {
      problems.push(`${quoted(key)} is unknown; a slice takes ${SLICE_WEIGHT} and ${ENDPOINT_WEIGHTS}`);
    }
  }
  const endpoints = slice.endpoints.map((endpoint) =>
    withWeight(endpoint, byAddress.get(canonicalAddress(endpoint.address) ?? '') ?? common),
  );
  // Keep one problem more than the limit, so that addProblem says that some were left out.
  return { slice: { ...slice, endpoints }, problems: problems.slice(0, MAX_PROBLEMS_PER_REASON + 1) };
}

/** Copies each slice's weights to its endpoints, if the Service has turned weights on. */
export function withWeights(
  slices: readonly SliceRecord[],
  { weights }: Balancing,
  report: Report,
): readonly SliceRecord[] {
  if (!slices.some(({ annotations }) => hasAny(annotations))) return slices;
  return slices.map((slice) => {
    if (!hasAny(slice.annotations)) return slice;
    const reportForSlice = (message: string) =>
      report('InvalidAnnotation', `EndpointSlice ${slice.name}: ${message}`);
    let result = known.get(slice);
    if (!result) known.set(slice, (result = readWeights(slice)));
    result.problems.forEach(reportForSlice);
    if (weights) return result.slice;
    reportForSlice(`its weights are ignored; annotate the Service with ${ANNOTATION_PREFIX}weights: "true"`);
    return slice;
  });
}
