"""As much of wandb's server as its real client needs, on loopback."""

import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.runs, self.deleted, self.conflicts = {}, set(), 0
        self.refuse = lambda path, body: False
        self.refusal, self.delay, self.default_entity = 403, 0.0, "team"
        self.stopped = set()

    def places(self):
        return {run["name"]: run["place"] for run in self.runs.values()}

    def named(self, name):
        return [run for run in self.runs.values() if run["name"] == name]

    def delete(self, run):
        self.deleted.add(self.runs.pop(run["id"])["id"])

    def graphql(self, query, given):
        run = self.runs.get(given.get("name") or given.get("runName"))
        entity = given.get("entity") or self.default_entity
        project = {"id": "p", "name": given.get("project"), "entity": {"id": "e", "name": entity}}
        if "upsertBucket" in query:
            if given["name"] in self.deleted:
                self.conflicts += 1
                return 409, {}
            empty = {"history": [], "summary": {}, "alerts": [], "exit_code": None}
            new = {"id": given["name"], "name": given["displayName"], **empty}
            new["place"] = f"{entity}/{given.get('project')}/{given.get('groupName')}"
            new["sweep"] = given.get("sweep")
            run = self.runs.setdefault(given["name"], new)
            run["config"] = json.loads(given.get("config") or "{}")
            bucket = {"id": "b", "name": given["name"], "project": project}
            return 200, {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query:
            is_there = run and run["place"].startswith(f"{entity}/{given.get('project')}/")
            bucket = (is_there or None) and {
                "id": "b", "name": run["id"], "config": "{}", "wandbConfig": '{"t": 1}',
                "summaryMetrics": json.dumps(run["summary"]), "eventsTail": "[]",
                "historyLineCount": len(run["history"]), "eventsLineCount": 0, "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            }  # fmt: skip
            return 200, {"model": {**project, "bucket": bucket}}
        if "notifyScriptableRunAlert" in query:
            run["alerts"].append(given)
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/{name}"} for name in given["files"]]
            return 200, {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return 200, {"createArtifact": {"artifact": artifact}}
        viewer = {"id": "u", "entity": self.default_entity, "username": "u", "teams": {"edges": []}}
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
        time.sleep(self.server.delay)
        status, data, extra = 200, {}, {}
        if self.server.refuse(self.path, body):
            status = self.server.refusal
        elif self.path == "/graphql":
            request = json.loads(body)
            status, data = self.server.graphql(request["query"], request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            self.server.stream(run, json.loads(body))
            extra = {"stopped": run["name"] in self.server.stopped}
        answer = json.dumps({"data": data, **extra}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
