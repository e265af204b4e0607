"""As much of wandb's server as its real client needs, on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "repro", "entity": {"id": "e", "name": "team"}}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.conflicts = {}, set(), 0
        self.refuse = lambda path, body: False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def named(self, name):
        return [run for run in self.runs.values() if run["name"] == name]

    def delete(self, run):
        self.deleted.add(self.runs.pop(run["id"])["id"])

    def graphql(self, query, given):
        run = self.runs.get(given.get("name") or given.get("runName"))
        if "upsertBucket" in query:
            if given["name"] in self.deleted:
                self.conflicts += 1
                return 409, {}
            empty = {"history": [], "summary": {}, "alerts": [], "exit_code": None}
            new = {"id": given["name"], "name": given["displayName"], **empty}
            self.runs.setdefault(given["name"], new)
            bucket = {"id": "b", "name": given["name"], "project": PROJECT}
            return 200, {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query:
            bucket = run and {
                "id": "b", "name": run["id"], "config": "{}", "wandbConfig": '{"t": 1}',
                "summaryMetrics": json.dumps(run["summary"]), "eventsTail": "[]",
                "historyLineCount": len(run["history"]), "eventsLineCount": 0, "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            }  # fmt: skip
            return 200, {"model": {**PROJECT, "bucket": bucket}}
        if "notifyScriptableRunAlert" in query:
            run["alerts"].append(given)
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/{name}"} for name in given["files"]]
            return 200, {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return 200, {"createArtifact": {"artifact": artifact}}
        viewer = {"id": "u", "entity": "team", "username": "u", "teams": {"edges": []}}
        return 200, {"project": None, "viewer": viewer, "serverInfo": {"features": []}}

    def stream(self, run, body):
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"][history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        if body.get("complete"):
            run["exit_code"] = body["exitcode"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, data = 200, {}
        if self.server.refuse(self.path, body):
            status = 403
        elif self.path == "/graphql":
            request = json.loads(body)
            status, data = self.server.graphql(request["query"], request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        answer = json.dumps({"data": data}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
