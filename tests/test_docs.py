"""The examples in the docs, run in order in one folder, as a reader would."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fleet import session_log
from tests.rig import ROOT, Service, wait_for

PAGES = [
    "docs/tutorial.md",
    "README.md",
    "docs/training.md",
    "docs/senders.md",
    "docs/day-to-day.md",
    "docs/feeds.md",
]
QUICK = """
latentwatch() { if [ "$1" = train ]; then set -- "$@" --steps 60; fi; command latentwatch "$@"; }
curl() { command curl --silent --show-error --fail-with-body "$@"; }
"""


def test_the_examples_run(tmp_path):
    session_log(20, 10, 1)[0].rename({"asset": "vehicle"}).write_csv(tmp_path / "log.csv")
    folder, service, done = tmp_path / ".local/share/latentwatch", None, set()
    env = os.environ | {"LATENTWATCH_DATA_DIR": str(folder)}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with ExitStack() as stack:
        for page in PAGES:
            for kind, code in re.findall(
                r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S
            ):
                if service:
                    code = code.replace(":8000", f":{service.port}").replace("~", str(tmp_path))
                    wait_for(
                        lambda s=service: s.drained()["drift"] or not s.status()["records_scored"]
                    )
                if kind == "python":
                    code = code.replace("0.001)", "0.001, steps=60)")
                    code = code.replace('") as client', f'", data_dir={str(folder)!r}) as client')
                    commands = [[sys.executable, "-c", code]]
                else:
                    lines = re.findall(r"(?m)^(?:latentwatch|curl)(?:.*\n  )*.*", code)
                    lines = [x for x in lines if x.partition("  #")[0].strip() not in done]
                    done |= {x.partition("  #")[0].strip() for x in lines if "-o " in x}
                    commands = [["bash", "-ec", QUICK + line] for line in lines]
                for command in commands:
                    if "latentwatch serve" not in command[-1]:
                        result = subprocess.run(
                            command, cwd=tmp_path, env=env, capture_output=True, text=True
                        )
                        assert result.returncode == 0, f"{page}: {command[-1]}\n{result.stderr}"
                    elif not service:
                        options = "--data-dir", folder
                        service = stack.enter_context(
                            Service(None, *options, model=tmp_path / "pumps.onnx")
                        )
                        env["LATENTWATCH_HTTP_PORT"] = str(service.port)
        assert service.status()["anomalies"] > 0


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}" in target.read_text().lower(), (
                page,
                anchor,
            )
