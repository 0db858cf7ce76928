"""`python -m fxq_binding` builds fxq's binding for the torch of this environment."""

import argparse
import subprocess
import sys

from fxq_binding.compiler import BuildError
from fxq_binding.loader import build, existing
from fxq_binding.torches import KNOWN, Torch


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m fxq_binding",
        description="Builds fxq's binding for this environment's torch, if it needs one.",
        epilog="It reads CXX, CXXFLAGS, LDFLAGS and MAX_JOBS, and writes to FXQ_CACHE, or else "
        "to ~/.cache/fxq.",
    ).parse_args()
    torch = Torch.running()
    way_out = (
        f"Install torch {KNOWN[0]} to {KNOWN[-1]}{'' if torch.is_too_old else ', or a newer fxq'}."
    )
    try:
        existing(torch)
    except ImportError:
        try:
            print(f"Wrote {build(torch, again=True)}")
        except (BuildError, ImportError) as error:
            sys.exit(f"{error}\nerror: fxq could not be built for torch {torch.version}. {way_out}")
    # fxq's Python can be out of step with a new torch too.
    if subprocess.run([sys.executable, "-P", "-c", "import fxq"]).returncode:
        sys.exit(f"error: this fxq does not work with torch {torch.version}. {way_out}")
    print(f"fxq is ready for torch {torch.version}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
