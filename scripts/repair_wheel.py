"""Makes a wheel portable, and leaves out the libraries that torch brings.

python scripts/repair_wheel.py WHEEL FOLDER
"""

import subprocess
import sys

# `import torch` has loaded these. A second OpenMP would bring a second pool of threads.
LEFT_OUT = ("libtorch", "libc10", "libgomp", "libomp")


def repair_command() -> list[str]:
    if sys.platform == "darwin":
        # delocate looks for a library before it asks whether that is excluded.
        excluded = [f"--exclude={name}" for name in LEFT_OUT]
        return ["delocate-wheel", "--ignore-missing-dependencies", *excluded]
    return ["auditwheel", "repair", *(f"--exclude={name}*" for name in LEFT_OUT)]


if __name__ == "__main__":
    wheel, folder = sys.argv[1:]
    subprocess.run([*repair_command(), "-w", folder, wheel], check=True)
