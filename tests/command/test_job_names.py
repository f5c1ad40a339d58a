"""Which launches on several machines count as one job."""

import re

import pytest
from tools import PROBE, run, unshare


@pytest.fixture
def job_name(start_daemon, folder, key, port):
    """The job of rank 0 of 2 on a machine with a given boot id, as a join's timeout tells it."""
    daemon = start_daemon(f"--listen=127.0.0.1:{port}", "--key-file", key)

    def name_on(machine, variables):
        variables = variables | {"GRADBUS_COORDINATOR": f"127.0.0.1:{port}"}
        (folder / "boot_id").write_text(machine)
        mount = f"mount --bind {folder}/boot_id /proc/sys/kernel/random/boot_id"
        command = [*unshare("--mount"), "sh", "-c", f"{mount} && {PROBE} who; exit 0"]
        output = run(*command, GRADBUS_SOCKET=daemon.socket, GRADBUS_TIMEOUT="1ms", **variables)
        if "mount:" in output:
            pytest.skip("the boot id cannot be replaced here")
        return re.search(r'job \("([^"]+)"', output)[1]

    return name_on


TORCHRUN = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "head", "MASTER_PORT": 29500}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 7}
MPICH = {"PMI_RANK": 0, "PMI_SIZE": 2}


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        TORCHRUN | {"LOCAL_WORLD_SIZE": 1},
        OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1},
        MPICH | {"MPI_LOCALNRANKS": 1},
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0},
    ],
)
def test_one_launch_has_one_name_on_all_machines(job_name, variables):
    assert job_name("a", variables) == job_name("b", variables)


def test_torchruns_agents_need_not_agree_on_the_restart_count(job_name):
    launch = TORCHRUN | {"LOCAL_WORLD_SIZE": 1}
    assert len({job_name("a", launch | {"TORCHELASTIC_RESTART_COUNT": n}) for n in (0, 1)}) == 1


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN | {"MASTER_ADDR": "127.0.0.1"},
        TORCHRUN | {"LOCAL_WORLD_SIZE": 2},
        OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 2},
    ],
)
def test_alike_launches_on_two_machines_are_two_jobs(job_name, variables):
    assert job_name("a", variables) == job_name("a", variables) != job_name("b", variables)
