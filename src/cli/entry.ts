// The root of the `veer` executable's bundle.
import { runProgram } from './executable.js';
import { createProgram } from './program.js';

export const main = (): Promise<void> => runProgram(createProgram());
