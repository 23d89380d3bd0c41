"""Starting the ranks of a test, on loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def run_ranks(arguments_of, size):
    """Runs Python with each rank's arguments, and gives the exit statuses."""
    with ExitStack() as stack:
        processes = []
        for rank in range(size):
            command = [sys.executable, *map(str, arguments_of(rank))]
            process = subprocess.Popen(command, env=os.environ | LOOPBACK, cwd=Path(__file__).parents[2])
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.wait(600) for process in processes]
