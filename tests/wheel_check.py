"""Install into an empty environment outside the checkout, and run the main job from there.

python -m tests.wheel_check [--git] [--train] [--python PATH]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import ROOT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install from the git URL, not a wheel")
    parser.add_argument("--train", action="store_true", help="with the `train` extra")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            return subprocess.check_output(command, cwd=folder, text=True)

        source = f"git+file://localhost{ROOT}"  # older pips want a host
        if not options.git:
            run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
            source = next(Path(folder).glob("*.whl")).as_uri()
        run(options.python, "-m", "venv", "env")
        pins = [
            "--constraint",
            ROOT / "requirements-dev.txt",
        ] * options.train  # a CPU build of torch
        wanted = f"latentwatch{'[train]' * options.train} @ {source}"
        run("env/bin/pip", "install", "--quiet", wanted, *pins)
        assert ("torch" in run("env/bin/pip", "list")) == options.train
        printed = run("env/bin/latentwatch", "demo", "--seconds", "1")
        assert ("the true size is 2" in printed) == options.train
        assert printed.count("anomaly closed") == 3, printed
    print("The installed package runs the demo.")


if __name__ == "__main__":
    main()
