"""A plain pickle, whose numpy arrays and torch storages lie among its opcodes. joblib's is read here too."""

import re
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import indexing, joblib
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.probe import Probe
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._index.records import Index, Record
from lazyckpt._tree.values import Opaque

HEAD = 512  # bytes by which it is recognised
_PADDLE_EXTENSIONS = (".pdparams", ".pdopt", ".pdema", ".pdtensor")
_PADDLE_NAMES = "StructuredToParameterName@@"  # an entry that Paddle adds to a state dict
_START = re.compile(
    rb"""
    \x80[\2-\5] (?! .{0,80}\x03f32 (?<!\x8c\x03f32) )   # a ToRSh file of 128 tensors starts alike
    | \(* (?:                                           # protocols 0 and 1 show only by their first opcodes
        \([dl]p\d+\n | []}]q[\0\1] | c[\w.]+\n[\w.]+\n[pq(] | [SV][^\n]*\np\d+\n | X...\0[^\0]*q\0
    )
    """,
    re.DOTALL | re.VERBOSE,
)


def matches(probe: Probe) -> bool:
    return _START.match(probe.head[:HEAD]) is not None


def read_index(probe: Probe) -> Index:
    cursor, vocabulary = indexing.begin(probe)
    tree = Machine(cursor, vocabulary, _stored_elsewhere, interruptions=joblib.INTERRUPTIONS).run()
    format = "pickle" if joblib.WRAPPERS.isdisjoint(vocabulary.globals) else "joblib"
    index = indexing.index_of(format, tree, vocabulary, remarks=indexing.leftover(cursor))
    if probe.source.name.endswith(_PADDLE_EXTENSIONS) or (isinstance(tree, dict) and _PADDLE_NAMES in tree):
        _restore_bfloat16(index)
    return index


def _restore_bfloat16(index: Index) -> None:
    """numpy has no bfloat16, so Paddle saves those bits as uint16, and loads every uint16 array as bfloat16."""
    for record in index.records.values():
        if isinstance(record, Record) and record.dtype == DTYPES["uint16"]:
            record.dtype = DTYPES["bfloat16"]


def _stored_elsewhere(identity: Any) -> Opaque:
    if type(identity) is tuple and identity and type(identity[0]) is str and identity[0] == "storage":
        raise FormatError(
            "it is part of a torch file that was unzipped; open the original file, or zip the folder again, "
            "as with `python -m zipfile -c model.pt FOLDER`"
        )
    return Opaque("persistent_id", (identity,))
