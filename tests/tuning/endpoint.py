"""A stand-in for an OpenAI-compatible server, on a loopback port of its own."""

import contextlib
import http.server
import json
import threading


def completion(text):
    return 200, json.dumps({"choices": [{"message": {"content": text}}]}).encode()


@contextlib.contextmanager
def endpoint(*replies):
    """Yields its URL and the requests that it got. A reply of None never ends."""
    requests, left, closing = [], list(replies), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            requests.append({"path": self.path, "key": self.headers["Authorization"], "body": body})
            status, data = (reply := left.pop(0)) or (200, b"")
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(data)
                while reply is None and not closing.wait(0.01):
                    self.wfile.write(b" ")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            closing.set()
            server.shutdown()
