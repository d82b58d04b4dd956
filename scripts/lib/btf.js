// Reads the data types out of a little-endian BPF object. The format is the kernel's Documentation/bpf/btf.rst.

/** By BTF_KIND number: the name, the bytes that follow the common header, and those of each item. */
const KINDS = [
  ['void', 0, 0],
  ['int', 4, 0],
  ['pointer', 0, 0],
  ['array', 12, 0],
  ['struct', 0, 12],
  ['union', 0, 12],
  ['enum', 0, 8],
  ['forward', 0, 0],
  ['typedef', 0, 0],
  ['volatile', 0, 0],
  ['const', 0, 0],
  ['restrict', 0, 0],
  ['function', 0, 0],
  ['prototype', 0, 8],
  ['variable', 4, 0],
  ['section', 0, 12],
  ['float', 0, 0],
  ['declaration tag', 4, 0],
  ['type tag', 0, 0],
  ['enum64', 0, 12],
];

const stringAt = (buffer, offset) => buffer.toString('latin1', offset, buffer.indexOf(0, offset));

function elfSection(elf, wanted) {
  const headers = Array.from({ length: elf.readUInt16LE(60) }, (_, index) => {
    const at = Number(elf.readBigUInt64LE(40)) + index * elf.readUInt16LE(58);
    return { name: elf.readUInt32LE(at), content: elf.subarray(Number(elf.readBigUInt64LE(at + 24))) };
  });
  const names = headers[elf.readUInt16LE(62)].content;
  const section = headers.find(({ name }) => stringAt(names, name) === wanted);
  if (section === undefined) throw new Error(`the object has no ${wanted} section; compile it with -g`);
  return section.content;
}

/** The types, indexed by id. `target` and a member's `type` are ids. */
export function readBtf(elf) {
  const btf = elfSection(elf, '.BTF');
  const word = (offset) => btf.readUInt32LE(offset);
  const nameAt = (offset) => stringAt(btf, word(4) + word(16) + word(offset));
  const types = [{ kind: 'void' }];

  const start = word(4) + word(8);
  for (let at = start; at < start + word(12);) {
    const info = word(at + 4);
    const [kind, extraBytes, itemBytes] = KINDS[(info >>> 24) & 0x1f];
    const kindFlag = info >>> 31 === 1;
    const body = at + 12;
    const items = Array.from({ length: itemBytes && info & 0xffff }, (_, index) => body + index * itemBytes);
    const type = { kind, name: nameAt(at), size: word(at + 8), target: word(at + 8) };

    if (kind === 'int') type.signed = (word(body) & (1 << 24)) !== 0;
    if (kind === 'array') Object.assign(type, { target: word(body), length: word(body + 8) });
    if (kind === 'enum') {
      type.signed = kindFlag;
      type.values = items.map((item) => [
        nameAt(item),
        kindFlag ? btf.readInt32LE(item + 4) : word(item + 4),
      ]);
    }
    if (kind === 'struct') {
      type.members = items.map((item) => ({
        name: nameAt(item),
        type: word(item + 4),
        offset: (word(item + 8) & 0xffffff) / 8,
        isBitfield: kindFlag && word(item + 8) >>> 24 !== 0,
      }));
    }
    types.push(type);
    at = body + extraBytes + items.length * itemBytes;
  }
  return types;
}
