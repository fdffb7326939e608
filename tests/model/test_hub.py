"""huggingface_hub's own client, against a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from shardwise import InputError
from shardwise.rl.model.files import locate
from tests.support import models
from tests.support.begun import begin, inputs_for

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/", 5)
        _, owner, name, action, revision, *file = parts
        if owner != "own":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        commit = self.server.branches.get(revision, revision)
        if commit not in self.server.commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        folder = self.server.commits[commit]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        digests = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if action == "resolve":
            return self.answer(200, files[file[0]], {"X-Repo-Commit": commit, "ETag": digests[file[0]]})
        tree = [{"type": "file", "path": path, "size": len(files[path]), "oid": digests[path]} for path in files]
        body = tree if action == "tree" else {"id": f"{owner}/{name}", "sha": commit}
        return self.answer(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, tiny, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.branches = {FIRST: shutil.copytree(tiny(), tmp_path / "first")}, {"main": FIRST}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_files_that_the_index_lists_are_downloaded_and_no_other_weights(hub):
    source = hub.commits[FIRST]
    homes = dict.fromkeys(models.tensors_in(source), "part[1].safetensors") | {"mtp.weight": "mtp.safetensors"}
    (source / "model.safetensors").rename(source / "part[1].safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    wanted = ("mtp.safetensors", "additional_chat_templates/tool_use.jinja", "LICENSE", "README.md")
    unwanted = ("consolidated.safetensors", "pytorch_model.bin", "original/params.json")
    for name in (*wanted, *unwanted):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert not [name for name in names_in(locate("own/tiny", weights=False)) if name.endswith(".safetensors")]
    assert names_in(locate("own/tiny")) == names_in(source) - set(unwanted)


def test_the_hubs_reason_is_kept(hub):
    with pytest.raises(InputError, match="Cannot access gated repo"):
        locate("other/tiny")
    with pytest.raises(InputError, match=r"at revision v2: .*Revision Not Found"):
        locate("own/tiny", "v2")


def test_a_resume_takes_the_commit_that_the_run_began_with(hub, tmp_path):
    begin(tmp_path, "own/tiny")
    hub.commits[SECOND] = shutil.copytree(hub.commits[FIRST], tmp_path / "second")
    hub.branches = {"main": SECOND, "v1": FIRST}
    (hub.commits[SECOND] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert inputs_for(tmp_path, "own/tiny").model_folder.name == FIRST
    assert inputs_for(tmp_path, "own/tiny", f"run.dir={tmp_path / 'new'}").model_folder.name == SECOND
    assert (
        inputs_for(tmp_path, "own/tiny", f"run.dir={tmp_path / 'new'}", "model.revision=v1").model_folder.name == FIRST
    )


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(InputError, match=r"model\.revision is for a model on the hub"):
        locate(str(tiny()), "v1")
