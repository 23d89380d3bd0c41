"""Stops a save at each of its steps in turn, and prints what the destination then opens as.

It is a program of its own because it forks for each step, and because an audit hook cannot be removed.
"""

import errno
import itertools
import json
import os
import shutil
import signal
import sys

import numpy as np

import lazyckpt
from lazyckpt._storage.output import OutputFile

STEPS = ("open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")


def weights(value, count=6):
    return {f"w{n}": np.full(100, value + n, np.float32) for n in range(count)}


def arm(folder, at, how):
    count = itertools.count()

    def step():
        if next(count) == at:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def stepping(function):
        return lambda *arguments: (step(), function(*arguments))[1]

    sys.addaudithook(lambda event, arguments: event in STEPS and folder in str(arguments[0]) and step())
    os.fsync, OutputFile.write = stepping(lambda fd: None), stepping(OutputFile.write)
    return count


def state(path, count=6):
    try:
        found = {name: array.tolist() for name, array in lazyckpt.open(path).load().items()}
    except Exception as error:
        return repr(error)
    known = {"old": 0, "new": 100}
    return next(
        (k for k, v in known.items() if found == {n: a.tolist() for n, a in weights(v, count).items()}), "a mixture"
    )


def main(folder, name, old_size, new_size, how):
    dest = os.path.join(folder, name)
    is_folder = name.endswith(".zarr")
    tensors = 1 if is_folder else 6  # each array of a folder takes many steps
    os.fsync = lambda fd: None  # nothing here outlives the page cache
    for at in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        lazyckpt.save(weights(0, tensors), dest, max_shard_size=int(old_size) or None)
        if not (child := os.fork()):
            count = arm(folder, at, how)
            try:
                lazyckpt.save(weights(100, tensors), dest, max_shard_size=int(new_size) or None)
            except OSError:
                os._exit(2)
            os._exit(int(next(count) > at))  # 1 if it got past the error
        status = os.waitpid(child, 0)[1]
        found = state(dest if is_folder else folder, tensors)
        print(json.dumps([os.waitstatus_to_exitcode(status) in (0, 1), found, os.listdir(folder)]), flush=True)
        if not status:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
