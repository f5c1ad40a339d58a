"""Rank 1's last batch is short."""

import torch
import torch.distributed as dist

dist.init_process_group("gradbus")
scores = torch.ones(30 if dist.get_rank() == 1 else 32)
dist.all_reduce(scores)
