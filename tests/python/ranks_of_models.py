"""Models that are trained on two ranks have the losses of one process. It needs no network.

TEST_BACKEND=nccl is for a run under the shim. With TEST_KILL set, rank 1 dies in the third step.
Graphs need a GPU and GRADBUS_GPU_ENGINE=ranks, and what is unstaged needs a GPU and the backend.
"""

import copy
import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
from daemon_memory import nothing_staged
from device import DEVICE
from scenario import RANK, SIZE, flag, main, skip_unless
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradbus
import gradbus.torch

STEPS, SAMPLES, RATE = 6, 8, 0.1

dist.init_process_group(os.environ.get("TEST_BACKEND", "gradbus"))
torch.manual_seed(0)
TOKENS = torch.randint(50, (SAMPLES, 12)).to(DEVICE)


class Predictor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(50, 64), nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 50))

    def forward(self, tokens):
        return nn.functional.cross_entropy(super().forward(tokens[:, :-1]).mT, tokens[:, 1:])


def die_if_asked(step):
    if "TEST_KILL" in os.environ and (RANK, step) == (1, 2):
        os.kill(os.getpid(), signal.SIGKILL)


def train(model, tokens, loss_of=lambda model, tokens: model(tokens)):
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(STEPS):
        if len(tokens) < SAMPLES:
            die_if_asked(step)
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def averaged(losses):
    dist.all_reduce(total := torch.tensor(losses, device=DEVICE))
    return (total / SIZE).tolist()


def compare(found, expected):
    assert expected[-1] < expected[0] - 0.01, expected
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def ddp():
    model = Predictor().to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS)
    model = DistributedDataParallel(model, bucket_cap_mb=0.05)
    compare(averaged(train(model, TOKENS[RANK::SIZE])), expected)


def fsdp2():
    model = Predictor().to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS)
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    for part in (model[1], model[3], model):
        fully_shard(part, mesh=mesh)
    compare(averaged(train(model, TOKENS[RANK::SIZE])), expected)


def unstaged_fsdp2():
    model = Predictor().to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS)
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    for part in (model[1], model[3], model):
        fully_shard(part, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    with nothing_staged():
        losses = train(model, TOKENS[RANK::SIZE])
    compare(averaged(losses), expected)


def unstaged_ddp():
    skip_unless(gradbus.torch.VERSION >= (2, 16), "DDP can allocate through Python from 2.16 on")
    model = Predictor().to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS)
    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        model = DistributedDataParallel(model, bucket_cap_mb=0.05, gradient_as_bucket_view=True)
        with nothing_staged():
            losses = train(model, TOKENS[RANK::SIZE])
    compare(averaged(losses), expected)


def ddp_in_a_graph():
    """As PyTorch's notes have it: DDP is made on a side stream, and first takes 11 steps there."""
    model, tokens = Predictor().to(DEVICE), TOKENS[RANK::SIZE].contiguous()
    expected = train(copy.deepcopy(model), TOKENS)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    side, graph, losses = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        model = DistributedDataParallel(model, bucket_cap_mb=0.05)
        for _ in range(11):
            model(tokens).backward()
            optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
    for _ in range(STEPS):
        graph.replay()
        losses.append(loss.item())
    compare(averaged(losses), expected)


def reduce_overhead():
    """The first call warms up, the second captures, and the rest replay."""
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(tensor):
        return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1

    values = torch.arange(50000.0, device=DEVICE)
    replay = CUDAGraphNode.run
    with mock.patch.object(CUDAGraphNode, "run", autospec=True, side_effect=replay) as replays:
        for turn in range(STEPS):
            torch.compiler.cudagraph_mark_step_begin()
            total = sum(values + turn * rank for rank in range(SIZE))
            assert torch.equal(step(values + turn * RANK), 2 * total + 1)
    assert replays.called


def an_accumulator():
    model = Predictor().to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    accumulator = gradbus.Accumulator("model", model.parameters(), (), first_members=SIZE)
    accumulator.set_virtual_batch_size(SAMPLES)
    while accumulator.model_version() < STEPS or accumulator.has_gradients():
        if accumulator.has_gradients():
            optimizer.step()
            accumulator.zero_gradients()
            continue
        accumulator.wait()
        accumulator.update()
        if accumulator.has_new_state():
            accumulator.state()
        is_due = len(losses) == accumulator.model_version()
        if accumulator.wants_gradients() and not accumulator.has_gradients() and is_due:
            loss = model(TOKENS[RANK::SIZE])
            loss.backward()
            accumulator.reduce_gradients(SAMPLES // SIZE)
            losses.append(loss.item())
    compare(averaged(losses), expected)
    accumulator.close()


def an_elastic_loop():
    model, losses = Predictor().to(DEVICE), []
    expected = train(copy.deepcopy(model), TOKENS)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    net = gradbus.torch.Elastic(model, optimizer, name="elastic")
    loader = torch.utils.data.DataLoader(TOKENS.cpu(), SAMPLES // SIZE, shuffle=True)
    for tokens in net.batches(loader, epochs=STEPS):
        optimizer.zero_grad()
        loss = net(tokens.to(DEVICE))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    compare(averaged(losses), expected)
    net.close()


def hugging_faces_trainer():
    """Each step takes all the samples, so their order does not matter."""
    import transformers

    # The ranks share one GPU, and accelerate would give DDP the local rank as its device.
    os.environ["LOCAL_RANK"] = "0" if DEVICE.type == "cuda" else os.environ["LOCAL_RANK"]

    class Killer(transformers.TrainerCallback):
        def on_step_begin(self, _arguments, state, _control, **_others):
            die_if_asked(state.global_step)

    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 64, "n_layer": 2, "n_head": 2}
    certain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **certain)).to(DEVICE)
    expected = train(copy.deepcopy(model), TOKENS, lambda own, ids: own(ids, labels=ids).loss)
    arguments = transformers.TrainingArguments(
        str(flag("trainer")),
        per_device_train_batch_size=SAMPLES // SIZE,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE.type == "cpu",
    )
    # The first token is never predicted, and would count in the loss's divisor.
    data = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in TOKENS.tolist()]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Killer()])
    trainer.train()
    compare([line["loss"] for line in trainer.state.log_history if "loss" in line], expected)


main(globals())
dist.destroy_process_group()
