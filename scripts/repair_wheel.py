"""Makes a wheel portable, and puts the torch that it needs into its name.

python scripts/repair_wheel.py WHEEL FOLDER
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# `import torch` has loaded these. A second OpenMP would bring a second pool of threads.
LEFT_OUT = ("libtorch", "libc10", "libgomp", "libomp")


def pinned_torch(wheel: Path) -> str:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        (minor,) = re.findall(r"Requires-Dist: torch==(\d+\.\d+)", archive.read(name).decode())
    return minor


def repair_command() -> list[str]:
    if sys.platform == "darwin":
        excluded = [f"--exclude={name}" for name in LEFT_OUT]
        return ["delocate-wheel", "--ignore-missing-dependencies", *excluded]
    return ["auditwheel", "repair", *(f"--exclude={name}*" for name in LEFT_OUT)]


def main(wheel: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*repair_command(), "-w", scratch, wheel], check=True)
        (repaired,) = Path(scratch).iterdir()
        # A build tag starts with a digit. Unlike a local version, indexes accept it.
        tag = f"--build=1torch{pinned_torch(repaired)}"
        subprocess.run(
            [sys.executable, "-m", "wheel", "tags", tag, "--remove", repaired], check=True
        )
        (tagged,) = Path(scratch).iterdir()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / tagged.name).write_bytes(tagged.read_bytes())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
