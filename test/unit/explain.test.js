// `veer explain -f`: the files that people save, and the mistakes that they make.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, test } from 'node:test';
import { parse, stringify } from 'yaml';
import { loadSettings } from '../../dist/config/load.js';
import { explain } from '../../dist/cli/explain/explain.js';
import { OfflineSource } from '../../dist/cli/explain/offline.js';
import { parseQuery } from '../../dist/cli/explain/query.js';
import { describe as sentences } from '../../dist/cli/explain/sentences.js';
import { parseSnapshot } from '../../dist/cli/explain/snapshot.js';
import { toJson } from '../../dist/cli/output/output.js';
import { exec } from '../lab/process.js';
import { REPOSITORY } from '../lab/tools.js';

const FILE = join(REPOSITORY, 'test/unit/fixtures/cluster.yaml');
const YAML = readFileSync(FILE, 'utf8');
const LIST = parse(YAML);
const DROPPED =
  'Dropped: default/web has externalTrafficPolicy Local and this node (n1) has no endpoint. Ready endpoints are on n2.';

async function ask(from, to, { text = YAML, node, flags = {} } = {}) {
  const { settings } = await loadSettings(new Map(Object.entries(flags)));
  const query = parseQuery(from, to);
  const assumptions = { settings, guessesClusterCidr: true, nodeName: node };
  return explain(query, new OfflineSource(parseSnapshot(text, 'f'), assumptions, query));
}

const says = async (...query) => sentences(await ask(...query)).join('\n');
const ofKind = (kind) => ({ ...LIST, items: LIST.items.filter((item) => item.kind === kind) });
const KINDS = ['Service', 'EndpointSlice', 'Node'];

function changed(change) {
  const list = structuredClone(LIST);
  change((kind, name) =>
    list.items.find((item) => item.kind === kind && item.metadata.name.startsWith(name)),
  );
  return JSON.stringify(list);
}

describe('the forms of a file', () => {
  const typedList = (kind) => {
    const { items } = ofKind(kind);
    const bare = items.map((item) => ({ ...item, kind: undefined, apiVersion: undefined }));
    return { kind: `${kind}List`, apiVersion: items[0].apiVersion, items: bare };
  };
  const forms = {
    JSON: JSON.stringify(LIST, null, 4),
    'appended JSON': KINDS.map((kind) => JSON.stringify(ofKind(kind), null, 4)).join('\n'),
    'appended YAML': KINDS.map((kind) => stringify(ofKind(kind))).join(''),
    'a document for each object': LIST.items.map((item) => stringify(item)).join('---\n'),
    'a bare array': JSON.stringify(LIST.items),
    "the API server's own lists": KINDS.map((kind) => stringify(typedList(kind))).join('---\n'),
    'a code fence': `\`\`\`yaml\n${YAML}\`\`\`\n`,
  };
  for (const [name, text] of Object.entries(forms)) {
    test(name, async () => {
      assert.deepEqual(
        await ask('10.244.1.10', 'default/web', { text }),
        await ask('10.244.1.10', 'default/web'),
      );
    });
  }

  const refusals = {
    "holds kubectl's tables": 'NAMESPACE   NAME   TYPE\ndefault     web    NodePort\n',
    'holds no Service': '',
    'holds no EndpointSlice': stringify(ofKind('Service')),
    'is cut short': YAML.slice(0, YAML.lastIndexOf('- apiVersion')),
    'repeats a field; put a line of ---': LIST.items.map((item) => stringify(item)).join(''),
    'line 2: ': 'items:\n\t- a\n',
    'larger than 8 MiB': '#'.repeat(9 << 20),
  };
  for (const [message, text] of Object.entries(refusals)) {
    test(`refuses with: ${message}`, () => assert.throws(() => parseSnapshot(text, 'f'), RegExp(message)));
  }

  test('one bad object is named and harms no other', async () => {
    const text = changed((find) => (find('Service', 'dns').spec.ports = 53));
    assert.match(
      await says('10.244.1.10', 'default/web', { text }),
      /^Forwarded.*Skipped Service kube-system\/dns \(spec.ports must be a list\)/s,
    );
  });
});

describe('queries', () => {
  const answers = [
    [['203.0.113.2', '192.168.50.11:30080'], DROPPED],
    [['203.0.113.2', 'default/web', { node: 'n2' }], '192.168.50.12:30080 (TCP) is a node port'],
    [['10.244.1.10', 'default/web:http'], 'sends it to 10.244.2.11:8080 on n2.'],
    [['10.244.1.10', 'default/web'], '10.244.2.12:8080   n2     not ready'],
    [['10.244.1.10', '192.168.50.12:30080'], 'its CNI may masquerade it before it gets here'],
    [['NODE', 'kube-system/dns:53/UDP', { node: 'n1' }], '10.96.0.10:53 (UDP) is the cluster IP'],
    [['node', 'kube-system/dns:53', { node: 'n1' }], 'Refused: kube-system/dns has no endpoint.'],
    [['node', '127.0.0.1:30080', { node: 'n1' }], 'binds only outside clients'],
    [['10.244.1.10', '10.96.0.10:80'], 'which has no port 80/tcp. It has 53/tcp, 53/udp and 9153/tcp.'],
    [['10.244.1.10', '192.0.2.1:80'], 'Passed on: 192.0.2.1:80 is no frontend on this node (n1)'],
  ];
  for (const [query, expected] of answers) {
    test(`${query[0]} to ${query[1]}: ${expected}`, async () => {
      const text = await says(...query);
      assert.ok(text.includes(expected), text);
    });
  }

  for (const [flags, served] of [
    [{ 'nodeport-addresses': 'all' }, ['127.0.0.1', '192.168.50.11']],
    [{ 'nodeport-addresses': 'localhost' }, ['127.0.0.1']],
    [{ 'proxy-mode': 'ipvs' }, ['192.168.50.11']],
    [{ 'proxy-mode': 'nftables', 'nodeport-addresses': 'all' }, ['192.168.50.11']],
    [{ 'proxy-mode': 'nftables', 'nodeport-addresses': 'primary,localhost' }, ['127.0.0.1', '192.168.50.11']],
  ]) {
    test(`with ${JSON.stringify(flags)}, node ports are at ${served}`, async () => {
      for (const address of ['127.0.0.1', '192.168.50.11']) {
        const text = await says('node', `${address}:30080`, { node: 'n1', flags });
        assert.match(text, served.includes(address) ? /Forwarded/ : /does not serve it at/);
      }
    });
  }

  test('a Service may be named as its clients name it', async () => {
    const found = async (to, options) => {
      const { frontend, destination } = await ask('10.244.1.10', to, options);
      return `${frontend.service} ${destination.protocol}`;
    };
    for (const to of [
      'web',
      'web:80',
      'web/tcp',
      'web.default',
      'web.default.svc',
      'web.default.svc.cluster.local.',
    ])
      assert.equal(await found(to), 'default/web TCP', to);
    assert.equal(await found('dns.kube-system/udp'), 'kube-system/dns UDP');
    const text = changed((find) => (find('Service', 'web').metadata.name = 'udp'));
    assert.equal(await found('default/udp', { text }), 'default/udp TCP');
  });

  const mistakes = [
    [['10.244.1.10', 'dns'], 'no Service default/dns .*did you mean kube-system/dns'],
    [['pod', 'default/web'], '--from cannot be "pod"'],
    [['10.244.1.10:0', 'default/web'], '--from cannot be "10.244.1.10:0"'],
    [['node', 'www.example.com'], 'the destination cannot be "www.example.com"'],
    [['node', '10.96.0.10'], 'the destination cannot be "10.96.0.10"'],
    [['node', 'fd00::1:80'], 'the destination cannot be'],
    [['node', '10.96.0.10:65536'], 'out of range'],
    [['fd00::1', '10.96.0.10:53'], 'two addresses of one family'],
    [['node', 'default/web'], 'name it with --node; there are n1 and n2'],
    [['node', 'default/web', { node: 'n9' }], 'holds no Node "n9"'],
    [['10.244.1.10', 'default/webb'], 'did you mean default/web'],
    [['10.244.1.10', 'default/dns'], 'did you mean kube-system/dns'],
    [['10.244.1.10', 'default/shop'], 'check its namespace and name'],
    [['10.244.1.10', 'default/db'], 'veer does not serve default/db: it has no cluster IP'],
    [['10.244.1.10', 'kube-system/dns'], 'several ports; name one of 53/tcp, 53/udp, 9153/tcp'],
    [['10.244.1.10', 'default/web:https'], 'no such port'],
    [['fd00::1', 'default/web', { node: 'n1' }], 'no IPv6 cluster IP'],
  ];
  for (const [query, message] of mistakes) {
    test(`refuses with: ${message}`, () => assert.rejects(ask(...query), RegExp(message)));
  }

  test('it warns of the CNI where a kept source leaves the pod network', async () => {
    const text = changed((find) => (find('EndpointSlice', 'web').endpoints[0].addresses = ['192.168.50.12']));
    assert.match(
      await says('10.244.1.10', 'default/web', { text }),
      /CNI may still masquerade flows to 192.168.50.12/,
    );
  });

  test("a file's text cannot send control codes to the terminal", async () => {
    const name = 'n2\x1b[2J\u009b\nDropped';
    const text = changed((find) => (find('EndpointSlice', 'web').endpoints[0].nodeName = name));
    const explanation = await ask('10.244.1.10', 'default/web', { text });
    assert.doesNotMatch(sentences(explanation).join('') + toJson(explanation, 0), /\p{Cc}/u);
    assert.equal(JSON.parse(toJson(explanation)).backends[0].node, name);
  });
});

test('the command reads a file, or UTF-16 on standard input, without the addon', async () => {
  const run = (file, input) =>
    exec(
      [
        process.execPath,
        join(REPOSITORY, 'dist/cli/main.js'),
        'explain',
        '-f',
        file,
        '--node=n1',
        '--from=203.0.113.2',
        'default/web',
      ],
      {
        input,
        env: { VEER_ADDON: '/nonexistent' },
      },
    );
  const asPowerShellSaves = Buffer.from(`\ufeff${YAML.replaceAll('\n', '\r\n')}`, 'utf16le');
  for (const { stdout } of await Promise.all([run(FILE), run('-', asPowerShellSaves)])) {
    assert.equal(stdout.split('\n')[0], DROPPED);
  }
});
