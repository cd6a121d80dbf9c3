"""An index that cannot be asked is reported as that, and never as a missing package."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.stacks import fixtures

index, project, zero3 = fixtures.index, fixtures.project, fixtures.zero3
pytestmark = pytest.mark.usefixtures("project")

BISECT = ("bisect", "z3-lib", "--good", "1.1", "--bad", "1.2")


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404 if "Authorization" in self.headers else int(self.path.split("/")[1]))

    def log_message(self, *args):
        pass


@pytest.fixture
def refusing(project, monkeypatch):
    """Makes every index a server that answers with this status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def use(status):
            monkeypatch.delenv("UV_INDEX")
            url = f"http://127.0.0.1:{server.server_port}/{status}/"
            monkeypatch.setenv("UV_DEFAULT_INDEX", url)
            monkeypatch.setenv("UV_HTTP_RETRIES", "0")
            return url

        yield use
        server.shutdown()


@pytest.mark.parametrize("command", [BISECT, ("matrix", "old.toml", "--build-only")])
@pytest.mark.parametrize(
    ("status", "words"), [(503, "503"), (429, "429"), (401, "password"), (403, "password")]
)
def test_an_index_that_refuses(zero3, refusing, command, status, words):
    refusing(status)
    done = zero3(*command)
    assert (done.status, done.out) == (2, "")
    assert words in done.err
    assert "spelling" not in done.err


def test_a_password_in_the_url_gets_past_that(zero3, refusing, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", refusing(401).replace("://", "://me:sesame@"))
    assert "the index has no package z3-lib" in zero3(*BISECT).err


def test_plain_http_is_named_with_a_fix_that_works(zero3, index, monkeypatch):
    # Loopback is always trusted, but not under this shorter spelling.
    monkeypatch.setenv("UV_INDEX", index.url.replace("127.0.0.1", "me:sesame@127.1"))
    monkeypatch.setenv("no_proxy", "127.1")
    before = index.requests
    done = zero3(*BISECT)
    assert (done.status, index.requests) == (2, before)
    assert "is plain HTTP; use https, or accept that with UV_INSECURE_HOST=127.1" in done.err
    assert "sesame" not in done.err
    monkeypatch.setenv("UV_INSECURE_HOST", "127.1")
    assert "the nearest are 1.4, 2.0" in zero3(*BISECT[:-1], "2.0.5").err


def test_an_index_in_the_users_uv_settings_is_asked(zero3, index, monkeypatch):
    Path("uv.toml").write_text(f'[[index]]\nurl = "{index.url}"\ndefault = true')
    monkeypatch.setenv("UV_CONFIG_FILE", str(Path("uv.toml").absolute()))
    for name in ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    assert "the nearest are 1.4, 2.0" in zero3(*BISECT[:-1], "2.0.5").err


def test_the_settings_of_a_project_around_the_cache_do_not_apply(zero3, monkeypatch):
    Path("pyproject.toml").write_text('[tool.uv]\nrequired-version = "==0.0.1"')
    monkeypatch.setenv("ZERO3_CACHE_DIR", str(Path("cache").absolute()))
    assert zero3("matrix", "old.toml", "--build-only").status == 0
