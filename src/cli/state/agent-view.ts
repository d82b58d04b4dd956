// The agent's status, or the reason why there is none.
import { askAgent } from '../../control/socket.js';
import type { Status } from '../../control/status.js';
import { messageOf } from '../../support/errors.js';

export type AgentView =
  | ({ readonly state: 'running' } & Status)
  | { readonly state: 'not running' }
  | { readonly state: 'not answering'; readonly error: string };

/** Never rejects, so that a command can still print what the pins hold when the agent is down. */
export async function viewAgent(pinDir: string): Promise<AgentView> {
  try {
    const status = await askAgent<Status>(pinDir, { command: 'status' });
    return status ? { state: 'running', ...status } : { state: 'not running' };
  } catch (error) {
    return { state: 'not answering', error: messageOf(error) };
  }
}
