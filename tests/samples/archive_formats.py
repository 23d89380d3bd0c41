"""Archives around the smallest of checkpoints."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
from safetensors.numpy import save


def samples():
    weights = save({"w": np.arange(3, dtype=np.int16)}, {"k": "v"})
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as archive:
        entry = tarfile.TarInfo("größe/model.safetensors")
        entry.size = len(weights)
        archive.addfile(entry, io.BytesIO(weights))
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("m/model.safetensors"), weights)
    tar = tarred.getvalue()[: 5 * 512]
    return {"archive-tar": tar, "archive-tar-gz": gzip.compress(tar, mtime=0), "archive-zip": zipped.getvalue()}
