"""Which server the private Redis runs, and which folders it opens."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis

from latentwatch import LatentwatchError
from latentwatch_service.storage import private_redis as private
from tests.records import FAULTY
from tests.rig import Service, wait_for

VALKEY, REDIS_7 = ("valkey-server", ">=8,<10"), ("redis-server", "7.0.*")
REDIS_8 = ("redis-server", "8.*")
BYTES = bytes(range(256))


@contextmanager
def opened(folder, package, monkeypatch):
    """The private Redis, with that package's server alone on PATH."""
    tools = folder / f"bin-{package[0]}-{package[1][0]}"
    if not tools.exists():
        tools.mkdir()
        (tools / package[0]).symlink_to(private.fetch_server(*package))
        (tools / "sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(tools))
    with private.private_redis(folder) as url, redis.Redis.from_url(url, protocol=2) as client:
        yield client


def fill(client):
    """The same keys twice: once into the base file, and once into the log after it."""
    write(client, "base")
    client.bgrewriteaof()
    wait_for(lambda: not client.info("persistence")["aof_rewrite_in_progress"])
    write(client, "log")


def write(client, name):
    for number in range(1, 6):
        client.xadd(name, {"body": BYTES}, f"{number}-0", maxlen=1000)
    client.xgroup_create(name, "pager", "0")
    client.xreadgroup("pager", "one", {name: ">"}, 3)
    client.xack(name, "pager", "1-0")
    client.xtrim(name, minid="2-0", approximate=False)
    client.eval("redis.call('HSET', KEYS[1], 'model', ARGV[1])", 1, f"{name}:hash", BYTES)
    client.zadd(f"{name}:sorted", {"a": 1.5})
    client.set(f"{name}:key", "receipt", ex=600)


def content(client):
    return [
        (
            client.xrange(name),
            (client.xinfo_groups(name)[0]["last-delivered-id"], client.xpending(name, "pager")),
            (client.hgetall(f"{name}:hash"), client.zscore(f"{name}:sorted", "a")),
            (client.get(f"{name}:key"), client.ttl(f"{name}:key") > 0),
        )
        for name in ("base", "log")
    ]


@pytest.mark.parametrize("first", [VALKEY, REDIS_8], ids=["Valkey 9", "Redis 8"])
@pytest.mark.parametrize("has_snapshot", [False, True], ids=["new", "of the last release"])
def test_a_folder_opens_whole_after_an_older_server_is_installed(
    first, has_snapshot, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        if has_snapshot:
            patch.setattr(private, "SETTINGS", private.SETTINGS + "aof-use-rdb-preamble yes\n")
        with opened(tmp_path, first, patch) as client:
            fill(client)
            written = content(client)
    if has_snapshot:  # a server that can read it runs once more, and rewrites it
        with opened(tmp_path, REDIS_7, monkeypatch) as client:
            assert content(client) == written
            wait_for(lambda: not client.info("persistence")["aof_rewrite_in_progress"])
    with opened(tmp_path, REDIS_7, monkeypatch) as client:
        assert client.info()["redis_version"].startswith("7.0.")
        assert content(client) == written


def test_redis_6_on_path_is_passed_over(tmp_path, monkeypatch):
    old, valkey = tmp_path / "redis-server", Path(private.fetch_server(*VALKEY))
    old.write_text("#!/bin/sh\necho Redis server v=6.2.6 sha=00000000:0 malloc=libc bits=64\n")
    old.chmod(0o755)
    for path in (str(tmp_path), f"{tmp_path}:{valkey.parent}"):
        monkeypatch.setenv("PATH", path)
        assert Path(private.find_server()).parent == valkey.parent


@contextmanager
def fetching_through_a_mute_proxy(folder, seconds):
    code = f"""if True:
        import signal
        from latentwatch_service.storage import private_redis, redis_binaries
        signal.signal(signal.SIGINT, signal.default_int_handler)
        redis_binaries.INDEX_SECONDS = {seconds}
        private_redis.find_server()"""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(30)
        env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}"}
        env |= {"PATH": str(folder), "XDG_CACHE_HOME": str(folder), "HOME": str(folder)}
        command = [sys.executable, "-c", code]
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                with proxy.accept()[0] as connection:
                    yield process
                    connection.settimeout(30)
                    while connection.recv(4096):  # until no process holds the other end
                        pass
            finally:
                process.kill()


def test_a_fetch_through_a_proxy_that_never_answers_times_out(tmp_path):
    with fetching_through_a_mute_proxy(tmp_path, 2) as process:
        assert "it timed out); check the network" in process.communicate(timeout=30)[1]


def test_ctrl_c_ends_a_fetch(tmp_path):
    with fetching_through_a_mute_proxy(tmp_path, 300) as process:
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]


def last_file(folder):
    return max((folder / "redis" / "appendonlydir").glob("*.incr.aof"))


@pytest.mark.parametrize("torn", [b"", b"*", b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$9\r\na"])
@pytest.mark.parametrize("package", [VALKEY, REDIS_7], ids=["Valkey 9", "Redis 7"])
def test_a_zero_filled_tail_is_cut_and_all_before_it_is_kept(package, torn, tmp_path, monkeypatch):
    with opened(tmp_path, package, monkeypatch) as client:
        client.set("key", bytes(100))
    damaged = last_file(tmp_path).read_bytes() + torn + bytes(4096)
    last_file(tmp_path).write_bytes(damaged)
    with opened(tmp_path, package, monkeypatch) as client:
        assert client.get("key") == bytes(100)
    assert [x.read_bytes() for x in (tmp_path / "redis").glob("*.damaged-*")] == [damaged]


def test_a_repair_is_a_problem_in_status(tmp_path):
    with Service(None, "--data-dir", tmp_path) as service:
        service.client.send(FAULTY)
        service.stop()
    with last_file(tmp_path).open("ab") as file:
        file.write(bytes(4096))
    with Service(None, "--data-dir", tmp_path) as service:
        assert service.drained()["anomalies"] == 1
        [kept] = (tmp_path / "redis").glob("*.damaged-*")
        message = wait_for(lambda: service.problems().get("redis_repaired"))
        assert message.startswith("4,096 damaged bytes")
        assert str(kept) in message


def test_damage_before_the_tail_stops_the_start_with_the_cause(tmp_path, monkeypatch):
    with opened(tmp_path, VALKEY, monkeypatch) as client:
        client.set("key", "value")
    damaged = bytes(8) + last_file(tmp_path).read_bytes()
    last_file(tmp_path).write_bytes(damaged)
    with pytest.raises(LatentwatchError, match="check-aof"), opened(tmp_path, VALKEY, monkeypatch):
        pass
    assert last_file(tmp_path).read_bytes() == damaged
