"""Peers that read a part of a safetensors file on S3 by ranges, with the header parsed by hand.

Each fetches the rows that a slice needs, whole. A range for each row of a column slice would be some 400,000 requests.
"""

import json
import math
import os
from collections.abc import Callable

import torch

Part = dict[str, tuple[slice, ...]]
Range = tuple[int, int]
Fetch = Callable[[list[Range]], list[torch.Tensor]]

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
PEEK, PIECE, CONNECTIONS = 128 << 10, 8 << 20, 32


def _by_ranges(fetch: Fetch, part: Part) -> dict:
    head = fetch([(0, PEEK)])[0].numpy().tobytes()  # which holds all the header of Dense
    base = 8 + int.from_bytes(head[:8], "little")
    header, ranges = json.loads(head[8:base]), []
    for name, index in part.items():
        entry = header[name]
        first, last, _ = index[0].indices(entry["shape"][0])
        start, row = base + entry["data_offsets"][0], math.prod(entry["shape"][1:]) * DTYPES[entry["dtype"]].itemsize
        ranges.append((start + first * row, start + last * row))
    tensors = {}
    for (name, index), data in zip(part.items(), fetch(ranges)):
        rows = data.view(DTYPES[header[name]["dtype"]]).view(-1, *header[name]["shape"][1:])
        tensors[name] = rows[(slice(None), *index[1:])].contiguous()
    return tensors


def with_runai(url: str, part: Part) -> dict:
    from runai_model_streamer import FileChunks, FileStreamer

    def fetch(ranges: list[Range]) -> list[torch.Tensor]:
        streamer.stream_files([FileChunks(0, url, [a for a, _ in ranges], [b - a for a, b in ranges])])
        found = {number: data.view(-1) for _, number, data in streamer.get_chunks()}
        return [found[number] for number in range(len(ranges))]

    with FileStreamer() as streamer:
        return _by_ranges(fetch, part)


def with_s3fs(url: str, part: Part) -> dict:
    import s3fs

    # The endpoint is an argument because s3fs keeps one instance, and its connections, for each set of arguments.
    fs = s3fs.S3FileSystem(
        endpoint_url=os.environ["AWS_ENDPOINT_URL"], config_kwargs={"max_pool_connections": CONNECTIONS}
    )

    def fetch(ranges: list[Range]) -> list[torch.Tensor]:
        pieces = [(at, min(stop, at + PIECE)) for start, stop in ranges for at in range(start, stop, PIECE)]
        starts, stops = map(list, zip(*pieces))
        replies = iter(fs.cat_ranges([url] * len(pieces), starts, stops, batch_size=CONNECTIONS, on_error="raise"))
        joined = (bytearray().join(next(replies) for _ in range(start, stop, PIECE)) for start, stop in ranges)
        return [torch.frombuffer(data, dtype=torch.uint8) for data in joined]

    return _by_ranges(fetch, part)
