// The plugin's diagnosis on real kubelets. A cluster is costly, so the files of diagnosis/ share one. Each of them
// leaves it as it found it.
import { after, before, describe } from 'node:test';
import { cluster, startCluster } from './diagnosis/cluster.js';
import { explainCases } from './diagnosis/explain.js';
import { checkCases } from './diagnosis/probe-check.js';
import { probeCases } from './diagnosis/probe.js';
import { fleetCases } from './diagnosis/fleet.js';
import { streamCases } from './diagnosis/streams.js';

before(startCluster);
after(() => cluster?.close());

describe('explain', explainCases);
describe('doctor, status and flows', fleetCases);
describe('top and trace', streamCases);
describe('probe', probeCases);
describe('check', checkCases);
