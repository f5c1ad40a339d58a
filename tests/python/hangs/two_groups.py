"""The ranks use two groups in opposite orders."""

import torch
import torch.distributed as dist

dist.init_process_group("gradbus")
first, second = dist.new_group(), dist.new_group()
values = torch.ones(4)
if dist.get_rank() == 0:
    dist.all_reduce(values, group=first)
    dist.broadcast(values, 0, group=second)
else:
    dist.broadcast(values, src=0, group=second)
    dist.all_reduce(tensor=values, group=first)
