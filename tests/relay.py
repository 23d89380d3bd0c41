"""A relay in front of a server on loopback, which counts the bytes that pass in either direction."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.far_port)) as far:
            other = {far: self.request, self.request: far}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 20):
                if ready is not far and (answer := self.server.intercept(data)):
                    self.request.sendall(answer)
                    return
                with self.server.lock:
                    self.server.moved += len(data)
                other[ready].sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    """`intercept` sees what clients send. If it returns bytes, they are the answer, and the connection ends."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.far_port, self.url = urlsplit(endpoint).port, f"http://127.0.0.1:{self.server_address[1]}"
        self.moved, self.lock = 0, threading.Lock()
        self.intercept = lambda data: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
