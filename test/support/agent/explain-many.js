// Runs on a node, and explains each [source, destination] on standard input from the pins, in one process.
import { json } from 'node:stream/consumers';
import { explain } from '../../../dist/cli/explain/explain.js';
import { LiveSource } from '../../../dist/cli/explain/live.js';
import { parseQuery } from '../../../dist/cli/explain/query.js';

const source = await LiveSource.open(process.argv[2]);
const explanations = [];
for (const pair of await json(process.stdin)) explanations.push(await explain(parseQuery(...pair), source));
console.log(JSON.stringify(explanations));
