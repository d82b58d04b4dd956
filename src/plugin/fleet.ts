// The nodes that a command asks. One that fails is named, and does not keep the others' answers from the operator.
import { PassThrough } from 'node:stream';
import type { Format } from '../cli/output/output.js';
import { nameOf } from '../migration/nodes.js';
import { inParallel } from '../migration/wait.js';
import { OperatorError } from '../support/errors.js';
import { groupBy } from '../support/group.js';
import { listOf } from '../support/words.js';
import type { Agents, Nodes } from './agents.js';
import { note } from './notes.js';
import { NodeError } from './remote-command.js';

/** Each node that is being asked costs this machine a kubectl process. */
const NODES_AT_ONCE = 16;
export const MOST_WATCHED_NODES = 50;

export interface FleetOptions {
  readonly nodes?: string;
  /** In milliseconds. */
  readonly timeout: number;
  readonly output: Format;
}

/** What a merged answer leaves out. */
export interface Gaps {
  readonly failedNodes: readonly { readonly node: string; readonly problem: string; readonly fix: string }[];
  readonly nodesWithoutVeer: readonly string[];
}

export class Fleet {
  /** The nodes whose agent runs. */
  readonly names: readonly string[];
  readonly #withoutVeer: readonly string[];
  readonly #failed: NodeError[];
  #width = NODES_AT_ONCE;
  #reported = 0;

  constructor({ running, failed, withoutVeer }: Nodes) {
    this.names = running.map(nameOf);
    this.#failed = [...failed];
    this.#withoutVeer = withoutVeer;
    if (withoutVeer.length > 0) note(`Not asked, because veer does not serve there: ${listOf(withoutVeer)}.`);
  }

  static async open(agents: Agents, { nodes }: Pick<FleetOptions, 'nodes'>): Promise<Fleet> {
    const found = await agents.nodes(nodes);
    if (found.running.length + found.failed.length > 0) return new Fleet(found);
    throw new OperatorError(
      'veer can run on no node',
      "check the chart's nodeSelector, affinity and tolerations",
    );
  }

  /** For a command that runs on all of its nodes at once. */
  watched(): this {
    if (this.names.length > MOST_WATCHED_NODES) {
      throw new OperatorError(
        `this watches at most ${MOST_WATCHED_NODES} nodes, and veer runs on ${this.names.length}`,
        'choose some with --nodes',
      );
    }
    this.#width = MOST_WATCHED_NODES;
    return this;
  }

  get gaps(): Gaps {
    return {
      failedNodes: this.#failed.map(({ node, reason, fix }) => ({ node, problem: reason, fix })),
      nodesWithoutVeer: this.#withoutVeer,
    };
  }

  /** Runs `action` for each node. `ended` is called once its failure, if any, is on record. */
  async each(action: (node: string) => Promise<void>, ended?: (node: string) => void): Promise<void> {
    if (this.names.length > this.#width) note(`Asking ${this.names.length} nodes, ${this.#width} at a time.`);
    await inParallel(this.names, this.#width, async (node) => {
      await action(node).catch((error: unknown) => {
        if (!(error instanceof NodeError)) throw error;
        this.#failed.push(error);
      });
      ended?.(node);
    });
  }

  /** The answers, in the order of the nodes. */
  async ask<T>(question: (node: string) => Promise<T>): Promise<Map<string, T>> {
    const answers = new Map<string, T>();
    await this.each(async (node) => void answers.set(node, await question(node)));
    return new Map(this.names.flatMap((node) => (answers.has(node) ? [[node, answers.get(node)!]] : [])));
  }

  /** The items of all nodes as they come. A slow reader holds the nodes back, so nothing piles up here. */
  merge<T>(itemsOf: (node: string) => AsyncIterable<T>, ended?: (node: string) => void): AsyncIterable<T> {
    const merged = new PassThrough({ objectMode: true }).setMaxListeners(0);
    this.each(async (node) => {
      for await (const item of itemsOf(node))
        if (!merged.write(item)) await new Promise((resolve) => merged.once('drain', resolve));
    }, ended).then(
      () => merged.end(),
      (error: Error) => merged.destroy(error),
    );
    return merged;
  }

  /** Names the nodes that have failed since the last call, those with one cause together, and sets the exit status. */
  reportFailures(): void {
    const fresh = this.#failed.slice(this.#reported);
    this.#reported = this.#failed.length;
    for (const alike of groupBy(fresh, ({ reason }) => reason)) {
      const [{ reason, fix }] = alike;
      note(`veer: ${listOf(alike.map(({ node }) => node).sort())}: ${reason}; ${fix}`);
      process.exitCode = 1;
    }
  }
}
