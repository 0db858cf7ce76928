"""From captured graphs to int8 ones. `pipeline.py` lists the passes in order."""
