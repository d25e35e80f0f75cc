"""How much memory a proof may plan for."""

import math

import torch
from torch import Tensor

MOST_VALUES = 2e8  # that a trial should hold at once on a CPU. With its copies, that is 4 GB.
_BYTES_A_VALUE = 40  # on a GPU: twice as many, since its allocator cannot page
sharers = 1  # processes that work on this one's GPU


def most_values(like: Tensor) -> float:
    """Return the values that a trial may hold on this tensor's device."""
    if not like.is_cuda:
        return MOST_VALUES
    free, total = torch.cuda.mem_get_info(like.device)
    free += torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
    # A power of two, so that a small change in the free memory leaves the batches as they were.
    return 2 ** math.floor(math.log2(max(1, min(free, total / sharers) / _BYTES_A_VALUE)))
