"""Tiny packages and a package index on loopback, for real uv to resolve and install."""

import base64
import hashlib
import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def make_wheel(folder, name, version, source="", requires=(), files=None):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{module}/__init__.py": f"__version__ = {version!r}\n{source}\n",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **{path.format(info=info): text for path, text in (files or {}).items()},
    }
    record = f"{info}/RECORD,,\n"
    path = Path(folder) / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in contents.items():
            wheel.writestr(member, text)
            checksum = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest())
            record += f"{member},sha256={checksum.decode().rstrip('=')},{len(text.encode())}\n"
        wheel.writestr(f"{info}/RECORD", record)
    return path


class _Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return "application/vnd.pypi.simple.v1+json" if path.endswith(".html") else "binary/data"

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()

    def log_message(self, *args):
        self.server.requests += 1


class Index:
    def __init__(self, folder):
        self._folder = folder
        self._files = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self._server.requests = 0
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    @property
    def requests(self):
        return self._server.requests

    def publish(self, name, version, date, source="", requires=(), files=None):
        project = self._folder / name
        project.mkdir(exist_ok=True)
        wheel = make_wheel(project, name, version, source, requires, files)
        checksum = hashlib.sha256(wheel.read_bytes()).hexdigest()
        listed = self._files.setdefault(name, [])
        listed.append(
            {
                "filename": wheel.name,
                "url": wheel.name,
                "hashes": {"sha256": checksum},
                "upload-time": f"{date}T12:00:00Z",
            }
        )
        page = {"meta": {"api-version": "1.1"}, "name": name, "files": listed}
        (project / "index.html").write_text(json.dumps(page))

    def close(self):
        self._server.shutdown()
        self._server.server_close()
