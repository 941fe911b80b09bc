"""The part of the Hub's HTTP interface that data sets need, on loopback, with faults on demand."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "1234"


class MockHub(ThreadingHTTPServer):
    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = repos  # name -> path -> bytes
        self.faults = []  # What the next requests for a range get: a status, "drop" or "whole".
        self.requests = 0
        self.is_down = lambda path: False  # Whether a request of any kind gets a 503.
        self.ranges = []  # The path and first byte of each such request.
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), drop=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drop else body)

    def refuse(self, status, code):
        self.reply(status, {"error": code}, {"X-Error-Code": code})

    def do_GET(self):
        self.server.requests += 1
        if self.server.is_down(self.path):
            return self.reply(503)
        url = urlsplit(self.path)
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", unquote(url.path)
        )
        repo, action, revision, path = route.groups() if route else [""] * 4
        if repo not in self.server.repos:
            return self.refuse(404, "RepoNotFound")
        if revision not in ("", "main", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        files = self.server.repos[repo]
        if action in ("", "revision"):
            return self.reply(200, {"id": repo, "sha": COMMIT})
        if action == "resolve":
            return self.refuse(401, "GatedRepo") if "gated" in repo else self.send_file(files, path)

        entries = {
            name: {
                "type": "file",
                "path": name,
                "size": len(data),
                "oid": hashlib.sha1(data).hexdigest(),
            }
            for name, data in files.items()
        }
        for folder in {name[: slash.start()] for name in files for slash in re.finditer("/", name)}:
            entries[folder] = {"type": "directory", "path": folder, "oid": "0"}
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, [entries[name] for name in asked if name in entries])
        below = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
        pattern = re.escape(f"{path}/" if path else "") + below
        found = [entry for name, entry in sorted(entries.items()) if re.fullmatch(pattern, name)]
        return self.reply(200, found) if found else self.refuse(404, "EntryNotFound")

    do_HEAD = do_POST = do_GET

    def send_file(self, files, path):
        if path not in files:
            return self.refuse(404, "EntryNotFound")
        data = files[path]
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, data, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})
        start, last = map(int, wanted.groups())
        self.server.ranges.append((path, start))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.reply(fault)
        if fault == "whole":
            return self.reply(200, data)
        return self.reply(206, data[start : last + 1], drop=fault == "drop")
