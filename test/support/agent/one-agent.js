// A lab in which only n1 runs veer, and the Events that its agent sends.
import { startLab } from '../../lab/index.js';

/** Starts the agent with `options`, or leaves that to the test. The pods of n2 are backends, which need no proxy. */
export async function startLabWithOneAgent(options) {
  const lab = await startLab({ proxy: 'none' });
  if (options) await lab.useProxy('veer', { nodes: [lab.n1], ...options });
  return lab;
}

export async function eventsAbout(lab, name) {
  return (await lab.api.list('v1', 'Event')).filter(({ involvedObject }) => involvedObject.name === name);
}
