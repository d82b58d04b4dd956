// Plays a round's conversations: flows that begin before its events, and end after them.
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../lab/index.js';
import {
  closeFromBackend,
  halfClose,
  loseReplies,
  patientBackend,
  SILENCE_SECONDS,
} from '../../support/parity/closing.js';
import { PATIENCE } from '../../support/parity/cluster.js';
import { each, limiter } from '../../support/concurrency.js';
import { sendFragments } from '../../support/parity/fragments.js';
import { backendBehindLinks } from '../../support/parity/renumbering.js';
import { frontendsOf } from '../../support/parity/targets.js';
import { Trial } from '../../support/parity/trial.js';
import { untilServed } from '../../support/parity/wiring.js';

/** A UDP flow may lose datagrams while a proxy catches up with an event. It is over if it loses all for this long. */
const RECOVERY = 10_000;

function describe({ first }, result) {
  if (!result.backend) return result;
  return result.source === first.source ? 'answered' : 'answered, and seen at another address';
}

/**
 * Each kind begins on an open flow, before the events, and gives the function that finishes after them.
 * That resolves to the outcome.
 */
const KINDS = {
  async exchange({ flow, loss }) {
    if (loss) await flow.check({ timeout: 0 });
    return async () => {
      // The backend sends no FIN here. Node.js reports a reset as an end if it comes in one poll with the last data.
      if (flow.protocol === 'tcp') return describe(flow, await flow.check()).replace('closed', 'reset');
      let result;
      const isAnswered = async () => (result = await flow.check({ timeout: 200 })).backend;
      await until('an answer', isAnswered, { timeout: RECOVERY }).catch(() => {});
      return describe(flow, result);
    };
  },

  halfClose: ({ flow }) => halfClose(flow),

  async portReuse({ flow, backend }, { fromOtherAddress }) {
    const { host, family, target, first } = flow;
    await closeFromBackend(backend, flow);
    const source = fromOtherAddress ? host.otherIp[family] : undefined;
    const options = { source, sourcePort: first.localPort, timeout: PATIENCE, reset: true };
    return async () => describe(flow, await host.probe(target.ip[family], target.port, options));
  },

  fragments({ flow, turns }, { size, order }) {
    const { host, family, target, socket, first } = flow;
    const from = { address: socket.address().address, port: first.localPort };
    const to = { address: target.ip[family], port: target.port };
    const reorder = (fragments) => order.map((index) => fragments[index]);
    // A backend's socket has room for only a few large datagrams.
    return () =>
      turns(async () => {
        const payload = sendFragments(host, from, to, size, reorder);
        let echo;
        socket.once('message', (message) => (echo = message));
        await until('an echo', () => echo, { timeout: RECOVERY, interval: 1 }).catch(() => {});
        if (!echo) return 'dropped';
        const start = echo.indexOf('\n') + 1;
        return echo.subarray(start).equals(payload.subarray(start)) ? 'echoed' : 'corrupted';
      });
  },
};

/** The backends that conversations call, each behind a Service of its own, which no round changes. */
export class Conversations {
  #cluster;
  #trial;
  #backends;
  #services = {};

  static async start(cluster) {
    const { lab } = cluster;
    const t = new Trial(cluster);
    const conversations = new Conversations();
    const [pod1, pod2, outside] = await Promise.all([
      patientBackend(t, lab.n1),
      patientBackend(t, lab.n2),
      backendBehindLinks(t, lab.nodes),
    ]);
    conversations.#cluster = cluster;
    conversations.#trial = t;
    conversations.#backends = { pod1, pod2, outside };
    await each(Object.entries(conversations.#backends), async ([name, backend]) => {
      conversations.#services[name] = await t.served([backend]);
    });
    await conversations.#untilLinksServe();
    return conversations;
  }

  /** Opens the flows and lets the events happen. Gives a function that finishes them and resolves to their outcomes. */
  async begin({ conversations, renumberings }) {
    const t = new Trial(this.#cluster);
    const turns = limiter(2);
    const finishers = await each(conversations, (conversation) => this.#begin(t, turns, conversation));
    await each(renumberings, ({ node, order }) => this.#backends.outside.renumber(t.lab[node], order));
    const silence = sleep(SILENCE_SECONDS * 1000);
    return async () => {
      await silence;
      await this.#untilLinksServe();
      const outcomes = await each(finishers, (finish) => finish());
      await t.finish();
      return outcomes;
    };
  }

  #untilLinksServe() {
    const { nodes, ext } = this.#cluster.lab;
    return each(nodes, (node) =>
      untilServed(this.#trial, ext, frontendsOf(this.#services.outside, node).nodePort),
    );
  }

  async #begin(t, turns, conversation) {
    const { kind, backend, client, frontend, node, family, protocol, loss } = conversation;
    const target = frontendsOf(this.#services[backend], t.lab[node])[frontend];
    const [flow] = await t.hold([[t.lab[client], target]], { families: [family], protocols: [protocol] });
    if (!flow.first.backend) return () => `${flow.first} at once`;
    const lossRule = loss && (await loseReplies(t, flow.host, [flow]));
    const context = { flow, loss, turns, backend: this.#backends[backend] };
    const finish = await KINDS[kind](context, conversation);
    if (loss) await lossRule.lost().then(lossRule.end);
    return finish;
  }
}
