// A probe's turn on a node: the lock that lets one send at a time, and the steering that picks its flows' backends.
import { PROTOCOL_NUMBERS } from '../../compile/compile.js';
import { lockWithin } from '../../control/lock.js';
import type { Dataplane } from '../../dataplane/dataplane.js';
import { mapSeconds } from '../../dataplane/flow-scan.js';
import { PinDirectory } from '../../dataplane/pins.js';
import { probeSteering } from '../../layout/layout.generated.js';
import type { Handle } from '../../native/addon.js';
import type { AddressPort } from '../../support/address.js';
import { OperatorError } from '../../support/errors.js';
import { ARRIVALS } from '../explain/live.js';
import type { Probe } from './report.js';

const FIRST_ENTRY = Buffer.alloc(4);
const STEERING_SECONDS = 12;
/** Enough for another probe that waits out a silent backend. */
const WAIT_MS = 4000;

export interface Turn extends Handle {
  readonly ticket: number;
  /** Throws unless the hooks will still steer a request that is sent now. */
  requireSteering(): void;
}

/** The agent's lock is on the pin directory itself, so this one is on a directory inside it. */
async function lock(pinDir: string): Promise<Handle> {
  const held = await lockWithin(new PinDirectory(pinDir).path('maps'), WAIT_MS);
  if (held) return held;
  throw new OperatorError('another probe is running on this node', 'try again in a few seconds');
}

export async function takeTurn(
  pinDir: string,
  dataplane: Dataplane,
  ticket: number,
  { source, destination }: Pick<Probe, 'source' | 'destination'>,
  backends: readonly AddressPort[],
): Promise<Turn> {
  const steering = dataplane.map('probe_steering');
  const held = await lock(pinDir);
  const until = mapSeconds() + STEERING_SECONDS;
  steering.update(
    FIRST_ENTRY,
    probeSteering.encode({
      until: backends.length > 0 ? until : 0,
      ticket,
      client: source.address,
      arrival: ARRIVALS[source.arrival],
      frontend: destination.address,
      port: destination.port,
      protocol: PROTOCOL_NUMBERS[destination.protocol],
      backends,
    }),
  );
  return {
    ticket,
    requireSteering() {
      if (mapSeconds() + 1 >= until)
        throw new OperatorError('the probe was held up for too long', 'run it again');
    },
    close() {
      steering.update(FIRST_ENTRY, probeSteering.encode({}));
      held.close();
    },
  };
}
