/** Replaces the agent's logger, and keeps the messages. */
export function recordingLog() {
  const [infos, warnings] = [[], []];
  return { infos, warnings, info: (line) => infos.push(line), warn: (line) => warnings.push(line) };
}
