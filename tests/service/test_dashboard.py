import re

import polars as pl
import pytest
from playwright.sync_api import expect

from latentwatch.simulator import Fault, simulate
from tests.rig import ADMIN_TOKEN, Service, wait_for

HOSTILE = "<img src=x onerror=alert(1)>" + "W" * 150


@pytest.fixture(scope="module")
def watched(redis):
    faults = [
        Fault("worn bearing", "pump-1", 200, 300),
        Fault("blocked cooling fan", "pump-2", 50, 100),
    ]
    with Service(redis, "--api-token", "api", name="watched") as service:
        service.client.send(
            simulate(300, faults=faults).with_columns(pl.col("asset").replace("pump-1", HOSTILE))
        )
        wait_for(lambda: service.status()["drift"])
        yield service


@pytest.fixture
def dashboard(page, watched):
    page.goto(watched.url)
    for token in ("wrong", "api"):
        expect(page.locator("#token-question")).to_contain_text(
            "API token" if token == "wrong" else "not it"
        )
        page.get_by_label("API token").fill(token)
        page.keyboard.press("Enter")
    expect(page.locator("#figures")).to_contain_text("1,200")
    return page


def test_it_shows_scores_incidents_and_hostile_names_as_text(dashboard):
    expect(dashboard.locator("#open summary")).to_contain_text(f"{HOSTILE}: vibration")
    expect(dashboard.locator("#open table")).to_contain_text("Expected")
    expect(dashboard.locator("#closed summary")).to_contain_text("pump-2: temperature")
    expect(dashboard.locator("#most")).to_contain_text(HOSTILE)
    expect(dashboard.locator("#figures")).to_contain_text("CPU")
    expect(dashboard.locator("#scores path")).to_have_count(4)
    dashboard.get_by_label("Asset", exact=False).first.select_option("=pump-3")
    expect(dashboard.locator("#scores path")).to_have_count(1)
    assert dashboard.locator("img").count() == 0


def test_a_dragged_threshold_is_previewed_and_applied_by_keyboard_with_the_admin_token(
    dashboard, watched, model
):
    def previewed():
        return int(
            re.search(r"about ([\d,]+)", dashboard.locator("#preview").inner_text())[1].replace(
                ",", ""
            )
        )

    assert previewed() == pytest.approx(watched.status()["anomalies"], abs=3)
    dashboard.locator("#histogram").click(position={"x": 46, "y": 50})
    assert (previewed(), watched.client.threshold()) == (1200, model.threshold)
    dashboard.locator("#slider").focus()
    for key in ("End", "Tab", "Tab", "Enter"):
        dashboard.keyboard.press(key)
    assert previewed() == 0
    dashboard.get_by_label("admin token").fill(ADMIN_TOKEN)
    dashboard.keyboard.press("Enter")
    expect(dashboard.locator("#apply")).to_be_disabled()
    assert watched.client.threshold() == float(dashboard.locator("#value").input_value()) > 10


def test_it_fits_a_phone_and_follows_the_dark_scheme(dashboard):
    dashboard.set_viewport_size({"width": 360, "height": 700})
    dashboard.emulate_media(color_scheme="dark")
    assert dashboard.evaluate("document.documentElement.scrollWidth") == 360
    expect(dashboard.locator("body")).to_have_css("background-color", "rgb(18, 22, 27)")
