// What each driver can do in XDP, from the netdev family of generic netlink (Linux 6.3 and later).
import { tolerate, withChannel } from './channel.js';
import { attribute, attributesOf, NETLINK_GENERIC, textOf, type Message } from './message.js';

const GENERIC_HEADER_BYTES = 4;
const Controller = {
  FAMILY: 16,
  GET_FAMILY: 3,
  ID: 1,
  NAME: 2,
  GROUPS: 7,
  GROUP_NAME: 1,
  GROUP_ID: 2,
} as const;
const Netdev = { GET: 1, DELETED: 3, CHANGED: 4, IFINDEX: 1, XDP_FEATURES: 3 } as const;
const Feature = { BASIC: 1, REDIRECT: 2, NDO_XMIT: 4 } as const;

export interface XdpSupport {
  /** The driver runs a program and can redirect from it. */
  readonly native: boolean;
  readonly transmits: boolean;
}

const command = (number: number): Buffer => Buffer.of(number, 1, 0, 0);

/** The groups and dumps for a Mirror of the features. Undefined on a kernel that does not report them. */
export async function findNetdevFamily(): Promise<
  { groups: number[]; dumps: [number, Buffer][] } | undefined
> {
  const [reply] = await withChannel(NETLINK_GENERIC, (channel) =>
    channel
      .request(Controller.FAMILY, command(Controller.GET_FAMILY), attribute(Controller.NAME, 'netdev'))
      .catch(tolerate('ENOENT')),
  );
  const attributes = attributesOf(reply?.body, GENERIC_HEADER_BYTES);
  const family = attributes.get(Controller.ID)?.readUInt16LE();
  if (family === undefined) return undefined;
  const groups = [...attributesOf(attributes.get(Controller.GROUPS)).values()]
    .map((group) => attributesOf(group))
    .filter((group) => textOf(group.get(Controller.GROUP_NAME)) === 'mgmt')
    .flatMap((group) => group.get(Controller.GROUP_ID)?.readUInt32LE() ?? []);
  return { groups, dumps: [[family, command(Netdev.GET)]] };
}

export class XdpFeatures {
  readonly #features = new Map<number, number>();

  constructor(private readonly onChange: (ifindex: number) => void) {}

  of(ifindex: number): XdpSupport {
    const features = this.#features.get(ifindex) ?? 0;
    const has = (feature: number): boolean => (features & feature) !== 0;
    return { native: has(Feature.BASIC) && has(Feature.REDIRECT), transmits: has(Feature.NDO_XMIT) };
  }

  apply({ body }: Message): void {
    const operation = body.readUInt8(0);
    if (operation > Netdev.CHANGED) return;
    const attributes = attributesOf(body, GENERIC_HEADER_BYTES);
    const ifindex = attributes.get(Netdev.IFINDEX)?.readUInt32LE() ?? 0;
    if (operation === Netdev.DELETED) this.#features.delete(ifindex);
    else this.#features.set(ifindex, attributes.get(Netdev.XDP_FEATURES)?.readUInt32LE() ?? 0);
    this.onChange(ifindex);
  }
}
