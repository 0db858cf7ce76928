"""Measurements of fxq beside its peers. Run `python -m bench --help`."""
