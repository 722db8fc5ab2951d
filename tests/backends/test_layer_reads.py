"""The layer server's C half, under the sanitizers: whole and right, or a miss."""

import ctypes
import mmap
import os
import random
import struct
import subprocess
from io import BytesIO
from pathlib import Path

import pytest

import dsec.backends.agent
from dsec.fsmount.server.chunk_cache import ChunkCache
from dsec.fsmount.server.layer import Layer
from dsec.store.chunks import Chunk
from dsec.store.keys import digest_of
from dsec.store.layers import Descriptor
from tests.support.waiting import wait_until

SOURCES = Path(dsec.backends.agent.__file__).parent
EXTREMES = [0, 1, 2**20, 2**20 + 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    program = tmp_path_factory.mktemp("layers") / "harness"
    sources = [
        Path(__file__).with_name("layers_harness.c"),
        SOURCES / "layers.c",
        SOURCES / "wire.c",
    ]
    flags = [
        "-D_GNU_SOURCE",
        "-pthread",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    subprocess.run(["cc", *flags, "-I", SOURCES, "-o", program, *sources], check=True)
    return program


@pytest.fixture
def shown(tmp_path, request):
    """A layer whose chunks are all in a cache, and its image."""
    chance, cache = random.Random(6), ChunkCache(tmp_path)
    cache.set_bounds(1 << 22, 0)
    count = getattr(request, "param", 37)
    contents = [chance.randbytes(chance.randrange(1, 300)) for _ in range(count)]
    chunks = tuple(Chunk(digest_of(content), len(content)) for content in contents)
    assert all(map(cache.put, chunks, contents))
    return Layer("", Descriptor(1, chunks[:1], chunks[1:]), 0), Path(cache.folder), contents


def answers(harness, folder, tables, reads):
    (path := folder.with_name("tables")).write_bytes(tables)
    asked = b"".join(struct.pack("3Q", *read) for read in reads)
    done = subprocess.run(
        [harness, path, folder],
        input=asked,
        capture_output=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert done.returncode == 0, done.stderr.decode()
    said = BytesIO(done.stdout)
    return [said.read(size % 2**32) if said.read(1)[0] else None for _, _, size in reads]


@pytest.mark.parametrize("shown", [37, 700], indirect=True)
def test_both_halves_cut_a_read_alike_and_a_short_or_missing_chunk_is_a_miss(harness, shown):
    layer, folder, contents = shown
    image, chance = b"".join(contents), random.Random(7)
    for index, spoil in ((5, Path.unlink), (20, lambda path: path.write_bytes(b""))):
        spoil(next(folder.glob(f"{layer.chunks[index].digest}.*")))
    reads = [(0, chance.randrange(len(image) + 9), chance.randrange(1, 900)) for _ in range(3000)]
    found = answers(harness, folder, layer.table(), reads)
    for (_, offset, size), answer in zip(reads, found, strict=True):
        pieces, right = dict(layer.pieces(offset, size)), image[offset : offset + size]
        assert b"".join(contents[index][part] for index, part in pieces.items()) == right
        assert answer == (None if pieces.keys() & {5, 20} or len(right) < size else right)


def is_in_memory(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as page:
        state, start = ctypes.c_ubyte(), ctypes.addressof(ctypes.c_char.from_buffer(page))
        assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), 1, ctypes.byref(state))
    return bool(state.value & 1)


def test_the_disk_is_asked_for_the_next_three_chunks_too(harness, shown):
    layer, folder, contents = shown
    paths = [next(folder.glob(f"{chunk.digest}.*")) for chunk in layer.chunks[:6]]
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if any(map(is_in_memory, paths)):
        pytest.skip("this filesystem keeps its files in memory")
    assert answers(harness, folder, layer.table(), [(0, len(contents[0]), 1)]) == [contents[1][:1]]
    wait_until(lambda: all(map(is_in_memory, paths[1:5])))
    assert not is_in_memory(paths[0])
    assert not is_in_memory(paths[5])


def test_no_table_or_request_makes_it_stray(harness, shown):
    layer, folder, _ = shown
    chance, tables, reads = random.Random(8), bytearray(), []
    for _ in range(2000):
        table = bytearray(layer.table())
        for _ in range(chance.choice([1, 2, 20])):
            at = chance.choice([8 * chance.randrange(38), chance.randrange(len(table) - 8)])
            extreme = struct.pack("Q", chance.choice(EXTREMES))
            table[at : at + 8] = chance.choice([extreme, chance.randbytes(8), b"../../%s"])
        for _ in range(10):
            honest = len(tables), chance.randrange(layer.size_bytes), chance.randrange(2000)
            reads.append([n if chance.random() < 0.8 else chance.choice(EXTREMES) for n in honest])
        tables += table
    hits = list(filter(None, answers(harness, folder, tables, reads)))
    assert len(reads) / 10 < len(hits) < len(reads) * 0.9
