"""Small valid checkpoints of every format: a file as bytes, or a folder as a dict of its files."""

import functools
import importlib
from pathlib import Path


@functools.cache
def samples():
    modules = [f"tests.samples.{path.stem}" for path in sorted(Path(__file__).parent.glob("*_formats.py"))]
    return {name: sample for module in modules for name, sample in importlib.import_module(module).samples().items()}
