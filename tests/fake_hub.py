"""A loopback server that imitates the Hugging Face Hub for local folders.

with FakeHub(tmp_path / "cache") as hub:
    hub.add("owner/model", folder)
    ...  # huggingface_hub now talks to it; give a child process `hub.environment`
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import constants, file_download, hf_api

TOKEN = "hf_fakehubtoken"
TREE_PAGE = 2


@dataclass
class Repository:
    gated: bool = False
    private: bool = False
    refs: dict = field(default_factory=dict)  # branch or tag -> commit
    commits: dict = field(default_factory=dict)  # commit -> file name -> bytes


@dataclass
class Request:
    method: str
    host: str
    path: str
    authorization: str | None


class FakeHub:
    """Gated and private repositories open to `TOKEN`. Weights are redirected to a second host."""

    def __init__(self, cache):
        self.cache = Path(cache)
        self.repositories = {}
        self.requests = []
        self.downloads = []  # names of the files sent whole
        self.ranges = []  # (name, start, stop) of the parts sent
        self.honours_ranges = True
        self.lists_sizes = True  # mirrors give them only in the tree
        self.status = None  # answer everything with this error
        self.failures = []  # (status, headers) for the next requests, one each
        self.missing_bytes = 0  # cut this many from the end of each file or part sent
        self.stalls = False
        self.owners = {"owner"}  # under whose names `TOKEN` may write
        self.large_files = {}  # sha256 -> bytes, uploaded ahead of a commit
        self.before_commit = None  # a function that runs as a commit arrives
        self._stopped = threading.Event()

    def add(self, repo_id, files, revision="main", *, gated=False, private=False):
        """Commit a folder, or a dict of names and bytes, and return the commit's hash."""
        if not isinstance(files, dict):
            paths = [path for path in sorted(Path(files).rglob("*")) if path.is_file()]
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        repository = self.repositories.setdefault(repo_id, Repository(gated, private))
        commit = hashlib.sha1(f"{repo_id} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit] = files
        repository.refs[revision] = commit
        return commit

    def files(self, repo_id):
        repository = self.repositories[repo_id]
        return repository.commits[repository.refs["main"]]

    def log_in(self, token=TOKEN):
        self.environment["HF_TOKEN"] = os.environ["HF_TOKEN"] = token

    def go_offline(self):
        """Act as if HF_HUB_OFFLINE=1 had been set."""
        self.environment["HF_HUB_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"
        constants.HF_HUB_OFFLINE = True

    def stop(self):
        """Close the port, leaving the client pointed at it."""
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.storage_url = f"http://localhost:{self._server.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",  # uploads go by Git LFS, which is plain HTTP
            "HF_TOKEN": "",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HF_TOKEN_PATH": str(self.cache / "no-token"),
            "no_proxy": "127.0.0.1,localhost",
        }
        self._patches = ExitStack()
        self._patches.enter_context(mock.patch.dict(os.environ, self.environment))
        # huggingface_hub reads most of its variables once, on import.
        settings = mock.patch.multiple(
            constants,
            ENDPOINT=self.url,
            HF_HUB_CACHE=str(self.cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_XET=True,
            HF_TOKEN_PATH=self.environment["HF_TOKEN_PATH"],
        )
        self._patches.enter_context(settings)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # in 0.x, the latter has its own copy
            patch = mock.patch.object(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, create=True)
            self._patches.enter_context(patch)
        # These shared clients keep the address that they were made with.
        self._patches.enter_context(mock.patch.object(hf_api.api, "endpoint", self.url))
        self._patches.enter_context(mock.patch("transformers.utils.hub._hf_api", None, create=True))
        assert file_download.hf_hub_url("a/b", "c").startswith(self.url)
        return self

    def __exit__(self, *exception):
        self._patches.close()
        self.stop()


_LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<rev>.+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<kind>resolve|storage)/(?P<rev>[^/]+)/(?P<name>.+)")

_WRITING = re.compile(
    r"/(api/models/)?(?P<repo>[^/]+/[^/]+?)(/(?P<kind>preupload|commit)/main|\.git/info/lfs/.+)"
)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(self.command, self.headers["Host"], url.path, authorization))
        if hub.stalls:
            return hub._stopped.wait()
        if hub.failures:
            return self.reply(*hub.failures.pop(0))
        if hub.status:
            return self.reply(hub.status)
        route = _LISTING.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repository = route and hub.repositories.get(route["repo"])
        allowed = route and (authorization == f"Bearer {TOKEN}" or route["kind"] == "storage")
        if not repository or (repository.private and not allowed):
            return self.refuse(404 if authorization else 401, "RepoNotFound")
        revision, inner = unquote(route["rev"] or "main"), ""
        if route["kind"] == "tree":  # a subfolder may follow the quoted revision
            revision, _, inner = map(unquote, route["rev"].partition("/"))
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        files = repository.commits[commit]
        if inner:
            files = {name: data for name, data in files.items() if name.startswith(f"{inner}/")}
            if not files:
                return self.refuse(404, "EntryNotFound")
        if route["kind"] == "tree":
            return self.send_tree(files, int(parse_qs(url.query).get("cursor", [0])[0]))
        if route.re is _LISTING:
            return self.send_listing(route["repo"], commit, files)
        if repository.gated and not allowed:
            return self.refuse(403 if authorization else 401, "GatedRepo")
        name = unquote(route["name"])
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        etag = f'"{hashlib.sha256(files[name]).hexdigest()}"'
        headers = {"X-Repo-Commit": commit, "ETag": etag}
        if route["kind"] == "resolve" and name.endswith((".safetensors", ".bin")):
            headers["Location"] = (
                f"{hub.storage_url}/{route['repo']}/storage/{commit}/{quote(name)}"
            )
            return self.reply(302, headers | {"X-Linked-Size": len(files[name])})
        return self.send_file(name, files[name], headers)

    def do_HEAD(self):
        self.do_GET()

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.hub.large_files[hashlib.sha256(data).hexdigest()] = data
        self.reply(200)

    def do_POST(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(self.command, self.headers["Host"], path, authorization))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if hub.status:
            return self.reply(hub.status)
        if authorization != f"Bearer {TOKEN}":
            return self.refuse(401, "Unauthorized")
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            return self.validate_card(json.loads(body)["content"])
        route = _WRITING.fullmatch(path)
        if not route or route["repo"] not in hub.repositories:
            return self.refuse(404, "RepoNotFound")
        if route["repo"].partition("/")[0] not in hub.owners:
            return self.refuse(403, "Forbidden")
        if route["kind"] == "commit":
            return self.commit(route["repo"], [json.loads(line) for line in body.splitlines()])
        if route["kind"] == "preupload":
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith((".safetensors", ".bin", ".gguf"))
                file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
            return self.send_json({"files": files})
        actions = {"actions": {"upload": {"href": f"{hub.url}/upload"}}}
        return self.send_json({"objects": [x | actions for x in json.loads(body)["objects"]]})

    def create(self, asked):
        hub, repo_id = self.server.hub, f"{asked['organization']}/{asked['name']}"
        if asked["organization"] not in hub.owners:
            return self.refuse(403, "Forbidden")
        answer = {"url": f"{hub.url}/{repo_id}"}
        if repo_id in hub.repositories:
            return self.send_json(answer, 409)
        private = asked.get("private") or asked.get("visibility") == "private"
        hub.add(repo_id, {".gitattributes": b""}, private=private)
        return self.send_json(answer)

    def validate_card(self, card):
        if re.search(r"^base_model: *[./~]", card, re.MULTILINE) or "license: wrong" in card:
            return self.send_json({"errors": [{"message": "a value is not allowed"}]}, 400)
        return self.send_json({})

    def commit(self, repo_id, lines):
        hub = self.server.hub
        if hub.before_commit:
            hub.before_commit()
        files, head = dict(hub.files(repo_id)), hub.repositories[repo_id].refs["main"]
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                return self.refuse(412, "PreconditionFailed")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        commit = hub.add(repo_id, files)
        url = f"{hub.url}/{repo_id}/commit/{commit}"
        return self.send_json({"commitUrl": url, "commitOid": commit})

    def send_json(self, value, status=200):
        self.reply(status, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def send_listing(self, repo_id, commit, files):
        siblings = [
            {"rfilename": name} | ({"size": len(data)} if self.server.hub.lists_sizes else {})
            for name, data in files.items()
        ]
        private = self.server.hub.repositories[repo_id].private
        self.send_json({"id": repo_id, "sha": commit, "private": private, "siblings": siblings})

    def send_tree(self, files, start):
        items = [{"type": "file", "path": n, "size": len(d), "oid": n} for n, d in files.items()]
        stop = start + TREE_PAGE
        link = f'<{self.server.hub.url}{urlsplit(self.path).path}?cursor={stop}>; rel="next"'
        headers = {"Link": link} if stop < len(items) else {}
        self.reply(200, headers, json.dumps(items[start:stop]).encode())

    def send_file(self, name, data, headers):
        hub = self.server.hub
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if span and hub.honours_ranges:
            start, stop = int(span[1]), min(len(data), int(span[2] or len(data)) + 1)
            hub.ranges.append((name, start, stop))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.reply(206, headers, data[start : stop - hub.missing_bytes])
        hub.downloads.append(name)
        return self.reply(200, headers, data[: len(data) - hub.missing_bytes])

    def refuse(self, status, code):
        self.reply(status, {"X-Error-Code": code}, json.dumps({"error": code}).encode())

    def reply(self, status, headers=None, body=b""):
        try:
            self.send_response(status)
            for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)
        except ConnectionError:
            pass  # a client hangs up when it asked for a range and is sent everything

    def log_message(self, *arguments):
        pass
