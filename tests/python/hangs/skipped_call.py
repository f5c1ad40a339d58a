"""Only rank 0 sums the loss that it wants to log."""

import torch
import torch.distributed as dist

dist.init_process_group("gradbus")
loss = torch.ones(1)
if dist.get_rank() == 0:
    dist.all_reduce(loss)
dist.barrier()
