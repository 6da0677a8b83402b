"""A Hub of our own on this machine, at which every repository of `owner` has the same files, but for any `others`."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "0123abcd" * 5
CONVERTED = "4567cdef" * 5  # of the branch refs/convert/parquet
GATED = {"X-Error-Code": "GatedRepo"}
# By model: the part of an address that is refused, with the status and the headers of the answer.
REFUSALS = {
    "open": None,
    "not-logged-in": ("/resolve/", 401, GATED),
    "not-accepted": ("/resolve/", 403, GATED),
    "narrow-token": ("/resolve/", 403, {"X-Error-Message": "The token may not read gated repositories"}),
    "closed-weights": ("/model.safetensors", 403, {}),
    "closed-listing": ("/api/", 403, {}),
    "misspelt": ("/", 404, {"X-Error-Code": "RepoNotFound"}),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path):
        if "/owner/" not in path:
            return 404, {}, b""
        model = path.split("/owner/")[1].split("/")[0]
        files = self.server.others.get(model, self.server.files)
        if (refusal := REFUSALS.get(model)) and refusal[0] in path:
            return *refusal[1:], b""
        commit = COMMIT
        if "/refs%2Fconvert%2Fparquet" in path or CONVERTED in path:
            commit, files = CONVERTED, self.server.converted
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/resolve/" in path:
            name = path.partition("/resolve/")[2].partition("/")[2]
            return 200, {"X-Repo-Commit": commit, "ETag": hashes[name]}, files[name]
        if "/tree/" in path:
            folder = f"{unquote(path.partition('/tree/')[2].partition('/')[2])}/".lstrip("/")
            names = [name for name in files if name.startswith(folder)]
            if not names:
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            if "recursive=true" not in self.path.lower():
                names = [name for name in names if "/" not in name.removeprefix(folder)]
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in names]
        else:
            listing = {"id": f"owner/{model}", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return 200, {}, json.dumps(listing).encode()

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(files, folder, converted=None, others=None):
    """Gives a function that runs a Python program in the folder, with this for its Hub, and returns what it prints."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.converted, server.others = files, converted, others or {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "WIN_PD_OVERRIDE_LOCAL_APPDATA": str(folder / "cache"),  # the same, for platformdirs on Windows
            "no_proxy": "127.0.0.1",
        }

        def python(program, *words):
            command = [sys.executable, "-c", program, *words]
            ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stderr
            return ended.stdout

        try:
            yield python
        finally:
            server.shutdown()
