"""Downloads, from a server on the loopback interface, and unpacking."""

import io
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from utils.downloads import download, unpack
from utils.errors import UserError

BODY = bytes(range(256)) * 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.login = self.headers["Authorization"]
        elsewhere = {"/moved": "/whole", "/to-ftp": f"ftp://127.0.0.1:{self.server.server_port}/whole"}.get(self.path)
        self.send_response(302 if elsewhere else 404 if self.path.startswith("/missing") else 200)
        self.send_header(*(("Location", elsewhere) if elsewhere else ("Content-Length", len(BODY))))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(BODY[:100_000])
            if self.path == "/stalling":
                self.server.stalled.set()
                self.server.go_on.wait(60)
            if self.path != "/cut":
                self.wfile.write(BODY[100_000:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.stalled, server.go_on = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.go_on.set()
        server.shutdown()


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_redirection_is_followed(server, tmp_path):
    download(f"{server.url}/moved", tmp_path / "new/file.pt")
    assert contents(tmp_path) == {"new/file.pt": BODY}


def test_a_file_appears_only_when_whole_and_is_fetched_once(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        fetches = [pool.submit(download, f"{server.url}/stalling", tmp_path / "file.pt") for _ in range(2)]
        assert server.stalled.wait(60)
        deadline = time.monotonic() + 60
        while not (midway := list(contents(tmp_path))) and time.monotonic() < deadline:  # the client may lag
            time.sleep(0.01)
        server.go_on.set()
    assert [name.rpartition(".")[2] for name in midway] == ["partial"]
    assert [fetch.exception() for fetch in fetches] == [None, None]
    assert contents(tmp_path) == {"file.pt": BODY}
    assert server.requests == ["/stalling"]


@pytest.mark.parametrize(
    ("page", "reason"),
    [("cut", "ended after 100,000 of 256,000"), ("missing", "404"), ("stalling", "timed out"), ("to-ftp", "type: ftp")],
)
def test_a_failure_is_explained_and_leaves_nothing(server, tmp_path, monkeypatch, page, reason):
    if page == "stalling":
        monkeypatch.setattr("utils.downloads.TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match=reason):
        download(f"{server.url}/{page}", tmp_path / "file.pt")
    assert contents(tmp_path) == {}


def test_a_password_and_a_key_are_sent_and_never_shown(server, tmp_path, capsys):
    url = server.url.replace("://", "://me:s3cret@")
    download(f"{url}/größe.zip?key=s3cret", tmp_path / "file.zip")
    assert (server.requests, server.login) == (["/gr%C3%B6%C3%9Fe.zip?key=s3cret"], "Basic bWU6czNjcmV0")
    with pytest.raises(UserError, match=r"/missing\.zip.*404") as caught:
        download(f"{url}/missing.zip?key=s3cret", tmp_path / "other.zip")
    assert "s3cret" not in "".join(capsys.readouterr()) + str(caught.value)


def test_only_the_web_is_fetched_from(tmp_path):
    (tmp_path / "private").write_text("private")
    with pytest.raises(UserError, match="Only http and https"):
        download((tmp_path / "private").as_uri(), tmp_path / "copy")


def test_stock_weights_are_downloaded_to_the_cache_once(server, tmp_path, monkeypatch):
    from utils.checkpoints.loading import find_weights

    monkeypatch.setenv("YOLOV5_IOU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("utils.checkpoints.loading.STOCK_URL", server.url)
    monkeypatch.chdir(tmp_path)
    assert find_weights("yolov5n6.pt") == find_weights("yolov5n6.pt") == tmp_path / "cache/weights/yolov5n6.pt"
    (tmp_path / "yolov5s.pt").write_bytes(b"mine")
    assert find_weights("yolov5s.pt").read_bytes() == b"mine"
    with pytest.raises(UserError, match="does not exist"):
        find_weights("runs/yolov5m.pt")
    assert server.requests == ["/yolov5n6.pt"]


def test_without_a_network_the_error_says_where_to_put_the_file(server, tmp_path, monkeypatch):
    from utils.checkpoints.loading import find_weights

    def unreachable(*arguments):
        raise OSError("Network is unreachable")

    monkeypatch.setenv("YOLOV5_IOU_CACHE", str(tmp_path))
    monkeypatch.setattr("utils.checkpoints.loading.STOCK_URL", server.url)
    monkeypatch.setattr("socket.create_connection", unreachable)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"unreachable.*--data shapes\.yaml") as error:
        find_weights("yolov5n.pt")
    place = tmp_path / "weights/yolov5n.pt"
    assert f"put it at {place}" in str(error.value)
    place.write_bytes(BODY)
    assert find_weights("yolov5n.pt") == place


def packed(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(params=["data.zip", "data.tar.gz"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_an_archive_joins_what_is_there(archive, tmp_path):
    unpack(packed(archive, {"set/a.txt": b"1"}), tmp_path / "out")
    unpack(packed(archive, {"set/사진.jpg": b"2"}), tmp_path / "out")
    assert contents(tmp_path / "out") == {"set/a.txt": b"1", "set/사진.jpg": b"2"}


def test_a_zip_file_with_backslashes_has_folders(tmp_path):
    unpack(packed(tmp_path / "data.zip", {"set\\a\\": b"", "set\\a\\b.txt": b"1"}), tmp_path / "out")
    assert contents(tmp_path / "out") == {"set/a/b.txt": b"1"}


@pytest.mark.parametrize("name", ["../escaped", "a/../../../escaped", "..\\escaped", "C:escaped", "{tmp}/escaped"])
def test_no_entry_leaves_the_folder(archive, tmp_path, name):
    with pytest.raises(UserError, match="would leave the folder"):
        unpack(packed(archive, {"good.txt": b"1", name.format(tmp=tmp_path): b"2"}), tmp_path / "out")
    assert list(contents(tmp_path)) == [archive.name]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_that_leave_the_folder_and_devices_are_refused(tmp_path, kind):
    member = tarfile.TarInfo("link")
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        tar.addfile(member)
    with pytest.raises(UserError, match="is not unpacked: 'link'"):
        unpack(tmp_path / "data.tar", tmp_path / "out")


def test_an_archive_that_expands_too_far_is_refused(archive, tmp_path):
    with pytest.raises(UserError, match="unpacks to more than 67,108,864 bytes"):
        unpack(packed(archive, {"good.txt": b"1", "zeros": bytes(65 << 20)}), tmp_path / "out")
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_truncated_archive_is_refused(archive, tmp_path, share):
    whole = packed(archive, {"first": BODY, "second": BODY}).read_bytes()
    archive.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UserError, match="not a whole zip or tar file"):
        unpack(archive, tmp_path / "out")
