"""Runs a module's Python as one native call: records it once on proxies, and then replays it."""

from fxq.executor import stand_ins as stand_ins  # which registers them
