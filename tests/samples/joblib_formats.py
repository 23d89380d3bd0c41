"""Small valid files of joblib's, and numpy's files that hold a pickle."""

import io

import joblib
import numpy as np


def dumped(obj, **options):
    buffer = io.BytesIO()
    joblib.dump(obj, buffer, **options)
    return buffer.getvalue()


def samples() -> dict[str, bytes]:
    model = {"weights": np.arange(6.0).reshape(2, 3).T, "classes": np.array(["a", None]), "bias": np.ones(2, "f4")}
    in_npy = io.BytesIO()
    np.save(in_npy, {"w": np.arange(3)})
    return {
        "joblib": dumped(model),
        "joblib-zlib": dumped(model, compress=3),
        "joblib-xz": dumped(model, compress=("xz", 1)),
        "npy-objects": in_npy.getvalue(),
    }
