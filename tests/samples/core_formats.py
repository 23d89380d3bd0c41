"""Small valid checkpoints in safetensors and torch's zip, and those that are folders."""

import argparse
import datetime
import io
import json
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import lazyckpt
from tests.reference import rezip


def torch_bytes(obj, **options):
    torch.save(obj, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def samples():
    weight = torch.arange(12.0).reshape(3, 4)
    flat = {"w": weight, "b": torch.ones(2, dtype=torch.bfloat16), "n": torch.tensor(3)}
    with warnings.catch_warnings(action="ignore"):
        encoded = [
            weight.to_sparse(),
            weight.to_sparse_bsr((1, 2)),
            torch.quantize_per_channel(weight, torch.ones(3), torch.zeros(3, dtype=torch.long), 0, torch.qint8),
            torch.quantize_per_tensor(weight, 1.0, 0, torch.quint4x2),
            torch.ones(2, dtype=torch.complex64).conj(),
            torch.ones(2, device="meta"),
            torch.ones(2, dtype=torch.uint16),
        ]
    values = [argparse.Namespace(a={1}), np.ones(2, [("x", "f4")]), np.float32(1), datetime.date(2020, 1, 1)]
    index = {"metadata": {"total_size": 1}, "weight_map": {"w": "a", "b": "a", "n": "b"}}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        dcp.save({"w": weight, "step": 3}, checkpoint_id=f"{scratch}/dcp", no_dist=True)
        lazyckpt.save(flat, f"{scratch}/export/model.safetensors", manifest=True)
        distributed, export = (
            {f.name: f.read_bytes() for f in sorted(Path(scratch, name).iterdir())} for name in ("dcp", "export")
        )
    return {
        "torch-dcp": distributed,
        "pt-loader": {"model.yaml": export.pop("model.yaml"), **export},
        "safetensors": save(flat, {"format": "pt"}),
        "torch-zip": torch_bytes({"w": weight.T[1:], "b": flat["b"]}),
        "torch-zip deflated": rezip(
            io.BytesIO(torch_bytes(flat)), io.BytesIO(), compression=zipfile.ZIP_DEFLATED
        ).getvalue(),
        "torch-zip encodings": torch_bytes(encoded),
        "torch-zip objects": torch_bytes([torch.nn.Linear(1, 1), values], pickle_protocol=5),
        "sharded": {
            "model.safetensors.index.json": json.dumps(index).encode(),
            "a": save(flat),
            "b": torch_bytes(flat),
        },
    }
