import { askAgent } from '../../control/socket.js';
import type { Status } from '../../control/status.js';
import { messageOf } from '../../support/errors.js';

export type AgentView =
  | ({ readonly state: 'running' } & Status)
  | { readonly state: 'not running' }
  | { readonly state: 'not answering'; readonly error: string };

/** Never fails: what the pins say is worth printing whatever became of the agent. */
export async function viewAgent(pinDir: string): Promise<AgentView> {
  try {
    const status = await askAgent<Status>(pinDir, { command: 'status' });
    return status ? { state: 'running', ...status } : { state: 'not running' };
  } catch (error) {
    return { state: 'not answering', error: messageOf(error) };
  }
}
