"""`python -m fxq_binding` builds fxq's binding for the torch of this environment."""

import argparse
import subprocess
import sys

from fxq_binding.compiler import BuildError
from fxq_binding.loader import build, existing
from fxq_binding.torches import Torch


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m fxq_binding",
        description="Builds fxq's binding for this environment's torch, if it needs one.",
        epilog="It reads CXX, CXXFLAGS, LDFLAGS and MAX_JOBS, and writes to FXQ_CACHE, or else "
        "to ~/.cache/fxq.",
    ).parse_args()
    torch = Torch.running()
    try:
        existing(torch)
    except ImportError:
        try:
            print(f"Wrote {build(torch, again=True)}")
        except (BuildError, ImportError) as error:
            sys.exit(f"error: fxq could not be built for torch {torch.version}.\n{error}")
    # fxq's Python can be out of step with a new torch too.
    if subprocess.run([sys.executable, "-P", "-c", "import fxq"]).returncode:
        sys.exit(f"error: this fxq does not work with torch {torch.version}. Look for a newer one.")
    print(f"fxq is ready for torch {torch.version}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
