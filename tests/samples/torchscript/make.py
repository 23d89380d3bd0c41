"""Writes `linear.pt` beside this file. It needs a torch that still has `torch.jit.script`, such as 2.13."""

import io
import zipfile
from pathlib import Path

import torch

if __name__ == "__main__":
    module = torch.nn.Linear(2, 3)
    module.load_state_dict({"weight": torch.arange(6.0).reshape(3, 2), "bias": torch.tensor([0.5, -1, 2])})
    torch.jit.save(torch.jit.script(module), buffer := io.BytesIO(), _extra_files={"note": "text"})
    with zipfile.ZipFile(buffer) as saved, zipfile.ZipFile(Path(__file__).with_name("linear.pt"), "w") as kept:
        for member in saved.infolist():
            if not member.filename.endswith(".debug_pkl"):  # those hold the paths of source files
                kept.writestr(member, saved.read(member))
