"""Two processes that have imported vLLM, which takes long, and so serve all the tests."""

import multiprocessing
import os
import traceback
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

from tests.distributed.launching import LOOPBACK
from tests.integrations.vllm import engine

SIZE = 2


class RankError(Exception):
    """Has the last lines of a rank's traceback, which name the error, and the whole of it as a note."""


def _serve(rank, folder, pipe):
    engine.join(rank, SIZE, folder)
    with suppress(EOFError):
        while True:
            function, arguments, options, environment = pipe.recv()
            try:
                with mock.patch.dict(os.environ, environment):
                    pipe.send((function(*arguments, **options), None))
            except Exception as error:
                pipe.send(("".join(traceback.format_exception_only(error)), traceback.format_exc()))


@contextmanager
def running_ranks(folder):
    """Gives a function that calls a function on each rank, and gives their results."""
    pipes = []

    def call(function, *arguments, **options):
        environment = {
            name: value for name, value in os.environ.items() if name.startswith(("AWS_", "NO_PROXY", "VLLM_"))
        }
        for pipe in pipes:
            pipe.send((function, arguments, options, environment))
        replies = [pipe.recv() if pipe.poll(300) else ("a rank hangs", "no reply") for pipe in pipes]
        for summary, trace in replies:
            if trace:
                error = RankError(summary)
                error.add_note(trace)
                raise error
        return [result for result, _ in replies]

    with ExitStack() as stack:
        for rank in range(SIZE):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=(rank, folder, theirs))
            with mock.patch.dict(os.environ, LOOPBACK | engine.SETTINGS):
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        yield call
