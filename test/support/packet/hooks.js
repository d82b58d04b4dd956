// Runs a hook on one frame, through BPF_PROG_TEST_RUN.

const VERDICTS = { [-1]: 'next', 2: 'drop', 7: 'redirect' };
const XDP_VERDICTS = { 1: 'drop', 2: 'pass', 3: 'tx', 4: 'redirect' };

export const TC_HOOKS = ['ingress', 'egress', 'explain'];

/** Offsets in struct __sk_buff and struct xdp_md. */
const SKB = {
  mark: 8,
  cameBy: 36,
  ifindex: 40,
  tag: 48,
  hook: 52,
  isL3: 60,
  detail: 64,
  gsoSize: 176,
  size: 192,
};
const XDP = { dataEnd: 4, ifindex: 12, size: 24 };

const context = Buffer.alloc(SKB.size);

/**
 * BPF_F_TEST_SKB_CHECKSUM_COMPLETE, from Linux 6.11. The frame comes with the checksum that a NIC would compute,
 * and the run throws EBADMSG if the hook leaves that checksum wrong.
 */
export const WITH_NIC_SUM = 4;

/** The packet mark. Every bit is set, to catch a hook that clears any. */
export const MARK = 0xffff_ffff;

/** `runner` is the program of hook.bpf.c. `cameBy` is the ifindex that a forwarded packet came in by. */
export function runTc(
  runner,
  hook,
  { ifindex, headerLength },
  frame,
  { tag = 0, detail = 0, mark = MARK, cameBy = 0, gsoSize = 0, repeat, flags } = {},
) {
  const fields = {
    mark,
    cameBy,
    ifindex,
    tag,
    detail,
    hook: TC_HOOKS.indexOf(hook),
    isL3: Number(!headerLength),
    gsoSize,
  };
  for (const name in fields) context.writeUInt32LE(fields[name], SKB[name]);
  const result = runner.testRun({ data: frame, context, repeat, flags });
  return {
    verdict: VERDICTS[result.retval] ?? result.retval,
    frame: result.data,
    tag: result.context.readUInt32LE(SKB.tag),
    mark: result.context.readUInt32LE(SKB.mark),
  };
}

export function runXdp(program, { ifindex }, frame) {
  const metadata = Buffer.alloc(XDP.size);
  metadata.writeUInt32LE(frame.length, XDP.dataEnd);
  metadata.writeUInt32LE(ifindex, XDP.ifindex);
  const { retval, data } = program.testRun({ data: frame, context: metadata });
  return { verdict: XDP_VERDICTS[retval] ?? retval, frame: data, tag: 0 };
}
