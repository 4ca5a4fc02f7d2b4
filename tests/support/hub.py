"""As much of a Hugging Face hub as its client needs to list, read and download one repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


@contextmanager
def mock_hub(repository, files):
    """Gives its URL, and a list of the files that are fetched whole, and not by ranges."""
    downloaded = []
    tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
    siblings = [{"rfilename": name} for name in files]

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers = 200, {"x-repo-commit": COMMIT}
            if "/resolve/" in self.path:
                name = self.path.rpartition("/")[2]
                body, headers["etag"] = files[name], tags[name]
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                    status, body = 206, body[int(span[1]) : int(span[2]) + 1]
                elif self.command == "GET":
                    downloaded.append(name)
            elif "/tree/" in self.path or "/paths-info/" in self.path:
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()
