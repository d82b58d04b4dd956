import { OperatorError } from '../support/errors.js';

/** The version of the pinned maps' format. Using a spare field needs no new version if zero keeps the old behaviour. */
export const LAYOUT = { version: 2 } as const;

/** The agent upgrades from every earlier layout. The commands that read a node know only the current one. */
export function requireKnownVersion(pinDir: string, stored: number, oldest: number): void {
  const isNewer = stored > LAYOUT.version;
  if (!isNewer && stored >= oldest) return;
  throw new OperatorError(
    `${pinDir} holds state of layout ${stored} from ${isNewer ? 'a newer' : 'an older'} veer, and this one` +
      ` has layout ${LAYOUT.version}`,
    isNewer
      ? 'run that version, or "veer cleanup", which breaks open connections'
      : 'run the command of that version, or start this agent, which converts the state',
  );
}
