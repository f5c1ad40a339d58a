"""Where the scenarios' tensors are: TEST_DEVICE is cpu, cuda, or simulated."""

import os

import torch

KIND = os.environ.get("TEST_DEVICE", "cpu")
DEVICE = torch.device("cuda" if KIND == "cuda" else "cpu")

if KIND == "simulated":
    from simulated_cuda import Graph, capture, empty_cache, put, segment_of, synchronize
else:
    Graph, capture = torch.cuda.CUDAGraph, torch.cuda.graph
    empty_cache, synchronize = torch.cuda.empty_cache, torch.cuda.synchronize

    def segment_of(tensor):
        starts = [segment["address"] for segment in torch.cuda.memory_snapshot()]
        return max(start for start in starts if start <= tensor.data_ptr())

    def put(tensor):
        return tensor.to(DEVICE)


def made(rank, shape=(6, 5), dtype=torch.float32, is_strided=False):
    """Small whole numbers, whose sums and products are exact."""
    rng = torch.Generator().manual_seed(rank)
    values = torch.randint(2 if dtype == torch.bool else 6, shape, generator=rng).to(dtype)
    values = values * (1 + 2j) if dtype.is_complex else values
    return put(torch.stack([values, values], -1))[..., 0] if is_strided else put(values)


def same(found, expected):
    assert found.dtype == expected.dtype, (found.dtype, expected.dtype)
    assert torch.equal(found, expected), (found, expected)
