"""Rank 1 sleeps in its data set."""

import time

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if (dist.get_rank(), index) == (1, 3):
            time.sleep(3600)
        return torch.ones(4)


dist.init_process_group("gradbus")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for batch in torch.utils.data.DataLoader(Samples()):
    model(batch).sum().backward()
