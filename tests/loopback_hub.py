"""A Hub on this machine with one data set in C4's layout, for the real clients to read."""

import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

NAME, COMMIT = "someone/c4", "c4" * 20
CARD = "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: train, path: en/*.gz}\n---\n"
GATED = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted. Please log in."}


def c4_files(shards):
    files = {"README.md": CARD.encode()}
    for number, records in enumerate(shards):
        lines = "\n".join(map(json.dumps, records))
        files[f"en/c4-train.{number:05}.json.gz"] = gzip.compress(lines.encode(), 1, mtime=0)
    return files


def split_files(**subsets):
    """Takes each subset's splits, and each split's shards as lists of rows."""
    files, configs = {}, []
    for subset, splits in subsets.items():
        paths = [{"split": split, "path": f"en/{subset}-{split}-*"} for split in splits]
        configs.append({"config_name": subset, "data_files": paths})
        for split, shards in splits.items():
            for number, rows in enumerate(shards):
                lines = "\n".join(json.dumps({"text": row}) for row in rows)
                files[f"en/{subset}-{split}-{number}.jsonl"] = lines.encode()
    return files | {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}


class LoopbackHub(ThreadingHTTPServer):
    """`fault(path, first_byte)` gives a request's fate: None, a status, or "drop"."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.fault, self.requests = files, lambda path, first_byte: None, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def entry(self, name):
        oid = hashlib.sha1(self.files.get(name, b"")).hexdigest()
        kind = "file" if name in self.files else "directory"
        return {"type": kind, "path": name, "oid": oid, "size": len(self.files.get(name, b""))}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        hub.requests.append(path)
        self.fate = hub.fault(path, int(first))
        after_revision = "/".join(path.partition(NAME)[2].split("/")[3:])
        if isinstance(self.fate, int):
            self.reply(self.fate, b"", GATED if self.fate == 401 else None)
        elif NAME not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and after_revision in hub.files:
            body = hub.files[after_revision][int(first) : int(last) + 1 if last else None]
            tag = {"ETag": hub.entry(after_revision)["oid"]}
            self.reply(206 if "Range" in self.headers else 200, body, tag)
        elif "/resolve/" in path:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            names = [name for name in ["en", *hub.files] if name != after_revision]
            if "recursive=true" not in self.path.lower():
                names = [name for name in names if name.rpartition("/")[0] == after_revision]
            self.reply(200, json.dumps([hub.entry(name) for name in names]).encode())
        else:
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fate == "drop" else body)

    def log_message(self, *arguments):
        pass
