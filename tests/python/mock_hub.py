"""A model hub on the loopback address that answers as the real one does, and can be made to misbehave."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "owner/model"


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    name: str
    headers: dict


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, headers=None, body=b""):
        """A header whose value is None is left out."""
        headers = {"Content-Length": len(body)} | (headers or {})
        self.send_response(status)
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
            self.close_connection = headers["Content-Length"] != len(body)

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        name = re.sub(r".*/resolve/[^/]+/|^/content/|.*/", "", path, count=1)
        request = Request(self.server.role, self.command, unquote(name), dict(self.headers))
        hub.requests.append(request)
        self.reply(*hub.tamper(request, *hub.answer(path, request)))

    do_HEAD = do_GET


class MockHub:
    """Large files redirect to a second server, and small ones within the first, unless `redirects` is off."""

    def __init__(self, files, tls=None):
        self.tls = tls
        self.files = files
        self.commit = "c0" * 20
        self.revisions = {"main"}
        self.redirects = True
        self.requests = []
        self.tamper = lambda request, status, headers, body: (status, headers, body)
        self.servers = []
        self.url = self.start("hub")
        self.storage_url = self.start("storage")

    def start(self, role):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        server.socket.listen(64)
        if self.tls:
            server.socket = self.tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{server.server_port}"

    def stop(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def downloads(self, name=None):
        gets = [r for r in self.requests if r.method == "GET" and name in (None, r.name)]
        return [r for r in gets if r.server == "storage" or not (self.redirects and is_large(r.name))]

    def etag(self, name):
        content = self.files[name]
        if is_large(name):
            return hashlib.sha256(content).hexdigest()
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

    def answer(self, path, request):
        if path.startswith("/content/"):
            return self.content(request, {"ETag": '"not-the-files-etag"'})
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(c), "oid": self.etag(n)} for n, c in self.files.items()]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith(f"/api/models/{MODEL}"):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"id": MODEL, "sha": self.commit, "siblings": siblings}).encode()
        if not path.startswith(f"/{MODEL}/resolve/"):
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        if unquote(path.split("/")[4]) not in {self.commit, *self.revisions}:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""

        name, headers = request.name, {"X-Repo-Commit": self.commit}
        if name not in self.files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b"Entry not found"
        if not self.redirects:
            return self.content(request, headers | {"ETag": f'W/"{self.etag(name)}"'})
        headers["X-Linked-Etag"] = f'"{self.etag(name)}"'
        if is_large(name):
            headers |= {"X-Linked-Size": len(self.files[name]), "Location": f"{self.storage_url}/content/{name}"}
            return 302, headers, b"Found"
        return 307, headers | {"Location": f"/content/{name}"}, b"Temporary Redirect"

    def content(self, request, headers):
        content = self.files[request.name]
        if "Range" not in request.headers:
            return 200, headers, content
        first, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        start, end = int(first), int(last or len(content) - 1)
        return 206, headers | {"Content-Range": f"bytes {start}-{end}/{len(content)}"}, content[start : end + 1]
