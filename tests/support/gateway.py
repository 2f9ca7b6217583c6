"""A proxy on loopback that can also answer 502, or strike when certain bytes pass."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.proxy import CuttingProxy


class _BadGateway(BaseHTTPRequestHandler):
    def _refuse(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.refusals += 1
        self.send_error(502)

    do_GET = do_PUT = do_POST = do_DELETE = _refuse

    def log_message(self, *_):
        pass


class Gateway(CuttingProxy):
    """Lasts for many tests. `mend` makes it an honest proxy again."""

    def __enter__(self):
        self._upstream = self._target
        self._broken = ThreadingHTTPServer(("127.0.0.1", 0), _BadGateway)
        self._broken.refusals = 0
        self._broken.handle_error = lambda *_: None
        threading.Thread(target=self._broken.serve_forever, args=(0.05,), daemon=True).start()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._broken.shutdown()
        self._broken.server_close()

    @property
    def refusals(self):
        return self._broken.refusals

    def answer_502(self):
        self._target = self._broken.server_address
        self.cut_all()

    def mend(self):
        self._target = self._upstream
        self.should_cut = lambda request: False

    def strike(self, when, action=lambda: None, cut=False):
        """Call `action` at the first bytes that `when` picks, and with `cut` lose their reply.

        The event that is returned is set once that has happened.
        """
        fired, lock = threading.Event(), threading.Lock()

        def should_cut(request):
            with lock:
                if fired.is_set() or not when(request):
                    return False
                action()
                fired.set()
                return cut

        self.should_cut = should_cut
        return fired

    def _forward(self, source, sink, doomed, is_request):
        super()._forward(source, sink, doomed, is_request)
        source.close()
