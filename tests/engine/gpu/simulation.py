"""What `torch.cuda` offers, for devices that are made of CPU memory.

As on a real machine, there are several devices, and each thread has its own current device and streams. Work on a
stream is done only when someone waits for it, or when chance has it.
"""

import threading
from collections import deque
from contextlib import contextmanager


class Work:
    def __init__(self, function):
        self.function, self.lock = function, threading.Lock()

    def query(self):
        return self.function is None

    def synchronize(self):
        with self.lock:
            if self.function:
                self.function()
            self.function = None


class Stream:
    def __init__(self, runtime, index):
        self.runtime, self.index, self.queue = runtime, index, deque()

    def enqueue(self, function):
        self.queue.append(work := Work(function))
        return work

    def wait_stream(self, other):
        self.runtime.call()
        other.finish()

    def finish(self):
        for work in list(self.queue):
            work.synchronize()

    def synchronize(self):
        self.runtime.call()
        self.finish()


class Event:
    """It stands for the last work before it alone, so copies finish out of order."""

    def __init__(self, runtime):
        self.runtime = runtime

    def record(self, stream):
        self.runtime.call()
        self.work = stream.queue[-1]

    def query(self):
        self.runtime.call()
        return self.work.query()

    def synchronize(self):
        self.runtime.call()
        self.work.synchronize()


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class Runtime:
    def __init__(self, count=2):
        #: The devices that were some thread's current one when it made a call. Each costs a real GPU 500 MiB.
        self.contexts = set()
        self._current = _Current()
        self._defaults = [Stream(self, index) for index in range(count)]

    def call(self):
        self.contexts.add(self._current.device)

    def current_device(self):
        return self._current.device

    def current_stream(self, device=None):
        index = self._current.device if device is None else getattr(device, "index", device)
        return self._current.streams.get(index, self._defaults[index])

    def Stream(self, index=None):
        return Stream(self, self._current.device if index is None else index)

    def Event(self, blocking):
        return Event(self)

    @contextmanager
    def device(self, device):
        before, self._current.device = self._current.device, getattr(device, "index", device)
        try:
            yield
        finally:
            self._current.device = before

    @contextmanager
    def stream(self, stream):
        self.call()
        before, self._current.streams[stream.index] = self.current_stream(stream.index), stream
        try:
            with self.device(stream.index):
                yield
        finally:
            self._current.streams[stream.index] = before
