"""Which PyTorch this is. Two releases gave a backend in Python more to work with.

2.14  it can subclass Backend, and be reached from the dispatcher (before: _placeholder.py)
2.16  its Work keeps its methods on the way through C++ (before: _group_methods.py), and DDP
      can call its allocate_tensor
"""

import torch

from gradbus.errors import UnsupportedError

VERSION = tuple(int(number) for number in torch.__version__.split(".")[:2])

if VERSION < (2, 8):
    raise UnsupportedError(
        f"the gradbus backend needs PyTorch 2.8 or later, and this is {torch.__version__}"
    )
