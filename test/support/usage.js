// Reads a process's memory and CPU use from /proc.
import { readdirSync, readFileSync } from 'node:fs';

const MEGABYTE = 2 ** 20;
const numberAfter = (label, text) => Number(text.match(new RegExp(`^${label}:\\s+(\\d+)`, 'm'))?.[1]);

/** The files of a /proc directory, except those that vanish meanwhile. */
function readEach(directory, suffix = '') {
  return readdirSync(directory).flatMap((name) => {
    try {
      return readFileSync(`${directory}/${name}${suffix}`, 'utf8');
    } catch {
      return [];
    }
  });
}

/** Resident memory now and at its peak. Children, such as nft or the kubeconfig reader, are not counted. */
export function memoryOf(pid) {
  const status = readFileSync(`/proc/${pid}/status`, 'utf8');
  return { steadyMb: numberAfter('VmRSS', status) / 1024, peakMb: numberAfter('VmHWM', status) / 1024 };
}

/** The kernel's figure for the BPF maps that the process holds. */
export function mapMegabytesOf(pid) {
  const maps = readEach(`/proc/${pid}/fdinfo`).filter((info) => info.includes('map_type:'));
  const bytesById = new Map(maps.map((info) => [numberAfter('map_id', info), numberAfter('memlock', info)]));
  return [...bytesById.values()].reduce((sum, bytes) => sum + bytes, 0) / MEGABYTE;
}

function cpuMs(pid) {
  const threads = readEach(`/proc/${pid}/task`, '/schedstat').reduce(
    (sum, line) => sum + parseInt(line) / 1e6,
    0,
  );
  const [childUser, childSystem] = readFileSync(`/proc/${pid}/stat`, 'utf8')
    .split(') ')[1]
    .split(' ')
    .slice(13);
  return threads + (Number(childUser) + Number(childSystem)) * 10;
}

/** The percentage of one core that the process and its finished children use during `action`. */
export async function cpuPercentDuring(pid, action) {
  const [before, started] = [cpuMs(pid), performance.now()];
  await action();
  return ((cpuMs(pid) - before) / (performance.now() - started)) * 100;
}
