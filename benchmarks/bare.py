"""The machine's limits: a safetensors file of bfloat16 brought into new memory, with no plan and no checks."""

import http.client
import json
import mmap
import os
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import torch

HUGE_PAGE = 2 << 20


def _filled(size: int, fill: Callable[[memoryview, int], object], piece: int, threads: int) -> dict:
    region = mmap.mmap(-1, size + -size % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    region.madvise(mmap.MADV_HUGEPAGE)
    memory = memoryview(region)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda start: fill(memory[start : start + piece], start), range(0, size, piece)))
    start = 8 + int.from_bytes(memory[:8], "little")
    data = torch.frombuffer(memory[start:size], dtype=torch.uint8)
    return {
        name: data[slice(*entry["data_offsets"])].view(torch.bfloat16).view(entry["shape"])
        for name, entry in json.loads(bytes(memory[8:start])).items()
    }


def read(path: str, direct: bool) -> dict:
    fd = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    try:
        return _filled(os.path.getsize(path), lambda part, at: os.preadv(fd, [part], at), 16 << 20, 8)
    finally:
        os.close(fd)


def read_through_cache(path: str, threads: int = 8) -> dict:
    """For a cold file. Each thread reads a region in order on a descriptor of its own, which suits read-ahead best."""

    def fill(region: memoryview, at: int) -> None:
        with open(path, "rb", buffering=0) as file:
            for start in range(0, len(region), 8 << 20):
                os.preadv(file.fileno(), [region[start : start + (8 << 20)]], at + start)

    size = os.path.getsize(path)
    return _filled(size, fill, -(-size // (threads * HUGE_PAGE)) * HUGE_PAGE, threads)


def download(signed_url: str, size: int, bundle: str, connections: int = 4) -> dict:
    """One long request on each of a few connections, which is the least work for a server that is near."""
    url, tls = urlsplit(signed_url), ssl.create_default_context(cafile=bundle)

    def fetch(part: memoryview, at: int) -> None:
        connection = http.client.HTTPSConnection(url.netloc, context=tls)
        connection.request("GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={at}-{at + len(part) - 1}"})
        connection.getresponse().readinto(part)
        connection.close()

    return _filled(size, fetch, -(-size // connections), connections)
