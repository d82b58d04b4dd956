// Counts what an earlier agent left in the maps. The memory budget needs this before anything is loaded or listed.

import { byTable, TABLE_NAMES, type Table } from '../compile/rows.js';
import { readConfig } from './config-map.js';
import { service } from '../layout/layout.generated.js';
import { LAYOUT } from '../layout/version.js';
import { PinDirectory } from './pins.js';
import { countEntries } from './row-map.js';
import { nameIn, visitEntries } from './service-counters.js';

export interface Survey {
  /** The full names of the Services that the node serves. */
  readonly served: Set<string>;
  readonly entries: Record<Table, number>;
  /** The size of the pinned flow table, or 0. */
  maxFlows: number;
}

export function emptySurvey(): Survey {
  return { served: new Set(), entries: byTable(() => 0), maxFlows: 0 };
}

/** Pins that are not veer's, or have an unknown layout, count as empty. The load rejects them later. */
export async function surveyPins(pinDir: string): Promise<Survey> {
  const pins = new PinDirectory(pinDir);
  const survey = emptySurvey();
  if ((pins.storedVersion() ?? Infinity) > LAYOUT.version) return survey;
  const settings = pins.openMap('config')!;
  survey.maxFlows = readConfig(settings).maxFlows;
  settings.close();
  for (const table of TABLE_NAMES) {
    const map = pins.openCurrentMap(table);
    if (!map) continue;
    if (table === 'services') {
      await visitEntries(map, (values, offset) => {
        survey.entries.services++;
        survey.served.add(nameIn(values.subarray(offset, offset + service.offsets.port)));
      });
    } else {
      survey.entries[table] = await countEntries(map);
    }
    map.close();
  }
  return survey;
}
