"""Finds, loads and builds fxq's binding: the C++ that is compiled against one torch.

libtorch has no stable ABI, so a wheel holds a binding for each minor version of torch, and the
sources for any other. This package stands beside `fxq` so that `python -m fxq_binding` can run
where `import fxq` cannot. Nothing in it is public but that command.
"""
