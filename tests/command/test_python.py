"""The Python package, as installed from the wheel, in ranks that run the scripts of ../python."""

import re

import pytest
from pythons import (
    ENDINGS,
    EXAMPLES,
    MARKS,
    NEEDING_NEWER_PYTORCH,
    NEWEST,
    PYTHONS,
    SCRIPTS,
    gradbus_run,
    on_each_pytorch,
    on_oldest_and_newest,
    require_all,
    scenarios,
    torchrun,
)
from test_service_choice import another_version
from tools import ROOT, STAND_IN, admitted, finish, needs_stand_in, run

pytestmark = MARKS

SIMULATED = {"TEST_DEVICE": "simulated", "LD_LIBRARY_PATH": STAND_IN}


def run_all(python, ranks, script, names=None, **variables):
    names = names or scenarios(script)
    output = run(*gradbus_run(python, ranks), SCRIPTS / script, *names, **variables)
    require_all(output, names, ranks)


def test_arrays_collectives_and_sets_work_without_torch():
    run_all(NEWEST, 3, "ranks_of_arrays.py", [*scenarios("ranks_of_arrays.py"), ENDINGS[0]])


@on_each_pytorch
def test_the_backend_has_every_collective_under_torchrun(python):
    names = [*scenarios("ranks_of_torch.py"), ENDINGS[0]]
    require_all(run(*torchrun(python, 3), SCRIPTS / "ranks_of_torch.py", *names), names, 3)


@on_each_pytorch
@pytest.mark.parametrize("name", NEEDING_NEWER_PYTORCH)
def test_the_backend_has_what_newer_pytorchs_add(python, name):
    output = run(*torchrun(python, 3), SCRIPTS / "ranks_of_torch.py", name)
    if python != NEWEST and (skipped := re.search("^skipped: (.*)", output, re.M)):
        pytest.skip(skipped[1])
    require_all(output, [name], 3)


@on_each_pytorch
def test_pytorchs_tools_see_the_collectives(python):
    run_all(python, 2, "ranks_of_tools.py")


@on_oldest_and_newest
def test_every_way_to_train_gives_gloos_losses(python):
    run_all(python, 2, "ranks_of_training.py")


@on_oldest_and_newest
def test_ddps_buckets_behave_as_any_other_tensor(python):
    run_all(python, 2, "ranks_of_buckets.py")


@on_oldest_and_newest
def test_a_killed_rank_is_named_on_the_others_which_then_exit(python):
    for ranks, script, name in (
        (3, "ranks_of_torch.py", ENDINGS[1]),
        (2, "ranks_of_training.py", ENDINGS[2]),
    ):
        output = run(*gradbus_run(python, ranks, "--keep-going"), SCRIPTS / script, name, status=1)
        require_all(output, [name], ranks - 1)
        assert "Traceback" not in output
        assert "terminate" not in output


def test_the_gpu_bundles_models_have_one_processs_losses_on_the_cpu():
    run_all(NEWEST, 2, "ranks_of_models.py")


@needs_stand_in
@on_oldest_and_newest
def test_simulated_gpu_tensors_are_ordered_by_streams(python):
    run_all(python, 2, "ranks_of_streams.py", **SIMULATED)


@needs_stand_in
def test_simulated_graphs_replay_collectives():
    run_all(NEWEST, 2, "ranks_of_graphs.py", GRADBUS_GPU_ENGINE="ranks", **SIMULATED)


@needs_stand_in
def test_simulated_graphs_work_on_the_oldest_pytorch():
    names = ["each_way_to_wait_orders_the_graph", "a_wait_leaves_no_hold_on_the_tensor"]
    run_all(PYTHONS[0], 2, "ranks_of_graphs.py", names, GRADBUS_GPU_ENGINE="ranks", **SIMULATED)


@needs_stand_in
def test_simulated_buckets_and_buffers_are_daemon_memory():
    run_all(NEWEST, 2, "ranks_of_pools.py", **SIMULATED)


@needs_stand_in
def test_simulated_gpu_tensors_have_every_collective():
    names = ["reductions", "averages_and_weights", "movements", "transfers"]
    names += ["gathers_into_one_tensor"]
    run_all(NEWEST, 3, "ranks_of_torch.py", names, **SIMULATED)


@needs_stand_in
def test_a_rank_that_is_blocked_on_a_simulated_gpu_is_ended_with_the_cause():
    command = [*gradbus_run(NEWEST, 2, "--keep-going"), SCRIPTS / "ranks_of_streams.py", ENDINGS[3]]
    output = run(*command, status=1, GRADBUS_FAILURE_GRACE="500ms", **SIMULATED)
    assert re.search(r"gradbus: allreduce #2 .*rank 1 \(pid \d+\) died.*\n.*ending this", output)
    assert "is right" not in output


def test_an_older_pytorch_is_told_both_versions():
    code = """if 1:
        import torch, torch.distributed as dist
        torch.__version__ = "2.7.1+cpu"
        dist.init_process_group("gradbus", store=dist.HashStore(), rank=0, world_size=1)
    """
    output = run(PYTHONS[0], "-c", code, status=1)
    assert "needs PyTorch 2.8 or later, and this is 2.7.1+cpu" in output


def test_ranks_on_several_machines_need_nothing_but_the_store(network, start):
    network.resolve_as_debian_does()
    names = ["averages_and_weights", "objects", "transfers"]
    rendezvous = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "WORLD_SIZE": 3}
    command = [NEWEST, SCRIPTS / "ranks_of_torch.py", *names]
    ranks = [
        start(*network[node].inside, *command, RANK=rank, **rendezvous)
        for rank, node in enumerate([0, 1, 1])
    ]
    require_all("".join(finish(rank) for rank in ranks), names, 3)


@pytest.fixture
def meet(network, start):
    """Runs ranks_of_store.py on two machines, with each one's variables."""

    def run_ranks(name, *variables):
        command = [NEWEST, SCRIPTS / "ranks_of_store.py", "sums", name]
        ranks = [
            start(*network[rank].inside, *command, RANK=rank, WORLD_SIZE=2, **own)
            for rank, own in enumerate(variables)
        ]
        require_all("".join(finish(rank) for rank in ranks), [name], 2)

    return run_ranks


def service_in(folder):
    return {"GRADBUS_EMBEDDED": 0, "XDG_RUNTIME_DIR": folder}


def test_beside_lone_services_the_job_has_a_cluster_whose_key_is_not_in_the_store(
    meet, start_daemon, folder
):
    for name in "ab":
        (folder / name).mkdir()
        start_daemon(socket=folder / name / "gradbus/gradbus.sock")
    meet("the_store_does_not_give_the_key", service_in(folder / "a"), service_in(folder / "b"))


def test_the_backend_uses_daemons_that_are_in_a_cluster(meet, network, start_node):
    head = admitted(start_node("a", "--listen=node0:7000", before=network[0].inside))
    other = admitted(start_node("b", head.join, before=network[1].inside))
    meet("no_cluster_is_founded", *({"GRADBUS_SOCKET": node.socket} for node in (head, other)))


def test_the_backend_uses_a_service_that_containers_share(meet, start_daemon, folder):
    start_daemon(socket=folder / "gradbus/gradbus.sock")
    meet("no_cluster_is_founded", service_in(folder), service_in(folder))


def test_the_backend_on_one_machine_passes_over_a_service_of_another_version(folder):
    command = [NEWEST, SCRIPTS / "ranks_of_store.py", "sums"]
    with another_version(path := folder / "gradbus/gradbus.sock"):
        require_all(run(*command, **service_in(folder)), ["sums"], 1)
        assert "speaks 99" in run(*command, status=1, GRADBUS_SOCKET=path, **service_in(folder))


def test_the_accumulator_follows_moolib():
    names = scenarios("members.py")
    require_all(run(NEWEST, SCRIPTS / "members.py", *names), names, 1)


def endings(output, ranks):
    found = re.findall(r"test accuracy ([\d.]+)%, (checksum \S+)", output)
    assert found == found[:1] * ranks, output
    assert float(found[0][0]) > 78
    return found[0]


@on_oldest_and_newest
def test_the_ddp_example_trains_alike_by_name_and_taken_over(python, folder):
    example = [EXAMPLES / "ddp.py", "--steps", 200]
    (folder / "sitecustomize.py").write_text("print('its own', end='', flush=True)")
    by_name = run(*gradbus_run(python, 2), *example)
    command = [*gradbus_run(python, 2, "--preload"), *example, "--backend", "gloo"]
    taken_over = run(*command, PYTHONPATH=folder, GLOO_SOCKET_IFNAME="there-is-none")
    assert endings(by_name, 2) == endings(taken_over, 2)
    assert re.findall("gradbus: .*", taken_over) == ['gradbus: took over PyTorch\'s "gloo" backend']
    assert taken_over.count("its own") == 3


def test_the_ddp_step_benchmark_trains_one_model():
    tiny = ["--device=cpu", "--layers=1", "--width=64", "--vocabulary=50", "--context=8"]
    output = run(*gradbus_run(NEWEST, 2), ROOT / "bench/ddp_step.py", *tiny, "--rounds=1")
    assert re.search(r"^ratio: \d+\.\d\d$", output, re.M)


def test_the_elastic_example_runs_under_torchrun():
    endings(run(*torchrun(NEWEST, 2), EXAMPLES / "elastic.py", "--epochs", 1), 2)


@on_oldest_and_newest
def test_elastic_keeps_the_loop_through_faults(python):
    names = scenarios("elastic_loops.py")
    require_all(run(python, SCRIPTS / "elastic_loops.py", *names), names, 1)


def test_a_replacement_after_the_last_step_ends_well_and_saves_nothing():
    output = run(*gradbus_run(PYTHONS[0], 2, "--restart"), SCRIPTS / "elastic_latecomer.py")
    assert re.findall(r"rank \d saves|starting it again|other go ends with \d", output) in (
        ["starting it again", "rank 1 saves", "other go ends with 0"],
        ["rank 1 saves", "starting it again", "other go ends with 0"],
    ), output
    assert output.count("the others have finished the training") == 2


@on_oldest_and_newest
def test_the_accumulators_members_stay_one_model(python):
    names = scenarios("trainers.py")
    require_all(run(python, SCRIPTS / "trainers.py", *names), names, 1)
