// Loaded into the agent. It prints the longest stall of the event loop between the first API request and SIGUSR2.
import { subscribe } from 'node:diagnostics_channel';

const TICK_MS = 5;
let timer;
let longest = 0;

subscribe('http.client.request.start', () => {
  let last = performance.now();
  timer ??= setInterval(() => {
    const now = performance.now();
    longest = Math.max(longest, now - last - TICK_MS);
    last = now;
  }, TICK_MS).unref();
});

process.on('SIGUSR2', () => {
  clearInterval(timer);
  process.stderr.write(`longest stall: ${longest} ms\n`);
});
