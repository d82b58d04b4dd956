// Turns the structs and enums of C headers into TypeScript, by way of the BTF that clang makes of them.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { readBtf } from './btf.js';

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const pascalCase = (name) => camelCase(`_${name}`);

/** Clang describes only the types that are used, so each declaration gets a variable. */
function compile(headers, [clang, ...flags]) {
  const declared = headers.flatMap((header) =>
    [...readFileSync(header, 'utf8').matchAll(/^(struct|enum) (\w+) \{/gm)].map(([, kind, name]) => ({
      kind,
      name,
    })),
  );
  const input = declared.map(({ kind, name }) => `${kind} ${name} layout_of_${name};`).join('\n');
  const includes = headers.flatMap((header) => ['-include', header]);
  const types = readBtf(
    execFileSync(clang, [...flags, ...includes, '-x', 'c', '-c', '-', '-o', '-'], { input }),
  );
  return {
    types,
    declared: declared.map(({ kind, name }) => {
      const type = types.find((candidate) => candidate.kind === kind && candidate.name === name);
      if (type === undefined) throw new Error(`${kind} ${name} is not in the BTF; an enum must fit 32 bits`);
      return type;
    }),
  };
}

/** Drops the first word of each value, and any more that all of them share with the enum's name. */
function renderEnum({ name, values }) {
  const nameWords = name.toUpperCase().split('_');
  const share = (prefix) => values.every(([value]) => value.startsWith(prefix));
  const prefixes = [
    `${values[0][0].split('_')[0]}_`,
    ...nameWords.map((_, last) => `${nameWords.slice(0, last + 1).join('_')}_`),
  ];
  const prefix = prefixes.findLast(share) ?? '';
  const type = pascalCase(name);
  const entries = values.map(([value, number]) => `'${value.slice(prefix.length)}': ${number}`);
  return `export const ${type} = { ${entries.join(', ')} } as const;
    export type ${type} = (typeof ${type})[keyof typeof ${type}];`;
}

/** A member's TypeScript `type` and its `codec`. */
function describe(types, id, place) {
  const type = types[id];
  const primitive = (codec, tsType) => ({ type: tsType, codec: `field.${codec}` });
  if (type.name === '__be16' || type.name === '__be32') return primitive(type.name.slice(2), 'number');
  if (type.kind === 'struct' && type.name === 'address') return primitive('address', 'string');
  if (type.kind === 'struct' && type.name !== '') {
    return { type: pascalCase(type.name), codec: camelCase(type.name) };
  }
  if (['typedef', 'const', 'volatile'].includes(type.kind) && type.name !== '__be64') {
    return describe(types, type.target, place);
  }
  if ((type.kind === 'int' || type.kind === 'enum') && type.size <= 8) {
    return primitive(`${type.signed ? 's' : 'u'}${type.size * 8}`, type.size === 8 ? 'bigint' : 'number');
  }
  if (type.kind === 'array') {
    const element = describe(types, type.target, place);
    if (element.codec === 'field.u8') return primitive(`bytes(${type.length})`, 'Buffer');
    return {
      type: `${element.type}[]`,
      codec: `field.array(${element.codec}, ${type.length})`,
    };
  }
  throw new Error(`${place} has no codec; use integers, arrays and named structs`);
}

function membersOf(types, struct) {
  return struct.members
    .filter(({ name }) => !name.startsWith('spare'))
    .map(({ name, type, offset, isBitfield }) => {
      const place = `${struct.name}.${name}`;
      if (isBitfield) throw new Error(`${place} is a bit field; use an integer of flags`);
      return { name: camelCase(name), offset, ...describe(types, type, place) };
    });
}

function renderStruct(types, struct) {
  const members = membersOf(types, struct);
  const type = pascalCase(struct.name);
  const codecs = members.map(({ name, offset, codec }) => `${name}: [${offset}, ${codec}]`);
  return `export interface ${type} { ${members.map((member) => `${member.name}: ${member.type}`).join('; ')} }
    export const ${camelCase(struct.name)} =
      field.struct<${type}>(${struct.size}, { ${codecs.join(', ')} });`;
}

/** A codec must be defined before those of the structs that contain it. */
function inDependencyOrder(types, declared) {
  const ordered = new Set();
  const visit = (type) => {
    for (const member of type.members ?? []) visit(types[member.type]);
    if (['array', 'typedef', 'const', 'volatile'].includes(type.kind)) visit(types[type.target]);
    if (declared.includes(type)) ordered.add(type);
  };
  declared.forEach(visit);
  return [...ordered];
}

/** Unformatted TypeScript that expects codec.ts as `field`. `compiler` is clang and its flags. */
export function renderLayout(headers, compiler) {
  const { types, declared } = compile(headers, compiler);
  return inDependencyOrder(types, declared)
    .filter(({ name }) => name !== 'address')
    .map((type) => (type.kind === 'enum' ? renderEnum(type) : renderStruct(types, type)))
    .join('\n\n');
}

/** The command that scripts/build compiles BPF with. */
export function bpfCompiler() {
  return readFileSync(new URL('../../out/release/bpf-compiler.txt', import.meta.url), 'utf8')
    .trim()
    .split('\n');
}
