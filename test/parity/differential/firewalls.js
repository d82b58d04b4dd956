// Loads a round's generated rules on the nodes, and collects the findings of `veer doctor` about them.
import { setTimeout as sleep } from 'node:timers/promises';
import { firewallFindings, ANALYSIS_TIME, translatedByConntrack } from '../../support/firewall/inspect.js';
import {
  chain,
  installIptables,
  installNftables,
  removable,
} from '../../support/firewall/fixtures/install.js';
import { reasonCounter, ruleCounter } from '../../lab/drops.js';
import { BACKEND_PORT } from '../../lab/index.js';
import { each } from '../../support/concurrency.js';
import { DIVERTED_PORT, renderIptables, renderNftables } from './render-rules.js';

/** Longer than any lease that the agent holds. */
const ABSENCE = 1500;

const ROUTER_TABLE = 'inet router';
/** Why veer may drop a flow when no rule is loaded. */
const DROP_REASONS = ['source_range', 'no_local_backend', 'unallocated_address'];

const linesOf = (content) => [content].flat(Infinity).filter(Boolean);

function describeIptables(backend, family, { ipsets, iptables }) {
  const sets = Object.entries(ipsets).map(([name, { members }]) => `ipset ${name}: ${members.join(' ')}`);
  const rules = Object.entries(iptables).flatMap(([table, chains]) =>
    Object.entries(chains).flatMap(([chain, content]) => [
      ...(content.policy === 'DROP' ? [`-t ${table} -P ${chain} DROP`] : []),
      ...linesOf(content.first ?? content).map((rule) => `-t ${table} -A ${chain} ${rule}`),
    ]),
  );
  return [...sets, ...rules.map((rule) => `${family === 4 ? 'iptables' : 'ip6tables'}-${backend} ${rule}`)];
}

/** Gives `{ remove, listing }`, where `listing` has the rules as lines of text. */
async function loadRuleset(node, ruleset, services) {
  const [installed, listing] = [[], []];
  for (const [index, base] of ruleset.entries()) {
    const parts = [base, `gen${index}`, { node, services }];
    if (base.backend === 'nftables') {
      const tables = renderNftables(...parts);
      listing.push(...Object.entries(tables).flatMap(([name, body]) => [`table ${name}`, ...linesOf(body)]));
      installed.push(await installNftables(node, tables));
    } else {
      const describe = (family) => renderIptables(...parts, family);
      listing.push(
        ...node.lab.families.flatMap((family) => describeIptables(base.backend, family, describe(family))),
      );
      installed.push(await installIptables(node, base, describe));
    }
  }
  return { ...removable(installed), listing };
}

/** The findings that may explain a difference. Those about iptables mode's accept rules cannot: nftables mode has none either. */
const relevantFindings = async (node) =>
  (await firewallFindings(node)).filter(({ problem }) => !/traffic for pods|health checks/.test(problem));

/** The generated rules of one lab, round after round. */
export class Firewalls {
  #lab;
  #underVeer;
  /** The time by which veer must have analysed the last change. */
  #readAt = 0;
  #counted = new Set();

  static async start({ lab, setting }) {
    const firewalls = new Firewalls();
    firewalls.#lab = lab;
    firewalls.#underVeer = setting.proxy === 'veer';
    const diverted = [lab.a2, lab.b2, ...lab.nodes];
    await each(diverted, (host) => host.serve(DIVERTED_PORT, { name: `${host.name}:${DIVERTED_PORT}` }));
    // A frontend that no node translates would loop between the router and n1 until its hop limit, with a random outcome.
    const noLoops = chain(
      'forward',
      'type filter hook forward priority 0',
      'iifname eth0 oifname eth0 counter drop',
    );
    await installNftables(lab.rtr, { [ROUTER_TABLE]: noLoops });
    // Where the default route leads to this gateway instead, such flows end in its blackhole route.
    const arrivals = chain(
      'prerouting',
      'type filter hook prerouting priority 0',
      'meta l4proto { tcp, udp } counter',
    );
    await installNftables(lab.nat, { [ROUTER_TABLE]: arrivals });
    return firewalls;
  }

  /**
   * Runs `observe` under a round's rules, which are there for no longer. Resolves to its result with
   * `listings` and `errors`: by node, the rules and the errors of `veer doctor`'s firewall check.
   */
  async under({ rulesets, away }, services, observe) {
    const { nodes } = this.#lab;
    const byNode = (values) => Object.fromEntries(nodes.map(({ name }, index) => [name, values[index]]));
    const ask = () =>
      each(nodes, (node) =>
        this.#underVeer && rulesets[node.name].length > 0 ? relevantFindings(node) : [],
      );

    const loaded = await each(nodes, (node) => loadRuleset(node, rulesets[node.name], services));
    this.#changed(rulesets);
    await this.read();
    const absent = this.#underVeer && away;
    // Where the agents stay, the probes come first, so that they get no more time to read than is promised.
    const early = absent && (await ask());
    if (absent) await this.#sendAway(away);
    const observed = await observe();
    const errors = early || (await ask());
    await each(loaded, ({ remove }) => remove());
    if (absent) await this.#bringBack(away);
    this.#changed(rulesets);
    return { ...observed, listings: byNode(loaded.map(({ listing }) => listing)), errors: byNode(errors) };
  }

  /** Waits for as long as veer may take to notice the last change. */
  async read() {
    if (this.#underVeer) await sleep(Math.max(0, this.#readAt - performance.now()));
  }

  /** The packets that veer and the routers have dropped so far. It is undefined under kube-proxy, which counts none. */
  async countDrops() {
    if (!this.#underVeer) return undefined;
    const { nodes, rtr, nat } = this.#lab;
    const counters = [
      ...nodes.flatMap((node) => DROP_REASONS.map((reason) => reasonCounter(node, reason))),
      ...[rtr, nat].map((router) => ruleCounter(router, ROUTER_TABLE)),
    ];
    return (await each(counters, ({ read }) => read())).reduce((sum, count) => sum + count);
  }

  /** How many new flows to backends the nodes' conntrack has translated since the last call. */
  async countTranslated() {
    const before = this.#counted.size;
    await each(this.#lab.nodes, async (node) => {
      for (const { id, replyPort } of await translatedByConntrack(node)) {
        if (replyPort === BACKEND_PORT) this.#counted.add(`${node.name} ${id}`);
      }
    });
    return this.#counted.size - before;
  }

  #changed(rulesets) {
    const times = Object.values(rulesets).flatMap((ruleset) =>
      ruleset.map(({ backend }) => ANALYSIS_TIME[backend]),
    );
    this.#readAt = Math.max(this.#readAt, performance.now() + Math.max(0, ...times));
  }

  async #sendAway(how) {
    await each(this.#lab.nodes, ({ proxy }) =>
      how === 'killed' ? proxy.kill() : proxy.child.kill('SIGSTOP'),
    );
    await sleep(ABSENCE);
  }

  #bringBack(how) {
    return each(this.#lab.nodes, (node) =>
      how === 'killed' ? node.restartProxy() : node.proxy.child.kill('SIGCONT'),
    );
  }
}
