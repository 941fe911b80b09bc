"""The real Hub client against a small Hub on loopback."""

import hashlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from titanlite import hub
from titanlite.errors import JobError

COMMIT = "a" * 40
TOKEN = "hf_made_up_for_this_test"
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
REFUSALS = {
    "missing": (401, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "busy": (429, ""),
    "down": (503, ""),
    "no-branch": (404, "RevisionNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, code = next((v for k, v in REFUSALS.items() if k in path), (200, ""))
        self.server.requests += 1
        status = self.server.faults.pop(self.server.requests, status)
        if "gated" in path and "/api/" in path:  # A gated model lists its files to anyone.
            status, code = 200, ""
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": self.etag(data)}
                for name, data in FILES.items()
            ]
            body = json.dumps(listing).encode()
        else:
            about = json.dumps({"id": "owner/model", "sha": COMMIT}).encode()
            body = FILES.get(path.rpartition("/")[2], about)
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": self.etag(body)}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def etag(self, data):
        return hashlib.sha1(data).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.faults = 0, {}  # The faults are statuses, by request number.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    file_url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    for name in ("RETRY_WITHOUT_NETWORK", "RETRY_BUSY_HUB", "ANSWER_LASTS"):
        monkeypatch.setattr(hub, name, 0)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
    server.server_close()


def test_a_local_folder_is_taken_as_it_is(tmp_path):
    assert hub.model_folder(str(tmp_path), None, ["*"]) == (tmp_path, None)


def test_only_matching_files_are_fetched_and_the_commit_is_given(server, capsys):
    folder, commit = hub.model_folder("owner/model", None, ["*.json"])
    assert ([file.name for file in folder.iterdir()], commit) == (["config.json"], COMMIT)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("status", [429, 503])
def test_one_fault_at_any_request_does_not_end_a_download(server, monkeypatch, tmp_path, status):
    monkeypatch.setattr(hub, "RETRY_BUSY_HUB", 60)
    for number in itertools.count(1):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / str(number)))
        server.requests, server.faults = 0, {number: status}
        folder, _ = hub.model_folder("owner/model", None, ["*"])
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == FILES
        if server.faults:
            break
    assert number > 3


def test_ranks_that_start_together_make_the_requests_of_one(server, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "ANSWER_LASTS", 60)
    hub.model_folder("owner/model", None, ["*"])
    alone, server.requests = server.requests, 0
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other"))
    with ThreadPoolExecutor(4) as pool:
        [(folder, _)] = set(
            pool.map(lambda _: hub.model_folder("owner/model", None, ["*"]), range(4))
        )
    assert server.requests == alone
    (folder / "config.json").unlink()
    assert (hub.model_folder("owner/model", None, ["*"])[0] / "config.json").exists()


def test_a_download_reports_its_megabytes_and_draws_no_bar_of_its_own(server, monkeypatch, capfd):
    counts = []
    monkeypatch.setitem(FILES, "model.safetensors", bytes(3_500_000))
    monkeypatch.setattr(hub, "progress", lambda *_: nullcontext(counts.append))
    hub.model_folder("owner/model", None, ["*.safetensors"])
    assert sum(counts) == 3
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("how", ["offline", "unreachable"])
def test_without_a_network_cached_files_work_and_others_are_explained(server, monkeypatch, how):
    fetched = hub.model_folder("owner/model", None, ["*.json"])
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(Hub, "do_GET", lambda self: None)
        monkeypatch.setattr(Hub, "do_HEAD", lambda self: None)
    for revision in (None, COMMIT):
        assert hub.model_folder("owner/model", revision, ["*.json"]) == fetched
        for name, pattern in (("owner/other", "*.json"), ("owner/model", "*.safetensors")):
            with pytest.raises(JobError, match="out of reach"):
                hub.model_folder(name, revision, [pattern])


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("owner/missing", None, "Check the spelling"),
        ("owner/gated", None, "is gated.*HF_TOKEN"),
        ("owner/busy", None, "limits the rate"),
        ("owner/down", None, "HTTP 503"),
        ("owner/model", "no-branch", "no such revision"),
        ("./models/mine", None, "does not exist"),
    ],
)
def test_refusals_become_one_line_without_the_token(server, name, revision, message):
    with pytest.raises(JobError, match=message) as caught:
        hub.model_folder(name, revision, ["*.json"])
    assert str(caught.value).count("\n") == 0
    assert name in str(caught.value)
    assert TOKEN not in str(caught.value)


def test_other_errors_pass_through():
    with pytest.raises(ZeroDivisionError), hub.explained("owner/model"):
        raise ZeroDivisionError
