import os

import pytest

from tests.connectors.plant import MOSQUITTO, Mosquitto, RecordingService


@pytest.fixture
def mosquitto(tmp_path):
    """Starts a broker with the given settings."""
    if not MOSQUITTO and not os.environ.get("CI"):
        pytest.skip("mosquitto is not installed")
    return lambda *settings: Mosquitto(tmp_path, *settings)


@pytest.fixture
def broker(mosquitto):
    with mosquitto("max_queued_messages 100000") as broker:
        yield broker


@pytest.fixture
def recorder():
    with RecordingService(period=0.2) as service:
        yield service.start()
