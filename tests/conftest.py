import os
import secrets
import shutil

import pytest
from hypothesis import settings

from latentwatch import Model
from tests.rig import PUMPS, ROOT, RedisServer, Service

# Test processes run side by side, and torch's threads spin when they must share cores.
os.environ["OMP_NUM_THREADS"] = "1"
for variable in [name for name in os.environ if name.startswith("LATENTWATCH_")]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the long files first, so that no process is left to finish one alone."""
    long = ("tests/test_docs.py", "tests/training", "tests/cli", "tests/service")
    items.sort(key=lambda item: [*map(item.nodeid.startswith, long), True].index(True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session")
def model():
    return Model.load(PUMPS, "cpu")


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def redis():
    with RedisServer('save ""') as server:
        yield server


@pytest.fixture
def name():
    """A detector whose keys no other test has touched."""
    return f"d{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def shared_service(redis):
    with Service(redis, name="shared") as service:
        yield service


@pytest.fixture
def service(shared_service, redis, model):
    """One process for many tests: each starts with the model's threshold, no output, no history."""
    for asset in ("", *(f"pump-{number}" for number in range(1, 5))):
        shared_service.client.reset_asset(asset)
    shared_service.drained()
    redis.client.delete(shared_service.key("anomalies"), shared_service.key("dead-letters"))
    shared_service.client.set_threshold(false_alarm_rate=model.manifest.false_alarm_rate)
    return shared_service


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def page(chromium):
    """A tab that reaches nothing beyond this machine, and fails the test if a page tries to."""
    faults = []

    def outside(url):
        return not url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:"))

    context = chromium.new_context(viewport={"width": 1200, "height": 900})
    context.route(outside, lambda route: (faults.append(route.request.url), route.abort()))
    tab = context.new_page()
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield tab
    context.close()
    assert not faults
