import { LineCounter, parseAllDocuments } from 'yaml';
import { messageOf, OperatorError } from '../support/errors.js';
import { API_VERSION, KIND, quote, type Notice } from './catalog.js';

export type Mapping = Readonly<Record<string, unknown>>;

export function isMapping(value: unknown): value is Mapping {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Drops what an editor or a web page adds: no-break spaces, code fences and lines of // comment. Lines keep their numbers. */
function withoutPasteArtefacts(text: string): string {
  return text.replaceAll('\u00a0', ' ').replace(/^[ \t]*(\/\/|```).*$/gm, '');
}

/** JSON is read as the YAML that it also is. */
export function parseDocuments(text: string, source: string, notices: Notice[]): unknown[] {
  const lineCounter = new LineCounter();
  const options = { merge: true, prettyErrors: false, logLevel: 'error', lineCounter } as const;
  return parseAllDocuments(withoutPasteArtefacts(text), options).map((document) => {
    for (const error of document.errors) {
      const place = `${source}, line ${lineCounter.linePos(error.pos[0]).line}`;
      if (error.code !== 'DUPLICATE_KEY') {
        throw new OperatorError(`${place}: ${error.message}`, 'correct the YAML or JSON there');
      }
      notices.push({ level: 'warn', message: `${place} repeats a field; the last value counts` });
    }
    try {
      return document.toJS() as unknown;
    } catch (error) {
      throw new OperatorError(`${source}: ${messageOf(error)}`, 'correct the YAML', { cause: error });
    }
  });
}

/** Every object in the text, those inside a List or a ConfigMap included. */
function objectsIn(text: string, source: string, notices: Notice[]): Mapping[] {
  return parseDocuments(text, source, notices)
    .flatMap((document) => (isMapping(document) && Array.isArray(document.items) ? document.items : document))
    .filter(isMapping)
    .flatMap((object) => {
      if (object.kind !== 'ConfigMap' || !isMapping(object.data)) return [object];
      const inner = Object.entries(object.data).flatMap(([key, value]) =>
        typeof value === 'string' && value.includes(KIND)
          ? objectsIn(value, `${key} in ${source}`, notices)
          : [],
      );
      return [object, ...inner];
    });
}

/** The one KubeProxyConfiguration in a file's text. */
export function findConfiguration(text: string, path: string, notices: Notice[]): Mapping {
  const objects = objectsIn(text, path, notices);
  const [found, ...others] = objects.filter((object) => object.kind === KIND);
  if (found === undefined) {
    const kinds = new Set(objects.flatMap(({ kind }) => (typeof kind === 'string' ? quote(kind) : [])));
    throw new OperatorError(
      `${path} holds no ${KIND}${kinds.size > 0 ? `, only ${[...kinds].slice(0, 5).join(', ')}` : ''}`,
      `it needs a document with "apiVersion: ${API_VERSION}" and "kind: ${KIND}"`,
    );
  }
  if (others.length > 0) {
    throw new OperatorError(`${path} holds ${others.length + 1} documents of kind ${KIND}`, 'keep one');
  }
  if (found.apiVersion !== API_VERSION) {
    const actual =
      typeof found.apiVersion === 'string' ? `apiVersion ${quote(found.apiVersion)}` : 'no apiVersion';
    throw new OperatorError(`the ${KIND} in ${path} has ${actual}`, `set "apiVersion: ${API_VERSION}"`);
  }
  return found;
}
