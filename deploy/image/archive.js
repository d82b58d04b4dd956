// Writes a root file system as an OCI archive, which containerd, Docker, podman, skopeo and kind all read.
import { spawn } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createWriteStream } from 'node:fs';
import { mkdir, mkdtemp, rename, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import { ENVIRONMENT, run } from './root.js';

const PLATFORM = { os: 'linux', architecture: process.arch === 'x64' ? 'amd64' : process.arch };
/** The same files give the same digest, whoever builds them and whenever. */
const REPRODUCIBLE = [
  '--sort=name',
  '--mtime=@0',
  '--owner=0',
  '--group=0',
  '--numeric-owner',
  '--mode=u=rwX,go=rX',
];

const mediaType = (kind) => `application/vnd.oci.image.${kind}`;
const blobPath = ({ digest }) => `blobs/${digest.replace(':', '/')}`;

/** Passes a stream on, and leaves its digest and size in `result`. */
const measuring = (result) =>
  async function* (chunks) {
    const hash = createHash('sha256');
    result.size = 0;
    for await (const chunk of chunks) {
      hash.update(chunk);
      result.size += chunk.length;
      yield chunk;
    }
    result.digest = `sha256:${hash.digest('hex')}`;
  };

async function writeLayer(layout, root, level) {
  const [plain, layer] = [{}, { mediaType: mediaType('layer.v1.tar+gzip') }];
  const unnamed = join(layout, 'layer');
  const tar = spawn('tar', ['-c', ...REPRODUCIBLE, '-C', root, '.'], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const [[code]] = await Promise.all([
    once(tar, 'close'),
    pipeline(
      tar.stdout,
      measuring(plain),
      createGzip({ level }),
      measuring(layer),
      createWriteStream(unnamed),
    ),
  ]);
  if (code !== 0) throw new Error(`tar could not read ${root}`);
  await rename(unnamed, join(layout, blobPath(layer)));
  return { plain, layer };
}

async function writeBlob(layout, kind, value) {
  const bytes = Buffer.from(JSON.stringify(value));
  const digest = `sha256:${createHash('sha256').update(bytes).digest('hex')}`;
  await writeFile(join(layout, blobPath({ digest })), bytes);
  return { mediaType: mediaType(kind), digest, size: bytes.length };
}

/**
 * Has `stage(root)` fill a directory, and writes that to `file` as the image `name`, for this machine's
 * architecture. `level` is gzip's. Returns the image's digest and its sizes in bytes.
 */
export async function buildArchive({ stage, file, name, entrypoint, command, level = 6 }) {
  const directory = await mkdtemp(join(tmpdir(), 'veer-image-'));
  const [root, layout] = [join(directory, 'root'), join(directory, 'layout')];
  try {
    await mkdir(join(layout, 'blobs/sha256'), { recursive: true });
    await stage(root);
    const { plain, layer } = await writeLayer(layout, root, level);
    const config = await writeBlob(layout, 'config.v1+json', {
      ...PLATFORM,
      config: { Env: ENVIRONMENT, Entrypoint: entrypoint, Cmd: command },
      rootfs: { type: 'layers', diff_ids: [plain.digest] },
    });
    const manifest = await writeBlob(layout, 'manifest.v1+json', {
      schemaVersion: 2,
      mediaType: mediaType('manifest.v1+json'),
      config,
      layers: [layer],
    });
    const annotations = {
      'io.containerd.image.name': name,
      'org.opencontainers.image.ref.name': name.split(':').at(-1),
    };
    const files = {
      'oci-layout': { imageLayoutVersion: '1.0.0' },
      'index.json': { schemaVersion: 2, manifests: [{ ...manifest, platform: PLATFORM, annotations }] },
      // For versions of docker load that know no index.json.
      'manifest.json': [{ Config: blobPath(config), RepoTags: [name], Layers: [blobPath(layer)] }],
    };
    for (const [path, value] of Object.entries(files))
      await writeFile(join(layout, path), JSON.stringify(value));
    await mkdir(dirname(file), { recursive: true });
    await run('tar', ['-cf', file, ...REPRODUCIBLE, '-C', layout, 'blobs', ...Object.keys(files)]);
    return { file, name, digest: manifest.digest, compressed: layer.size, unpacked: plain.size };
  } finally {
    await rm(directory, { recursive: true, force: true });
  }
}
