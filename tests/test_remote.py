import os
from contextlib import suppress

import boto3
import pytest
from moto.server import ThreadedMotoServer
from samples import assert_same_weights, colour_folders, global_batches, listing, train
from servers import FileServer

import maekit
from maekit import MaekitError
from maekit.data.shards import location
from maekit.data.shards.cache import CachedCopy


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("remote")
    return maekit.shard(data=colour_folders(root / "images", 32), out=root / "shards", shard_size=6, workers=1)


@pytest.fixture
def small_cache(shards, tmp_path, monkeypatch):
    """A quarter of the data, in GB. Fails the test if the cache ever holds more."""
    monkeypatch.setenv("MAEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(location, "_FIRST_PAUSE_SECONDS", 0.001)
    limit, fetch, sizes = sum(tar.stat().st_size for tar in shards.glob("*.tar")) / 4, CachedCopy.fetch, [0]

    def watched(self):
        path = fetch(self)
        with suppress(FileNotFoundError):
            sizes.append(sum(file.stat().st_size for file in path.parent.glob("*.tar")))
        return path

    monkeypatch.setattr(CachedCopy, "fetch", watched)
    yield limit / 1e9
    assert max(sizes) <= limit


def test_http_gives_the_batches_and_weights_of_the_disk_through_faults(shards, small_cache, tmp_path):
    with FileServer(shards, ["drop", 503, "short", None, "corrupt"]) as server:
        assert global_batches(server.url, 8, 24, cache_gb=small_cache) == global_batches(shards, 8, 24)
        assert not server.faults
        assert len(server.downloads) < 2 * 2 * 16
        server.faults = [None, "drop", 503]
        remote = train("mae", server.url, tmp_path / "remote", steps=14, workers=2, source={"cache_gb": small_cache})
    assert_same_weights(remote.path, train("mae", shards, tmp_path / "local", steps=14).path)


def test_s3_gives_the_batches_and_weights_of_the_disk_through_faults(shards, small_cache, tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    application, faults = server._server.app, []

    def with_faults(environ, start_response):
        fault = (
            faults.pop() if faults and environ["REQUEST_METHOD"] == "GET" and ".tar" in environ["PATH_INFO"] else None
        )
        if fault == 503:
            start_response("503 Slow Down", [("Content-Length", "0")])
            return []
        body = b"".join(application(environ, start_response))
        return [body[: len(body) // 2] if fault else body]

    server._server.app = with_faults
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        client.create_bucket(Bucket="bucket")
        for file in shards.rglob("*.*"):
            client.put_object(Bucket="bucket", Key=f"set/{file.relative_to(shards)}", Body=file.read_bytes())
        faults += ["drop", 503]
        assert global_batches("s3://bucket/set", 8, 24, cache_gb=small_cache) == global_batches(shards, 8, 24)
        assert not faults
        remote = train("mae", "s3://bucket/set", tmp_path / "remote", workers=1, source={"cache_gb": small_cache})
        client.delete_object(Bucket="bucket", Key="set/_info.json")
        for source in ("s3://bucket/set", "s3://bucket/set/*.tar"):
            assert listing(source, cache_gb=small_cache) == listing(shards)
    finally:
        server.stop()
    assert_same_weights(remote.path, train("mae", shards, tmp_path / "local").path)


def test_hf_urls(shards, hub):
    files = {tar.name: tar.read_bytes() for tar in sorted(shards.glob("*.tar"))[:2]}
    hub.repositories["me/shards"] = {"private": True, "files": files}
    assert listing("hf://datasets/me/shards/*.tar") == listing(shards / "train-00000{0,1}.tar")


def test_no_credential_is_written_or_shown(shards, small_cache, tmp_path, capsys):
    with FileServer(shards) as server:
        url = server.url.replace("://", "://me:SECRET@") + "/train-{000000..000003}.tar?signature=SECRET"
        run = train("mae", url, tmp_path / "run", source={"cache_gb": small_cache})
        server.faults = [503] * 99
        with pytest.raises(MaekitError, match="train-000009.tar in 7 tries: HTTP 503") as failure:
            listing(url.replace("{000000..000003}", "000009"), cache_gb=small_cache)
    assert "SECRET" not in "".join(capsys.readouterr()) + str(failure.value)
    assert not any(b"SECRET" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


def test_what_cannot_work_is_refused_before_training(shards, small_cache):
    with FileServer(shards) as server:
        with pytest.raises(MaekitError, match="train-000016.tar is missing"):
            listing(server.url + "/train-{000015..000016}.tar")
        with pytest.raises(MaekitError, match="--source.cache_gb"):
            global_batches(server.url, 8, 1, cache_gb=small_cache / 100)
    with pytest.raises(MaekitError, match="does not exist"):
        listing("pipe:cat x.tar")
    with pytest.raises(MaekitError, match="URLs are read"):
        listing("simplecache::file:///x.tar")
