"""An Ollama of the tests' own, from the program that OLLAMA names. `make test-peers` installs it."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import gpudrop as gd

PROGRAM = Path(os.environ.get("OLLAMA", Path(sys.prefix, "ollama", "bin", "ollama"))).absolute()


class Ollama:
    """It has its own port on the loopback and its own folders. As its own proxy, it can reach no registry."""

    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"
        self.environment = {
            "PATH": str(PROGRAM.parent),
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": self._address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://{self._address}"),
        }

    def take(self, model, file, **flags):
        """Export a model, and give it to Ollama by the command that is shown. Return its name there."""
        shown = []
        gd.export(model, file, ollama=shown.extend, **flags)
        self.run(shown[0])
        return shlex.split(shown[1])[-1]

    def run(self, command):
        ended = subprocess.run(
            command, shell=True, env=self.environment, input="", capture_output=True, text=True, timeout=300
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def chat(self, name, messages, tokens=1, **keys):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        return self.ask("chat", model=name, messages=messages, stream=False, options=options, **keys)

    def prompt(self, name, messages, **keys):
        return self.chat(name, messages, _debug_render_only=True, **keys)["_debug_info"]["rendered_template"]

    def ask(self, what, **request):
        with closing(HTTPConnection(self._address, timeout=300)) as connection:
            connection.request("POST", f"/api/{what}", json.dumps(request))
            reply = json.load(connection.getresponse())
        assert "error" not in reply, reply
        return reply


@contextmanager
def serving(home):
    ollama, log = Ollama(home), home / "log.txt"
    with log.open("wb") as out:
        server = subprocess.Popen([PROGRAM, "serve"], env=ollama.environment, stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 120
        while b"Listening on" not in log.read_bytes():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield ollama
    finally:
        server.terminate()  # on which it ends its models' processes too
        server.wait()
