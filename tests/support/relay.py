"""An HTTP relay on loopback that stands for a coordinator which alters its own answers."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def relay(target, alter):
    """Yields its URL. `alter(request, body)` gives the body with which to answer."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with suppress(OSError, httpx.TransportError):
                answer = client.request(
                    self.command, self.path, content=content, headers=dict(self.headers)
                )
                body = alter(answer.request, answer.content)
                self.send_response(answer.status_code)
                self.send_header("Content-Length", str(len(body)))
                for name in {"content-type", "plait-sha256"} & set(answer.headers):
                    self.send_header(name, answer.headers[name])
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *_):
            pass

    with (
        httpx.Client(base_url=target, trust_env=False, timeout=60) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
