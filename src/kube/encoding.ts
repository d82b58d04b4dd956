// The two encodings of the API server's replies behind one interface.

import { LengthFramer, LineFramer, type Framer } from './framing.js';
import { Fields, metadataFromJson } from './json.js';
import type { Metadata } from './metadata.js';
import { readMetadata } from './protobuf.js';
import type { Resource } from './resources.js';
import { Wire } from './wire.js';

const PROTOBUF_TYPE = 'application/vnd.kubernetes.protobuf';
export const JSON_TYPE = 'application/json';
export const ACCEPTED_TYPES = `${PROTOBUF_TYPE}, ${JSON_TYPE}`;

export interface Status {
  readonly code: number;
  readonly message: string;
  readonly retryAfterSeconds: number;
}

/** An object that is decoded only as far as it is asked for. */
export interface ApiObject {
  metadata(): Metadata;
  record<T>(resource: Resource<T>, metadata: Metadata): T;
  status(): Status;
}

interface WatchEvent {
  readonly type: string;
  readonly object: ApiObject;
}

interface Page {
  readonly version: string;
  /** Empty on the last page. */
  readonly continuation: string;
  readonly items: readonly ApiObject[];
}

export interface Encoding {
  framer(): Framer;
  event(frame: Buffer): WatchEvent;
  page(body: Buffer): Page;
  object(body: Buffer): ApiObject;
}

const MAGIC = 0x6b387300; // "k8s\0"
const ENVELOPE = { raw: 2 } as const;
const EVENT = { type: 1, object: 2 } as const;
const LIST = { metadata: 1, items: 2 } as const;
const LIST_META = { version: 2, continuation: 3 } as const;
const STATUS = { message: 3, details: 5, code: 6 } as const;
const DETAILS = { retryAfterSeconds: 5 } as const;

function openEnvelope(bytes: Buffer | undefined): Wire {
  if (bytes && bytes.length >= 4 && bytes.readUInt32BE() === MAGIC) {
    const wire = new Wire(bytes.subarray(4));
    for (const end = wire.rewind(); wire.next(end);) {
      if (wire.field === ENVELOPE.raw) return new Wire(wire.bytes());
    }
  }
  throw new Error('the bytes are not a Kubernetes protobuf envelope');
}

class ProtobufObject implements ApiObject {
  constructor(private readonly wire: Wire) {}

  metadata(): Metadata {
    return readMetadata(this.wire);
  }

  record<T>(resource: Resource<T>, metadata: Metadata): T {
    return resource.fromProtobuf(this.wire, metadata);
  }

  status(): Status {
    const { wire } = this;
    const status = { code: 0, message: '', retryAfterSeconds: 0 };
    for (const end = wire.rewind(); wire.next(end);) {
      const field: number = wire.field;
      if (field === STATUS.message) status.message = wire.text();
      else if (field === STATUS.code) status.code = wire.int();
      else if (field === STATUS.details) {
        for (const outer = wire.enter(); wire.next(outer);) {
          if (wire.field === DETAILS.retryAfterSeconds) status.retryAfterSeconds = wire.int();
        }
      }
    }
    return status;
  }
}

const protobufEncoding: Encoding = {
  framer: () => new LengthFramer(),
  object: (body) => new ProtobufObject(openEnvelope(body)),

  event(frame) {
    const wire = new Wire(frame);
    let type = '';
    let envelope;
    for (const end = wire.rewind(); wire.next(end);) {
      const field: number = wire.field;
      if (field === EVENT.type) type = wire.word();
      else if (field === EVENT.object) {
        for (const outer = wire.enter(); wire.next(outer);) if (wire.field === 1) envelope = wire.bytes();
      }
    }
    return { type, object: new ProtobufObject(openEnvelope(envelope)) };
  },

  page(body) {
    const wire = openEnvelope(body);
    const page = { version: '', continuation: '', items: [] as ApiObject[] };
    for (const end = wire.rewind(); wire.next(end);) {
      const field: number = wire.field;
      if (field === LIST.items) page.items.push(new ProtobufObject(new Wire(wire.bytes())));
      else if (field === LIST.metadata) {
        for (const outer = wire.enter(); wire.next(outer);) {
          if (wire.field === LIST_META.version) page.version = wire.text();
          else if (wire.field === LIST_META.continuation) page.continuation = wire.text();
        }
      }
    }
    return page;
  },
};

class JsonObject implements ApiObject {
  constructor(private readonly value: unknown) {}

  metadata(): Metadata {
    return metadataFromJson(this.value);
  }

  record<T>(resource: Resource<T>): T {
    return resource.fromJson(this.value);
  }

  status(): Status {
    const fields = new Fields(this.value);
    return {
      code: fields.int('code'),
      message: fields.text('message'),
      retryAfterSeconds: fields.object('details').int('retryAfterSeconds'),
    };
  }
}

const parseJson = (bytes: Buffer): unknown => JSON.parse(bytes.toString());

const jsonEncoding: Encoding = {
  framer: () => new LineFramer(),
  object: (body) => new JsonObject(parseJson(body)),

  event(frame) {
    const event = new Fields(parseJson(frame));
    return { type: event.text('type'), object: new JsonObject(event.raw('object')) };
  },

  page(body) {
    const list = new Fields(parseJson(body));
    return {
      version: list.object('metadata').text('resourceVersion'),
      continuation: list.object('metadata').text('continue'),
      items: list.list('items').map((item) => new JsonObject(item)),
    };
  },
};

export function encodingOf(contentType = ''): Encoding {
  if (contentType.startsWith(PROTOBUF_TYPE)) return protobufEncoding;
  if (contentType.startsWith(JSON_TYPE)) return jsonEncoding;
  throw new Error(`the reply's content type is "${contentType}", neither protobuf nor JSON`);
}
