"""Archives, the web, S3 and the Hub's refusals."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from rollserve.errors import StartupError
from rollserve.sources import s3
from rollserve.sources.cache import cached
from rollserve.sources.fetch import fetch_folder
from tests.support.deploy import ECHO, djl
from tests.support.mocks import tar_gz, web_server, zipped

FILES = {"config.json": "{}", "deep/weights": "w" * 5000}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(location, report=lambda _: None, **options):
    folder = fetch_folder(str(location), report, **options)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "pack"), [("m.tar.gz", tar_gz), ("m.zip", zipped)])
@pytest.mark.parametrize("wrapper", ["", "./", "my-model/"])
def test_archives(tmp_path, name, pack, wrapper):
    (tmp_path / name).write_bytes(pack({wrapper + path: text for path, text in FILES.items()}))
    assert fetch(tmp_path / name) == FILES
    assert fetch(tmp_path / name, report=pytest.fail) == FILES, "from the cache"


def zip_with_link(target):
    member = zipfile.ZipInfo("link")
    member.external_attr = 0o120777 << 16
    return zipped({member: target})


@pytest.mark.parametrize(
    "archive",
    [
        lambda outside: tar_gz({"../../../../../outside/x": "1"}),
        lambda outside: tar_gz({f"{outside}/x": "1"}),
        lambda outside: tar_gz({"link/x": "1"}, link=str(outside)),
        lambda outside: tar_gz({"link/x": "1"}, link="../../../../../outside"),
        lambda outside: tar_gz({"hard": "1"}, hard=f"{outside}/kept"),
        lambda outside: zipped({"../../../../../outside/x": "1"}),
        lambda outside: zipped({"..\\..\\x": "1"}),
        lambda outside: zipped({f"{outside}/x": "1"}),
        lambda outside: zip_with_link(str(outside)),
    ],
)
def test_an_archive_that_leads_outside_is_refused(tmp_path, archive):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    (tmp_path / "m.zip").write_bytes(archive(outside))
    with pytest.raises(StartupError, match="leads outside it"):
        fetch(tmp_path / "m.zip")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"kept", "m.zip", "lock"}
    assert (outside / "kept").read_text() == "kept"


@pytest.mark.parametrize("data", [tar_gz(FILES)[:-4], tar_gz(FILES)[:60], zipped(FILES)[:-30], b"<html>"])
def test_a_damaged_archive(tmp_path, data):
    (tmp_path / "m.tar.gz").write_bytes(data)
    with pytest.raises(StartupError, match="is not a whole"):
        fetch(tmp_path / "m.tar.gz")


def test_a_download_that_is_cut_short_is_not_kept():
    data = tar_gz(FILES)
    with web_server() as web:
        web.pages["/m.tar.gz"] = 200, {"ETag": "1", "Content-Length": len(data)}, data[:50]
        with pytest.raises(StartupError, match=f"ended after 50 of {len(data)} bytes"):
            fetch(f"{web.url}/m.tar.gz")
        web.pages["/m.tar.gz"] = 200, {"ETag": "1"}, data
        assert fetch(f"{web.url}/m.tar.gz") == FILES
        with pytest.raises(StartupError, match=r"/absent\?<hidden>.*404"):
            fetch(f"{web.url}/absent?Signature=secret")


def test_a_process_killed_in_mid_download_leaves_nothing_that_counts():
    code = "import os; from rollserve.sources.cache import cached\n"
    code += "cached('k', 'a', lambda f: [(f / 'half').touch(), os._exit(9)])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert os.listdir(cached("k", "a", lambda folder: (folder / "whole").touch())) == ["whole"]  # noqa: PTH208


def test_s3(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE_SIZE", 2)
    files = FILES | {f"shard-{index}": str(index) for index in range(5)}
    for key, body in ({f"a/{name}": text for name, text in files.items()} | {"a/empty/": "", "ab/other": ""}).items():
        bucket.put_object(Key=key, Body=body)
    assert fetch("s3://models/a") == files
    bucket.put_object(Key="a/shard-0", Body="new")
    assert fetch("s3://models/a/") == files | {"shard-0": "new"}
    bucket.put_object(Key="out/model.tar.gz", Body=tar_gz(FILES))
    assert fetch("s3://models/out/model.tar.gz") == FILES
    for url, message in (("s3://models/b", "no files under"), ("s3://absent/a", "NoSuchBucket.*s3:ListBucket")):
        with pytest.raises(StartupError, match=message):
            fetch(url)


def test_a_server_loads_code_and_weights_from_s3(bucket, start):
    source = """
        def handle(inputs):
            global weights
            if inputs.is_empty():
                weights = open(inputs.get_properties()["model_id"] + "/weights").read()
            return Output().add(weights)
    """
    bucket.put_object(Key="code/model.tar.gz", Body=tar_gz(djl(source, "option.model_id=s3://models/llm/")))
    bucket.put_object(Key="llm/weights", Body="heavy")
    server = start("s3://models/code/model.tar.gz")
    assert server.post("/predictions/model").body == b"heavy"
    assert "downloading s3://models/llm/" in server.log


def test_a_store_of_archives_and_an_entrypoint_by_url(start, tmp_path):
    with web_server() as web:
        web.pages["/h.py"] = 200, {}, ECHO["model.py"].encode()
        (store := tmp_path / "store").mkdir()
        (store / "a.zip").write_bytes(zipped(ECHO))
        (store / "b.tar.gz").write_bytes(tar_gz({"serving.properties": f"option.entryPoint={web.url}/h.py"}))
        server = start("-s", store)
    assert [server.post(f"/predictions/{name}", name).body for name in "ab"] == [b"a", b"b"]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "org/m is a gated model. Accept its terms at https://huggingface.co/org/m"),
        (404, "RepoNotFound", "the Hub has no such model.*for a private model, set HF_TOKEN"),
        (404, "RevisionNotFound", "^HF_REVISION: option.revision=v9: org/m has no such branch"),
    ],
)
def test_the_hubs_refusals(tmp_path, status, code, message):
    script = """
from rollserve.config.deployment import Flags
from rollserve.config.deployment import load_deployment
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.hub import ModelSource
import os, sys
try:
    ModelSource(LoadContext(load_deployment(Flags(), os.environ).models[0], None, len)).fetch_config()
except Exception as error:
    print(error)
"""
    with web_server() as web:
        web.pages["/api/models/org/m/revision/v9"] = status, {"X-Error-Code": code}, b""
        env = {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path), "HF_MODEL_ID": "org/m", "HF_REVISION": "v9"}
        assert re.search(message, subprocess.check_output([sys.executable, "-c", script], env=env, text=True))
