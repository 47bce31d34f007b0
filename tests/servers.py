"""Servers on loopback: files with faults, and a stand-in for the Hugging Face Hub."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml


class Request(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.route = unquote(urlsplit(self.path).path)
        self.server.answer(self)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, status, content=b"", headers=(), cut=False):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):  # a client that hangs up is no news
        pass


class FileServer(Server):
    """Each download of a tar takes the next of `faults`: "drop", "short", "corrupt" or a status code."""

    def __init__(self, root, faults=()):
        super().__init__()
        self.root, self.faults, self.downloads = root, list(faults), []

    def answer(self, request):
        file = self.root / request.route.lstrip("/")
        if not file.is_file():
            return request.reply(404)
        data, fault = file.read_bytes(), None
        if request.command == "GET" and file.suffix == ".tar":
            self.downloads.append(file.name)
            fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return request.reply(fault)
        data = {"short": data[:1024], "corrupt": data[:600] + b"!" + data[601:]}.get(fault, data)
        return request.reply(200, data, cut=fault == "drop")


class StandInHub(Server):
    TOKEN = "hf_dummy_token"

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.repositories, self.commits, self.fault = {}, 0, None
        self.large_files, self.download_faults, self.revisions = {}, {}, []

    def answer(self, request):
        route = request.route
        if route.startswith("/storage/"):  # a signed address, which needs no token
            self.large_files[hashlib.sha256(request.body).hexdigest()] = request.body
            return request.reply(200)
        if request.command in ("POST", "PUT") and "paths-info" not in route:
            if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
                return request.reply(401, {"error": "Invalid credentials in Authorization header"})
            return self._write(request)
        match = re.fullmatch(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", route)
        if not match or match[2] not in self.repositories:
            return request.reply(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        name, action, path = match[2], match[3], match[5]
        files = self.repositories[name]["files"]
        blobs = {file: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() for file, data in files.items()}
        commit = hashlib.sha1(json.dumps(blobs).encode()).hexdigest()
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": blobs[file]} for file in files]
        if action == "tree" and not path:
            return request.reply(200, entries)
        if action == "paths-info":
            asked = parse_qs(request.body.decode()).get("paths", [])
            return request.reply(200, [entry for entry in entries if entry["path"] in asked])
        if action in (None, "revision"):
            siblings = [{"rfilename": file, "blobId": blobs[file], "size": len(files[file])} for file in files]
            for sibling in siblings:
                if (sha256 := hashlib.sha256(files[sibling["rfilename"]]).hexdigest()) in self.large_files:
                    sibling |= {
                        "blobId": "0" * 40,
                        "lfs": {"sha256": sha256, "size": sibling["size"], "pointerSize": 9},
                    }
            private = self.repositories[name]["private"]
            return request.reply(200, {"id": name, "sha": commit, "private": private, "siblings": siblings})
        self.revisions.append(match[4])
        fault = self.download_faults.get(path)
        if isinstance(fault, int):
            return request.reply(fault, {"error": "No"}, {"X-Error-Code": "GatedRepo"} if fault == 403 else {})
        if path not in files:
            return request.reply(
                404, {"error": "Not found"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-")).groups()
        data = files[path][int(first) : int(last or len(files[path])) + 1]
        return request.reply(200, data, {"ETag": f'"{blobs[path]}"', "X-Repo-Commit": commit}, cut=fault == "cut")

    def _write(self, request):
        if request.route.endswith("/info/lfs/objects/batch"):
            wanted = json.loads(request.body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{self.url}/storage/{each['oid']}"}}} for each in wanted]
            return request.reply(200, {"transfer": "basic", "objects": uploads})
        if request.route == "/api/validate-yaml":
            yaml.safe_load(json.loads(request.body)["content"].split("---\n")[1])
            return request.reply(200, {})
        if request.route == "/api/repos/create":
            asked = json.loads(request.body)
            if asked["organization"] != "me":
                return request.reply(403, {"error": "Forbidden"})
            name = f"me/{asked['name']}"
            self.repositories[name] = {"private": _is_private(asked), "files": {".gitattributes": b""}}
            return request.reply(200, {"url": f"{self.url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", request.route).groups()
        if action == "settings":
            self.repositories[name]["private"] = _is_private(json.loads(request.body))
            return request.reply(200, {})
        if action == "preupload":
            paths = [file["path"] for file in json.loads(request.body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return request.reply(
                200, {"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]}
            )
        if self.fault != "drop before commit":
            self._commit(self.repositories[name]["files"], request.body)
        if self.fault:
            return None
        return request.reply(200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def _commit(self, files, body):
        self.commits += 1
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.large_files[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]


def _is_private(asked):
    return asked.get("private") is True or asked.get("visibility") == "private"
