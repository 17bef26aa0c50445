import os
import signal
import socket
import stat

import pytest
import redis

from latentwatch_service.storage.private_redis import free_port
from tests.records import FAULTY
from tests.rig import PUMPS, Service, run, wait_for


def connect(folder):
    return redis.Redis.from_url((folder / "redis-url").read_text().strip(), decode_responses=True)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_is_closed_durable_restarted_and_never_outlives_the_service(tmp_path):
    with Service(None, "--data-dir", tmp_path) as service, connect(tmp_path) as client:
        settings = client.config_get("*")
        port = int(settings["port"])
        wanted = {"appendfsync": "always", "maxmemory-policy": "noeviction", "bind": "127.0.0.1"}
        assert wanted.items() <= settings.items()
        with (
            redis.Redis("127.0.0.1", port, retry=None) as stranger,
            pytest.raises(redis.AuthenticationError),
        ):
            stranger.ping()
        for file in ("redis-url", "admin-token"):
            assert stat.S_IMODE((tmp_path / file).stat().st_mode) == 0o600
        assert settings["requirepass"] not in service.log
        assert (tmp_path / "admin-token").read_text().strip() not in service.log

        service.client.send(FAULTY)
        os.kill(client.info()["process_id"], signal.SIGKILL)
        assert service.drained()["anomalies"] == 1

        service.stop(signal.SIGKILL)
        wait_for(lambda: not is_listening(port))


def test_a_clean_stop_exits_0_and_keeps_the_port_the_token_and_the_threshold(tmp_path):
    for value in (["4.5"], []):
        with Service(None, "--data-dir", tmp_path) as service:
            result = run("threshold", *value, "--port", service.port, "--data-dir", tmp_path)
            assert result.stdout == "4.5\n"
            assert service.stop(signal.SIGINT) == 0
            assert "Traceback" not in service.log


def test_two_services_cannot_share_a_data_folder(tmp_path):
    with Service(None, "--data-dir", tmp_path) as first:
        second = run("serve", PUMPS, "--port", free_port(), "--data-dir", tmp_path)
        assert (second.returncode, "another --data-dir" in second.stderr) == (2, True)
        assert first.http.get("/readyz").status_code == 200
