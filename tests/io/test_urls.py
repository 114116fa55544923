"""URLs, served on loopback by moto's S3 server and by the standard library's HTTP server."""

import logging
import pickle
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import s3fs
import uproot
from moto.server import DomainDispatcherApplication, create_backend_app
from numpy.testing import assert_array_equal
from werkzeug.serving import make_server

from streamsvm import StreamSVR, diagnostics, open_source

SECRET = "dummy/secret+value"
FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (200, 3)), columns=["a", "b", "y"])


class DroppingApplication:
    """Closes the connection halfway through the next `drop_count` downloads of rows."""

    def __init__(self):
        self._application, self.drop_count = DomainDispatcherApplication(create_backend_app), 0

    def __call__(self, environment, start_response):
        body = b"".join(self._application(environment, start_response))
        has_rows = environment["PATH_INFO"].endswith((".csv", ".parquet", "/c/0"))
        if self.drop_count and environment["REQUEST_METHOD"] == "GET" and has_rows:
            self.drop_count -= 1
            return [body[: len(body) // 2]]
        return [body]


def serve_in_thread(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    FRAME.to_parquet(directory / "rows.parquet", row_group_size=30)
    FRAME.to_csv(directory / "rows.csv", index=False)
    FRAME.to_csv(directory / "rows.csv.gz", index=False)
    FRAME.to_xarray().to_zarr(directory / "rows.zarr", consolidated=False)
    FRAME.assign(half=FRAME.index // 100).to_parquet(directory / "parts", partition_cols=["half"], index=False)
    np.save(directory / "rows.npy", FRAME)
    with uproot.recreate(directory / "rows.root") as file:
        file["events"] = dict(FRAME.items())
    return directory


@pytest.fixture(scope="module")
def application():
    return DroppingApplication()


@pytest.fixture(scope="module")
def options(application, directory):
    """The storage options of the server. Without them, too, a client has no other host to contact."""
    server = make_server("127.0.0.1", 0, application, threaded=True)
    endpoint = f"http://{serve_in_thread(server)}"
    with pytest.MonkeyPatch.context() as patch:
        variables = {"EC2_METADATA_DISABLED": "true", "ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}
        for name, value in (variables | {"ACCESS_KEY_ID": "ambient", "SECRET_ACCESS_KEY": "ambient"}).items():
            patch.setenv(f"AWS_{name}", value)
        options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": endpoint}
        file_system = s3fs.S3FileSystem(**options)
        file_system.mkdir("bucket")
        file_system.put(f"{directory}/", "bucket/", recursive=True)
        yield options
    server.shutdown()


@pytest.fixture(scope="module")
def http_host(directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        yield serve_in_thread(server)
        server.shutdown()


@pytest.mark.parametrize(
    "name", ["rows.parquet", "rows.csv.gz", "rows.zarr", "rows.root", "parts", "parts/*/*.parquet"]
)
def test_s3_gives_the_rows_of_the_file(name, options, read_matrix):
    source = open_source(f"s3://bucket/{name}", storage_options=options)
    expected = FRAME[["a", "b"]].assign(**{"half": FRAME.index // 100} if "parts" in name else {})
    assert_array_equal(read_matrix(source, start=45), expected[45:])
    assert_array_equal(source.read_y(), FRAME["y"])


def test_row_groups_larger_than_the_buffer_are_streamed(options, read_matrix, monkeypatch):
    monkeypatch.setattr("streamsvm.io.parquet._REMOTE_BUFFER_BYTES", 300)
    monkeypatch.setattr("streamsvm.io.locations._MAX_SINGLE_REQUEST_BYTES", 0)
    source = open_source("s3://bucket/rows.parquet", storage_options=options)
    assert_array_equal(read_matrix(source, start=170), FRAME[["a", "b"]][170:])


def test_http_and_file_urls(http_host, directory):
    for url in f"http://{http_host}/rows.parquet", f"http://{http_host}/rows.csv", (directory / "rows.csv").as_uri():
        assert_array_equal(open_source(url).read_y(), FRAME["y"])
    with pytest.raises(ValueError, match="only from a local file"):
        open_source(f"http://{http_host}/rows.npy")


def test_workers_read_a_url_only_if_its_pickle_holds_no_credentials(options):
    source = open_source("s3://bucket/rows.parquet", storage_options={"endpoint_url": options["endpoint_url"]})
    assert source.is_readable_by_workers
    assert_array_equal(pickle.loads(pickle.dumps(source)).read_y(), FRAME["y"])
    assert not open_source("s3://bucket/rows.parquet", storage_options=options).is_readable_by_workers


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv", "rows.zarr"])
def test_dropped_connection_is_retried_or_reported(name, options, application, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 2)
    read_target = partial(open_source, f"s3://bucket/{name}", storage_options=options)
    application.drop_count = 1
    assert_array_equal(read_target().read_y(), FRAME["y"])
    assert application.drop_count == 0
    application.drop_count = 1000
    try:
        with pytest.raises(OSError, match=f"s3://bucket/{name} cannot be read"):
            read_target().read_y()
    finally:
        application.drop_count = 0


def test_short_read_is_not_the_end_of_the_file(options, monkeypatch):
    monkeypatch.setattr(s3fs.S3File, "_fetch_range", lambda file, start, end: b"a,b,y\n1,2,3\n")
    with pytest.raises(OSError, match="gave 12 of"):
        open_source("s3://bucket/rows.csv", storage_options=options)


def test_credentials_reach_no_model_log_checkpoint_or_report(options, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, "streamsvm")
    source = open_source(f"s3://dummy-key:{SECRET}@bucket/rows.parquet", storage_options=options)
    model = StreamSVR(n_jobs=1, effort="fast", verbose=True, work_dir=tmp_path / "work").fit(source)
    model.save(tmp_path / "model.h5")
    diagnostics.write_report(model, tmp_path / "report.html", source)
    texts = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    texts += [pickle.dumps(model), f"{source!r}{source.parts}{caplog.text}{capfd.readouterr()}".encode()]
    assert source.name == "s3://bucket/rows.parquet"
    assert not any(secret in text for text in texts for secret in (SECRET.encode(), b"dummy-key"))


@pytest.mark.parametrize("url", ["http://user:{0}@{1}/absent.csv", "http://{1}/absent.csv?token={0}"])
def test_errors_do_not_quote_credentials(url, http_host):
    password = "-".join(["hidden", "word"])
    with pytest.raises(FileNotFoundError, match=rf"http://{http_host}/absent\.csv cannot be read") as raised:
        open_source(url.format(password, http_host))
    assert password not in "".join(traceback.format_exception(raised.value))
