"""Made the files beside it, with the code of commit 124bccd. They show what users have stored, so never remake them
with later code. To check them, put a checkout of that commit first on the path, and give an empty folder:

    PYTHONPATH=CHECKOUT python tests/released/make.py FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np

import lazyckpt
from lazyckpt._cli.main import main
from tests.endpoint import Endpoint
from tests.servers import aws_environment

os.chdir(sys.argv[1])
tensors = {"a": np.arange(12, dtype=np.float32).reshape(3, 4), "b": np.arange(5, dtype=np.int64)}
lazyckpt.save({"epoch": 3, "state_dict": tensors}, "models/last.pt")
assert main(["convert", "models/last.pt", "model.safetensors", "--under", "state_dict", "--manifest"]) == 0

with Endpoint(".") as server:
    server.intercept = lambda exchange: exchange.serve(conditions=False, headers={"ETag": '"released"'})
    os.environ.update(aws_environment(server.url))
    for url in (f"{server.url}/models/last.pt", "s3://models/last.pt"):
        lazyckpt.open(url, cache="cache").load()
    Path("server.txt").write_text(server.url + "\n")
