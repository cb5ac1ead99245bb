"""A stand-in for W&B's server on loopback, to which the real client talks. It keeps all that it is sent."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY, PROJECT = "team", "p"


def page(nodes):
    edges = [{"node": node, "cursor": str(number)} for number, node in enumerate(nodes)]
    return {"edges": edges, "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}}


class Project:
    """It takes runs and Reports, and refuses every artifact, as a project over its quota does."""

    def __init__(self):
        self.address, self.received, self.runs, self.reports = None, [], {}, {}

    def answer(self, query, variables):
        project = {"id": "1", "internalId": "1", "name": PROJECT, "entityName": ENTITY, "entity": {"name": ENTITY}}
        project["artifact"] = None
        if "createArtifact(" in query:
            return {"errors": [{"message": "storage quota exceeded"}]}
        if "upsertBucket(" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {})
            run.update({key: value for key, value in variables.items() if value is not None})
            bucket = {"id": name, "name": name, "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "createRunFiles(" in query:
            files = [{"name": name, "uploadUrl": f"{self.address}/files"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}}
        if "upsertView(" in query:
            number = variables["id"] or f"report{len(self.reports)}"
            made = self.reports.get(number, {}).get("createdAt", f"2026-01-0{len(self.reports) + 1}T00:00:00")
            self.reports[number] = {**variables, "id": number, "project": project, "createdAt": made}
            return {"data": {"upsertView": {"view": self.reports[number]}}}
        if "allViews(" in query:
            return {"data": {"project": {"allViews": page(self.reports.values())}}}
        user = {"id": "1", "entity": ENTITY, "username": "someone", "name": "someone", "email": None, "admin": False}
        viewer = {**user, "flags": "{}", "deletedAt": None, "teams": page([]), "apiKeys": page([])}
        listed = {**project, "__typename": "Project", "createdAt": "2026-01-01", "isBenchmark": False, "user": viewer}
        return {
            "data": {"viewer": viewer, "project": project, "models": page([listed]), "serverInfo": {"features": []}}
        }


@contextmanager
def serving():
    project = Project()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            project.received.append(body)
            asked = json.loads(body) if self.path == "/graphql" else None
            reply = json.dumps(project.answer(asked["query"], asked.get("variables") or {}) if asked else {}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        project.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield project
        finally:
            server.shutdown()
