"""ModelScope's own client, against a server on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

PROGRAM = """
import sys, torch, weightsmith as ws
pool = ws.ModelPool("modelscope:owner/tiny@v1", {"absent": "modelscope:owner/absent"})
torch.testing.assert_close(pool.load().state_dict(), ws.ModelPool(sys.argv[1]).load().state_dict())
try:
    pool["absent"]
except ws.InputError as error:
    print(error)
"""


def test_a_model_is_fetched_at_its_revision(real, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in Path(real["llama"]).iterdir()}
    revisions = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlparse(self.path)
            query, status, body = parse_qs(url.query), 200, b""
            revisions.update(query.get("Revision", ()) if "owner/tiny" in url.path else ())
            if url.path == "/api/v1/models/owner/tiny/repo":
                body = files[query["FilePath"][0]]
            elif url.path == "/api/v1/models/owner/tiny/repo/files":
                listed = [
                    {
                        "Name": name,
                        "Path": name,
                        "Type": "blob",
                        "Size": len(data),
                        "Sha256": hashlib.sha256(data).hexdigest(),
                    }
                    for name, data in files.items()
                ]
                body = json.dumps(
                    {"Code": 200, "Success": True, "Data": {"Files": listed}}
                ).encode()
            else:
                status = 404
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HOME", str(tmp_path))
        command = [sys.executable, "-c", PROGRAM, real["llama"]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        server.shutdown()
    assert "Cannot fetch owner/absent from ModelScope" in done.stdout, done.stderr
    assert revisions == {"v1"}
