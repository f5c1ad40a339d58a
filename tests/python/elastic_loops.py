"""gradbus.torch.Elastic in ordinary loops, with and without faults."""

import contextlib
import copy
import os
import random
import re
import signal
import subprocess

import torch
import torch.distributed as dist
from elastic_jobs import (
    BATCH,
    INPUTS,
    KILLED,
    SAMPLES,
    TARGETS,
    Job,
    Network,
    Trainer,
    assert_same_bits,
    check,
    die,
    loader,
    optimizer_and_scheduler,
    run_job,
    whole,
)
from scenario import main, raises, wait_for
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import gradbus
from gradbus._library import PROGRAM_FOLDER
from gradbus.torch import Elastic


def _in_order(size):
    return [list(range(start, min(start + size, SAMPLES))) for start in range(0, SAMPLES, size)]


def _at(step, action):
    """Once, though a step that is undone comes again."""
    left = [action]
    return lambda net: left and net.step >= step and left.pop()()


def _reporting(job):
    return lambda net: job.tell(f"newcomer-at-{net.step}")


def _letting_in(job, step):
    """Holds the members back, so that a newcomer surely catches up while there is work."""

    def after(net):
        if net.step == step:
            job.tell("ready")
            job.hear("joined")
        elif step + 3 <= net.step <= step + 4:
            job.hear(f"newcomer-at-{net.step}")

    return after


def members_train_as_one_process_does_on_all_their_batches():
    for count in (1, 5):
        outcomes = run_job(lambda _: Trainer().train(loader(), epochs=2), count)
        assert check(outcomes, 2) == 2 * _in_order(count * BATCH)
        assert outcomes[0]["leads"]

    def epoch_by_epoch(_):
        trainer = Trainer()
        trainer.train(loader(shuffle=True), steps=2)
        assert (trainer.net.step, trainer.net.epoch, trainer.net.members) == (2, 0, 2)
        return [trainer.train(loader(shuffle=True)) for _ in range(2)][-1]

    steps = check(run_job(epoch_by_epoch, 2), 2)
    assert _in_order(2 * BATCH) != steps[:6] != steps[6:]


def accumulated_batches_are_weighted_by_their_samples():
    for count, accumulated in ((2, 4), (3, 2)):

        def member(_, accumulated=accumulated):
            return Trainer().train(loader(), accumulated=accumulated, epochs=2)

        assert check(run_job(member, count), 2) == 2 * _in_order(count * accumulated * BATCH)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        part = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        return ((sample,) for sample in range(SAMPLES)[part])


def _survive_kills_and_a_join(make_loader, **settings):
    def member(number):
        trainer = Trainer()
        hooks = [
            {"before": _at(1, die)},
            {"after": _at(3, die)},
            {"after": _letting_in(job, 5)},
            {"after": _reporting(job)},
        ]
        if number == 3:
            job.tell("joined")
            # As a script does that looks at its model's output before the loop.
            trainer.net([0])
        return trainer.train(make_loader(), **hooks[number], **settings, epochs=3)

    with Job() as job:
        job.start(member, 3)
        job.hear("ready")
        job.start(member)
        job.end(0, KILLED), job.end(1, KILLED)
        outcomes = job.results()
    check(outcomes, 3)
    assert outcomes[1]["counted"]


def each_sample_counts_once_through_kills_and_a_join():
    _survive_kills_and_a_join(lambda: loader(shuffle=True, num_workers=1))
    _survive_kills_and_a_join(lambda: loader(shuffle=True, batch_size=2), accumulated=2)


def each_sample_of_a_stream_counts_once():
    _survive_kills_and_a_join(lambda: data.DataLoader(Stream(), BATCH))
    with_workers = data.DataLoader(Stream(), BATCH, num_workers=2)
    check(run_job(lambda _: Trainer().train(with_workers, epochs=1), 2), 1)


def a_late_member_has_its_batches_dealt_again():
    def member(number, options):
        trainer = Trainer(**options)

        def keep_up(net):
            job.tell(f"at-{net.step}")
            if net.step == 9:
                job.hear("back")

        def stall():
            job.hear("at-9")
            job.tell("back")

        hooks = {"before": _at(1, stall)} if number == 0 else {"after": keep_up}
        trainer.train(loader(shuffle=True), **hooks, epochs=4)
        return trainer.outcome()

    for options in ({"quorum": 0.6}, {"deadline": 0.02, "staleness": 20}):
        with Job() as job:
            job.start(lambda number, options=options: member(number, options), 3)
            check(job.results(), 4, is_stale="staleness" in options)


def an_evicted_member_comes_back_with_the_common_model():
    def member(number):
        trainer = Trainer(eviction=2)

        def stall():
            job.hear("ready")
            # It asks for the model, as it would in backward(), before the other goes on.
            trainer.net._member.wait(0)
            job.tell("joined")

        if number:
            return trainer.train(loader(), after=_letting_in(job, 4), epochs=2)
        return trainer.train(loader(), before=_at(2, stall), after=_reporting(job), epochs=2)

    with Job() as job:
        job.start(member, 2)
        check(job.results(), 2)


def the_monitor_gives_the_lines_of_a_round_that_waits():
    def member(number):
        stall = _at(2, lambda: job.hear("seen"))
        return Trainer().train(loader(), before=stall if number else None, epochs=1)

    def has_the_lines():
        command = [PROGRAM_FOLDER / "gradbus", "status", "--socket", job.file("socket")]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return all(
            re.search(pattern, text)
            for pattern in (
                r'member "rank 1" .* is at scenario.py:\d+ in wait_for',
                r"the call that waits is at elastic_jobs.py:\d+",
                r'the last call of member "rank 1" was \w+ at elastic_jobs.py:\d+',
            )
        )

    with Job() as job:
        job.start(member, 2)
        wait_for(has_the_lines)
        job.tell("seen")
        check(job.results(), 1)


def random_delays_and_deaths_lose_no_sample():
    def member(number, options):
        rng = random.Random(number)

        def disturb(net):
            if number < 2 and net.step > 8 * (number + 1) and rng.random() < 0.3:
                die()
            if rng.random() < 0.2:
                os.sched_yield()

        outcome = Trainer(**options).train(loader(shuffle=True), disturb, disturb, epochs=8)
        return outcome if number >= 2 else die()

    for options in ({}, {"quorum": 0.5}, {"quorum": 0.5, "staleness": 2}):
        with Job() as job:
            job.start(lambda number, options=options: member(number, options | {"backlog": 999}), 4)
            job.end(0, KILLED), job.end(1, KILLED)
            outcomes = job.results()
        # One that dies after the very last round may have been the leader.
        leaders = any(outcome["leads"] for outcome in outcomes)
        check(outcomes, 8, leaders, is_stale="staleness" in options)


def members_outlive_their_daemon():
    def member(_):
        pause = _at(2, lambda: (job.tell("ready"), job.hear("restarted")))
        return Trainer().train(loader(), before=pause, epochs=2)

    with Job() as job:
        job.start(member, 2)
        job.hear("ready")
        job.daemon.kill(), job.daemon.wait()
        job.start_daemon()
        job.tell("restarted")
        check(job.results(), 2)


def there_is_a_leader_though_the_first_dies_in_the_last_step():
    def member(number):
        return Trainer().train(loader(), after=None if number else _at(4, die), epochs=1)

    with Job() as job:
        job.start(member, 3)
        job.end(0, KILLED)
        check(job.results(), 1)


def a_job_of_another_size_resumes_from_what_sigterm_leaves():
    def first(number):
        trainer = Trainer()
        preempt = _at(number + 1, lambda: os.killpg(0, signal.SIGTERM))
        try:
            trainer.train(loader(shuffle=True, num_workers=1), before=preempt, epochs=2)
        finally:
            assert trainer.net.step == number + 2
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            torch.save(trainer.net.state_dict(), old.file(f"checkpoint{number}"))

    def second(number):
        trainer = Trainer()
        if number:
            trainer.net.load_state_dict(torch.load(old.file("checkpoint1")))
        return trainer.train(loader(shuffle=True), epochs=2)

    with Job() as old:
        old.start(first, 2)
        old.end(0, 143), old.end(1, 143)
    steps = check(run_job(second, 3), 2)
    assert [len(samples) for samples in steps[:4]] == [8, 8, 4, 12]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(5), nn.Linear(5, 5).requires_grad_(False)
        self.first, self.tied, self.unused, self.rare = (nn.Linear(5, 5) for _ in range(4))
        self.tied.weight = self.first.weight
        self.narrow, self.table = nn.Linear(5, 5).bfloat16(), nn.Embedding(SAMPLES, 5, sparse=True)
        self.register_buffer("mask", torch.tensor([-torch.inf, torch.rand(())]), persistent=False)

    def forward(self, samples):
        values = self.frozen(self.norm(INPUTS[samples])) + self.table(samples)
        values = checkpoint(self.tied, self.first(values), use_reentrant=True)
        values = self.rare(values) if 5 in samples else values
        values = checkpoint(self.narrow, values.bfloat16(), use_reentrant=True)
        return values.float().square().mean()


def any_kind_of_model_stays_one_model():
    def member(_):
        model, states = Mixture(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        net = Elastic(model, optimizer, None)
        for (samples,) in net.batches(loader(batch_size=5), steps=4):
            optimizer.zero_grad()
            alone = copy.deepcopy(model.norm)
            alone(INPUTS[samples])
            net(samples).backward()
            assert model.unused.weight.grad is None and model.frozen.weight.grad is None
            assert (model.rare.weight.grad is None) == (net.step > 1)
            assert model.table.weight.grad.is_sparse
            assert torch.equal(alone.running_mean, model.norm.running_mean) == net.is_leader
            optimizer.step()
            states += [whole(tensor) for tensor in (*model.parameters(), *model.buffers())]
        assert model.norm.num_batches_tracked == 4
        return states

    assert_same_bits(run_job(member, 2))


def an_overflow_makes_every_scaler_skip_the_same_step():
    def member(number):
        model, scaler, seen = Network(), torch.GradScaler("cpu", init_scale=16), []
        optimizer = torch.optim.Adam(model.parameters())
        net = Elastic(model, optimizer, scaler)
        for (samples,) in net.batches(loader(), steps=4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = net(samples) * (1e9 if (number, net.step) == (1, 1) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((scaler.get_scale(), int(optimizer.state[model.shares]["step"])))
        assert seen == [(16, 1), (8, 1), (8, 2), (8, 3)]
        return [whole(tensor) for tensor in model.parameters()]

    assert_same_bits(run_job(member, 2))


def a_gradient_with_nan_is_left_out_and_its_batch_dealt_again():
    def member(number):
        trainer, factors = Trainer(), iter([1, torch.nan] if number == 0 else [])
        return trainer.train(loader(), call=lambda x: trainer.net(x) * next(factors, 1), epochs=1)

    for count in (1, 2):
        check(run_job(member, count), 1)


def it_runs_under_torch_compile():
    def member(number):
        trainer = Trainer(lambda model: number and model.compile(backend="aot_eager"))
        call = None if number else torch.compile(trainer.net, backend="aot_eager", fullgraph=True)
        return trainer.train(loader(batch_size=5), call=call, epochs=1)

    check(run_job(member, 2), 1)


def a_loop_may_bring_its_own_data():
    def member(number):
        torch.manual_seed(0)
        model = nn.Linear(5, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        net = Elastic(model, optimizer) if number >= 0 else model
        part = [slice(0, 10), slice(10, None), slice(None)][number]
        for _ in range(3):
            optimizer.zero_grad()
            (net(INPUTS[part]) - TARGETS[part]).square().mean().backward()
            optimizer.step()
        return [whole(tensor) for tensor in model.parameters()]

    models = run_job(member, 2)
    assert_same_bits(models)
    torch.testing.assert_close(models[0], member(-1))


def a_script_may_train_one_model_after_another():
    def member(_):
        first, second = Trainer(), Trainer()
        outcomes = [trainer.train(loader(), epochs=1) for trainer in (first, second)]
        second.net = Elastic(second.model, second.optimizer, second.scheduler)
        second.train(loader(), steps=2)
        second.train(loader(batch_size=9), steps=3)
        assert second.history[-1][1] == list(range(18))
        return outcomes

    for outcomes in zip(*run_job(member, 2), strict=True):
        check(outcomes, 1)


def members_that_part_ways_in_the_data_are_told():
    def member(number):
        trainer = Trainer()
        trainer.train(loader(), steps=1)
        with raises(gradbus.MismatchError, "different places in the data"):
            trainer.train(loader(batch_size=BATCH + number), epochs=2)

    run_job(member, 2)


def members_that_diverge_are_told():
    def member(number):
        trainer = Trainer()
        drift = _at(2, lambda: trainer.model.layers[0].weight.data.mul_(1 + 0.01 * number))
        with raises(gradbus.DivergedError, "diverged: by step 3"):
            trainer.train(loader(), after=drift, epochs=1)

    run_job(member, 2)


def wrong_use_is_told_what_to_change():
    def alone(_):
        model = Network()
        optimizer, _ = optimizer_and_scheduler(model)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for pattern, arguments, options in (
            ("pass the plain model", (nn.parallel.DistributedDataParallel(Network()),), {}),
            (r"Elastic\(model, optimizer\)", (model,), {}),
            ("give it state_dict", (model, optimizer, 3), {}),
            ("put it in the model", (Network(), optimizer), {}),
            ("no option qourum", (model, optimizer), {"qourum": 1}),
            ("sync_every is 0", (model, optimizer), {"sync_every": 0}),
            ("leave out screening", (model, optimizer, torch.GradScaler("cpu")), {"staleness": 1}),
        ):
            with raises(gradbus.InvalidError, pattern):
                Elastic(*arguments, **options)
        net = Elastic(model, optimizer)
        with raises(gradbus.InvalidError, r"call net\(x\), not model\(x\)"):
            model([0]).backward()
        net([0]).backward()
        with raises(gradbus.InvalidError, "no_sync"):
            net([0])
        for pattern, wrong in (
            ("plain DataLoader", loader(sampler=data.DistributedSampler(range(SAMPLES)))),
            ("read only once", iter(loader())),
            ("no batches", loader(batch_size=99, drop_last=True)),
        ):
            with raises(gradbus.InvalidError, pattern):
                next(net.batches(wrong, epochs=9))
        with raises(gradbus.InvalidError, "second time in one step.*no_sync"):
            for (samples,) in net.batches(loader(), epochs=9):
                net(samples).backward()
                net(samples).backward()

    run_job(alone, 1)

    def stranger(_):
        model = nn.Linear(2, 2)
        with raises(gradbus.MismatchError, "same model.*6 trained elements"):
            Elastic(model, torch.optim.SGD(model.parameters()))
        trainer = Trainer()
        job.tell("joined")
        trainer.net([0])
        with raises(gradbus.MismatchError, "has 45 samples in batches of 5.*batches of 4"):
            trainer.train(loader(batch_size=5), epochs=1)
        job.tell("refused")

    def after(net):
        if net.step == 1:
            job.tell("ready"), job.hear("joined")
        elif net.step == 4:
            job.hear("refused")

    with Job() as job:
        job.start(lambda _: Trainer().train(loader(), after=after, epochs=1))
        job.hear("ready")
        job.start(stranger)
        check(job.results()[:1], 1)


def _local_parts(kind):
    torch.manual_seed(0)
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)
    return model, optimizer, scheduler, outer if kind == "DiLoCo" else None


def local_steps_are_averaged_by_their_samples():
    def member(kind):
        model, optimizer, scheduler, outer = _local_parts(kind)
        net = Elastic(model, optimizer, scheduler, sync_every=4, outer_optimizer=outer)
        for (samples,) in net.batches(loader(), epochs=2):
            optimizer.zero_grad()
            net(samples).backward()
            optimizer.step()
            scheduler.step()
        assert net.step == 4
        return [whole(tensor) for tensor in model.parameters()]

    def reference(kind):
        model, optimizer, scheduler, outer = _local_parts(kind)
        batches, vector = _in_order(BATCH), nn.utils.parameters_to_vector
        for window in 2 * [batches[:8], batches[8:]]:
            start, change = vector(model.parameters()).detach(), 0
            schedule = copy.deepcopy((scheduler.state_dict(), optimizer.state_dict()))
            for own in (window[0::2], window[1::2]):
                scheduler.load_state_dict(schedule[0]), optimizer.load_state_dict(schedule[1])
                for samples in own:
                    optimizer.zero_grad()
                    model(samples).backward()
                    optimizer.step()
                    scheduler.step()
                weight = sum(map(len, own)) / sum(map(len, window))
                change += weight * (start - vector(model.parameters()).detach())
                nn.utils.vector_to_parameters(start.clone(), model.parameters())
            parts = change.split([tensor.numel() for tensor in model.parameters()])
            for tensor, part in zip(model.parameters(), parts, strict=True):
                tensor.grad = part.view_as(tensor)
            (outer or torch.optim.SGD(model.parameters(), 1)).step()
        return list(model.parameters())

    for kind in ("FedAvg", "DiLoCo"):
        models = run_job(lambda _, kind=kind: member(kind), 2)
        assert_same_bits(models)
        torch.testing.assert_close(models[0], reference(kind))


def with_local_steps_a_straggler_is_left_out_and_catches_up():
    def member(number):
        model, optimizer, scheduler, outer = _local_parts("DiLoCo")
        options = {"sync_every": 2, "outer_optimizer": outer, "quorum": 0.5, "backlog": 999}
        net = Elastic(model, optimizer, scheduler, **options)
        used = torch.zeros(SAMPLES)

        def count(*_):
            used.add_(model.shares.grad != 0)

        outer.register_step_pre_hook(count)
        for (samples,) in net.batches(loader(shuffle=True), epochs=3):
            optimizer.zero_grad()
            net(samples).backward()
            optimizer.step()
            scheduler.step()
            job.tell(f"{number}-began")
            job.hear("0-began")
            if number == 0:
                job.hear("ahead")
            elif net.step >= 3:
                job.tell("ahead")
        assert torch.equal(used, torch.full([SAMPLES], 3.0)), used
        rate = torch.tensor(optimizer.param_groups[0]["lr"])
        return [*map(whole, model.parameters()), rate]

    with Job() as job:
        job.start(member, 2)
        assert_same_bits(job.results())


def with_local_steps_a_newcomer_takes_the_place_of_the_dead():
    def member(number):
        model, optimizer, scheduler, outer = _local_parts("DiLoCo")
        net = Elastic(model, optimizer, scheduler, sync_every=3, outer_optimizer=outer)
        job.tell(f"joined-{number}")
        optimizer.register_load_state_dict_post_hook(lambda _: job.tell(f"loaded-{number}"))
        awaited = ["joined-2", "joined-2", "loaded-2"]
        for (samples,) in net.batches(loader(), steps=8):
            optimizer.zero_grad()
            net(samples).backward()
            optimizer.step()
            scheduler.step()
            if (number, net.step) == (0, 1):
                die()
            if (number, net.step) == (1, 2):
                job.tell("ready"), job.hear(awaited.pop(0))
                # The local step is no part of a checkpoint.
                assert not torch.equal(net.state_dict()["module.shares"], model.shares)
            if number == 2:
                job.tell("works")
        return [*map(whole, model.parameters()), torch.tensor(scheduler.last_epoch)]

    with Job() as job:
        job.start(member, 2)
        job.hear("ready")
        job.start(member)
        job.end(0, KILLED)
        assert_same_bits(job.results())
        assert job.file("works").exists()


def a_sharded_replica_drops_out_whole_and_its_replacement_loads_the_shards():
    def resume_with_local_steps(trainer):
        model, optimizer, saved = trainer.model, trainer.optimizer, trainer.net.state_dict()
        objects = optimizer, trainer.scheduler, trainer.history, trainer.first
        net = Elastic(model, *objects, sync_every=2, first_members=2)
        net.load_state_dict(saved)
        for (samples,) in net.batches(loader()):
            optimizer.zero_grad()
            net(samples).backward()
            optimizer.step()
        assert (net.step, net.epoch) == (len(trainer.history) + 2, 4)
        return [whole(tensor) for tensor in model.parameters()]

    def rank_of_replica(number):
        replica, rank = divmod(number, 2)
        store = dist.FileStore(str(job.file(f"store{replica}")), 2)
        dist.init_process_group("gradbus", store=store, rank=rank, world_size=2)
        torch.manual_seed(replica)

        def shard(model):
            mesh = init_device_mesh("cpu", (2,))
            for part in (model.layers[0], model):
                fully_shard(part, mesh=mesh)

        trainer = Trainer(shard, member=f"replica {replica}")
        hooks = [
            {"before": _at(2, die) if rank else None},
            {"after": _letting_in(job, 4)},
            {"after": _reporting(job)},
        ]
        if replica == 2:
            job.tell("joined")
        with contextlib.suppress(RuntimeError) if number == 0 else contextlib.nullcontext():
            outcome = trainer.train(loader(), **hooks[replica], epochs=3)
            return outcome | {"later": resume_with_local_steps(trainer)}
        raise SystemExit(3)

    with Job() as job:
        job.start(rank_of_replica, 4)
        job.end(1, KILLED), job.end(0, 3)
        job.hear("ready")
        job.start(rank_of_replica, 2)
        outcomes = job.results()
    steps = check(outcomes, 3, leaders=2)
    assert steps[:2] == _in_order(4 * BATCH)[:2]
    assert outcomes[2]["counted"]
    assert_same_bits([outcome["later"] for outcome in outcomes])
    assert not torch.equal(outcomes[0]["later"][0], outcomes[0]["model"][0])


main(globals())
