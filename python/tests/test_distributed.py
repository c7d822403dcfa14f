"""Data, sharded, tensor and pipeline parallelism under mpirun."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import warmfuse as wf
import warmfuse.distributed as dist

MPIRUN = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
needs_mpi = pytest.mark.skipif(MPIRUN is None, reason="there is no mpirun")


def run_job(folder, *arguments):
    settings = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "WARMFUSE_TIMEOUT_S": "100"}
    command = [MPIRUN, "--oversubscribe", "-n", "2", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=folder, env=os.environ | settings)


@needs_mpi
def test_each_kind_trains_as_one_process_does(tmp_path):
    job = run_job(tmp_path, Path(__file__).with_name("parallel_job.py").absolute())
    assert (job.returncode, job.stdout.count("done")) == (0, 2), job.stderr


@needs_mpi
def test_an_uncaught_exception_ends_the_job_and_keeps_its_checkpoint(tmp_path):
    script = """
        import threading
        import warmfuse as wf
        model = wf.distributed.ColumnParallelLinear(2, 2)
        wf.save_checkpoint("run/", model, wf.optim.SGD(model.parameters()), {"step": "1"}, background=True)
        if wf.distributed.get_rank() == 1:
            threading.Thread(target=threading.Event().wait).start()  # Python would wait for it for ever.
            raise ValueError("bad batch")
        wf.distributed.barrier()
    """
    job = run_job(tmp_path, "-c", textwrap.dedent(script))
    assert job.returncode != 0
    assert "rank 1 ends the job: an uncaught ValueError" in job.stderr
    assert "bad batch" in job.stderr
    assert "WARMFUSE_TIMEOUT_S" not in job.stderr
    assert wf.load_checkpoint(tmp_path / "run", wf.nn.Linear(2, 2)) == {"step": "1"}


def test_mistakes_are_named():
    model, x = wf.nn.Linear(2, 2), wf.ones(2, 2)
    with pytest.raises(wf.Error, match='sharding is "all", and must be "none", "optimizer_state"'):
        dist.DataParallel(model, sharding="all")
    with pytest.raises(wf.Error, match='schedule is "gpipe"'):
        dist.Pipeline(model, schedule="gpipe")
    with pytest.raises(TypeError, match="the loss is a float, and must be a tensor"):
        dist.Pipeline(lambda x: 1.0).run(x)
    with pytest.raises(ZeroDivisionError):
        dist.Pipeline(lambda x: 1 / 0).run(x)
    with dist.DataParallel(model) as parallel, pytest.raises(wf.Error, match="belongs to another DataParallel"):
        dist.DataParallel(model)
    with pytest.raises(wf.Error, match="is closed"), parallel.no_sync():
        pass
