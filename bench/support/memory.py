"""This process's resident memory in bytes, as Linux counts it."""

from pathlib import Path


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) * 1024


def resident() -> int:
    return _status("VmRSS:")


def peak() -> int:
    return _status("VmHWM:")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
