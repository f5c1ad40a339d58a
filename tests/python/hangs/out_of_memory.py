"""Rank 1 keeps 4 GiB. Run it under a lower limit on memory."""

import torch
import torch.distributed as dist

dist.init_process_group("gradbus")
loss, kept = torch.ones(1), []
for _ in range(64):
    dist.all_reduce(loss)
    if dist.get_rank() == 1:
        kept.append(torch.ones(16 << 20))
