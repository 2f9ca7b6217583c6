"""Small HTTP servers on loopback that behave as the proxies in front of a coordinator do."""

import http.client
import ssl
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HEALTHY = (200, {"Content-Type": "application/json"}, b'{"status": "ok"}')


@contextmanager
def serving(answer, certificates=None):
    """Yields the URL of a server whose `answer(request, body)` gives status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = answer(self, body)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.cert, certificates.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificates else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def page(status):
    return status, {"Content-Type": "text/html"}, b"<h1>A proxy's own page</h1>"


class ReverseProxy:
    """Serves `upstream` under /plait, with nginx's default limit. Answers 404 while `is_away`."""

    def __init__(self, upstream):
        self._upstream = urlsplit(upstream).netloc
        self.is_away, self.refused = False, []

    def __call__(self, request, body):
        if self.is_away or not request.path.startswith("/plait/"):
            self.refused.append(request.path)
            return page(404)
        if len(body) > 1 << 20:
            return page(413)
        with closing(http.client.HTTPConnection(self._upstream)) as upstream:
            route = request.path.removeprefix("/plait")
            upstream.request(request.command, route, body, dict(request.headers))
            response = upstream.getresponse()
            headers = {n: v for n, v in response.getheaders() if n.lower() != "transfer-encoding"}
            return response.status, headers, response.read()
