"""Servers on loopback that stand where a model host or S3 would."""

import contextlib
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def on_loopback(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def web_server():
    """Answers from `server.pages`, each path to (status, headers, body), and notes each request in `server.seen`.

    Within `with server.holding(path)`, requests for that path wait.
    """

    locks = defaultdict(threading.Lock)

    class Handler(QuietHandler):
        def do_GET(self):
            server.seen.append(self.path)
            server.authorizations += self.headers.get_all("Authorization", [])
            with locks[self.path]:
                pass
            status, headers, body = server.pages.get(self.path.partition("?")[0], (404, {}, b""))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with on_loopback(Handler) as server:
        server.pages, server.seen, server.authorizations, server.holding = {}, [], [], locks.__getitem__
        yield server


@contextlib.contextmanager
def model_hub(repository, files, cache, monkeypatch):
    """Makes the Hub's client talk to a server that has one repository. `files` maps names to bytes."""
    from huggingface_hub import HfFileSystem, constants, hf_api

    commit = "c" * 40
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    tree = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
    with web_server() as server:
        info = 200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
        for path in ("", "/revision/main", f"/revision/{commit}"):
            server.pages[f"/api/models/{repository}{path}"] = info
        server.pages[f"/api/models/{repository}/tree/{commit}"] = 200, {}, json.dumps(tree).encode()
        for name, data in files.items():
            headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
            server.pages[f"/{repository}/resolve/{commit}/{name}"] = 200, headers, data
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()


def tar_gz(files, **links):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.LNKTYPE if name == "hard" else tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return file.getvalue()
