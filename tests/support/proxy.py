"""A TCP proxy on loopback that loses replies, to stand between a client and a test's own server."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


class CuttingProxy:
    """Forwards to `url`, and is reached at `self.url`.

    When `should_cut(request_bytes)` is true, those bytes still reach the server, but the connection
    is cut as soon as the server answers, and the answer is lost. `cuts` counts how often.
    """

    def __init__(self, url, should_cut=lambda request: False):
        target = urlsplit(url)
        self.should_cut = should_cut
        self.cuts = 0
        self._target = (target.hostname, target.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        credentials = target.netloc.rpartition("@")[0]
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = target._replace(netloc=f"{credentials}@{address}".lstrip("@")).geturl()
        self._sockets = []
        self._threads = []

    def __enter__(self):
        self._start(self._accept)
        return self

    def _start(self, target, *arguments):
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                doomed = threading.Event()
                self._start(self._forward, client, server, doomed, True)
                self._start(self._forward, server, client, doomed, False)

    def _forward(self, source, sink, doomed, is_request):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if is_request and self.should_cut(data):
                    doomed.set()
                if not is_request and doomed.is_set():
                    self.cuts += 1
                    break
                sink.sendall(data)
        _shut(source, sink)

    def cut_all(self):
        _shut(*self._sockets)

    def __exit__(self, *_):
        _shut(self._listener)
        self._threads[0].join()
        self.cut_all()
        for thread in self._threads:
            thread.join()
        for end in [self._listener, *self._sockets]:
            end.close()


def _shut(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
