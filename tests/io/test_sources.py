import io
import shutil
import tarfile
import threading
import zipfile
from compression import bz2, gzip, lzma, zstd
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pandas as pd
import pytest

import exprmix as em
from exprmix._core.messages import InputError

TABLE = b"gene,a,b\ng1,1,2\ng2,3,4\n"


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_matrix_directory_is_read_from_archive(assert_counts, tmp_path, counts, write_mtx, archive_format):
    write_mtx(tmp_path / "in/hg19", counts)
    assert_counts(em.read(shutil.make_archive(tmp_path / "all", archive_format, tmp_path / "in")), counts)


@pytest.mark.parametrize(("ending", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_corrupt_or_truncated_compressed_file_is_rejected(assert_counts, tmp_path, counts, ending, codec):
    with codec.open(path := tmp_path / f"a.csv.{ending}", "wt") as file:
        file.write(pd.DataFrame(counts.T).to_csv())
    assert_counts(em.read(path), counts)
    original = path.read_bytes()
    for content in (original[:-30], original[:20] + bytes(range(200)) + original[220:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"a.csv.{ending}: .*damaged"):
            em.read(path)


def test_zstd_with_long_window_is_read(assert_counts, tmp_path):
    with zstd.open(tmp_path / "a.csv.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(TABLE)
    assert_counts(em.read(tmp_path / "a.csv.zst"), [[1, 3], [2, 4]])


@pytest.mark.parametrize(("offset", "value", "cause"), [(10, 9, "Deflate64"), (8, 1, "encrypted")])
def test_unsupported_zip_is_not_reported_as_corrupt(tmp_path, offset, value, cause):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", TABLE)
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value  # the directory's method, or its flags
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"zip: the [^(]*{cause}.*Unpack it first"):
        em.read(path)


def test_tar_member_outside_directory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../a.csv"), io.BytesIO())
    with pytest.raises(InputError, match="outside"):
        em.read(tmp_path / "a.tar")
    assert not (tmp_path / "a.csv").exists()


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_exceeding_free_space_is_rejected(tmp_path, counts, write_mtx, monkeypatch, archive_format):
    path = shutil.make_archive(tmp_path / "all", archive_format, write_mtx(tmp_path / "in", counts))
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="TMPDIR"):
        em.read(path)


@pytest.fixture
def serve_file(monkeypatch):
    """Yield a function that registers a response, with exactly the given headers, and returns its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    responses = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = responses.get(unquote(self.path), (404, "", b""))
            self.wfile.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n".encode() + body)

    def register_response(name, body, status=200, headers="Content-Length: {size}\r\n"):
        responses[f"/{unquote(name)}"] = status, headers.format(size=len(body)), body
        return f"http://127.0.0.1:{server.server_port}/{name}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield register_response
        server.shutdown()


def test_complete_downloads_are_read(assert_counts, serve_file, tenx_h5, counts):
    for url in [
        serve_file("a table.csv.gz?raw=1", gzip.compress(TABLE), headers=""),
        serve_file("données/表%20a.csv?à=é", TABLE),
        serve_file("chunks.csv", b"17\r\n" + TABLE + b"\r\n0\r\n\r\n", headers="Transfer-Encoding: chunked\r\n"),
        serve_file("range.csv", TABLE, 206, "Content-Range: bytes 0-22/23\r\n"),
    ]:
        assert_counts(em.read(url), [[1, 3], [2, 4]])
    assert_counts(em.read(serve_file("sample.h5", tenx_h5.read_bytes(), headers="")), counts[:, :55])


@pytest.mark.parametrize(
    ("body", "status", "headers", "cause"),
    [
        (b"", 404, "", "404"),
        (TABLE, 200, "Content-Length: 100\r\n", "77 bytes short"),
        (TABLE, 206, "Content-Length: 23\r\nContent-Range: bytes 0-22/100\r\n", "only part"),
        (TABLE, 206, "Content-Length: 23\r\n", "only part"),
        (TABLE, 200, "", "may be cut short"),
        (b"17\r\n" + TABLE + b"\r\n", 200, "Transfer-Encoding: chunked\r\n", "download failed"),
        (gzip.compress(TABLE, mtime=0)[:-8], 200, "", "cut short"),
    ],
)
def test_partial_download_is_rejected(serve_file, body, status, headers, cause):
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        em.read(serve_file("a.csv", body, status, headers))
