"""The data folder that a service shares with commands on the same machine."""

import ipaddress
from pathlib import Path

import platformdirs

ADMIN_TOKEN, REDIS_URL = "admin-token", "redis-url"  # files in the data folder


def data_folder(chosen: str | Path | None = None) -> Path:
    return Path(chosen).absolute() if chosen else platformdirs.user_data_path("latentwatch")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
