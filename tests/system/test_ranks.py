"""Where a process's rank comes from."""

import pytest

from tests.support.cli import python, record

pytestmark = pytest.mark.full

SRUN = {"SLURM_PROCID": 3, "SLURM_STEP_NUM_TASKS": 4}


@pytest.mark.parametrize(
    ("env", "imports", "rank"),
    [
        (SRUN, "", 3),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, "", None),  # the batch script itself
        ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, "", None),
        ({**SRUN, "RANK": 12}, "", 12),
        ({**SRUN, "OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_SIZE": 8}, "", 5),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, "", 1),
        (SRUN, "import multiprocessing.popen_spawn_posix", None),  # its children are the ranks
    ],
)
def test_a_scheduler_gives_the_rank_of_a_task_that_launches_none(env, imports, rank):
    program = f"{imports}\nfrom recorder.system import identity\nprint(identity.rank())"
    assert python("-c", program, env=env).stdout.strip() == str(rank)


def test_the_rank_outlasts_its_process_group(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight], lr=0.1).step()
        dist.destroy_process_group()
    """
    recording = record(tmp_path, script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [process["rank"] for process in recording.report["processes"]] == [0]
