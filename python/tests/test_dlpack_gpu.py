"""DLPack on a GPU. The simulated one runs a stream's work only when something waits for it."""

from pathlib import Path

import pytest
import torch
import warmfuse as wf

TESTS = Path(__file__).resolve().parent
SIMULATOR = TESTS.parents[1] / "build/simulator"
SIMULATED = {"LD_LIBRARY_PATH": str(SIMULATOR)} if (SIMULATOR / "libcuda.so.1").exists() else {}


@pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs: scripts/build warmfuse_simulator")
def test_gpu_memory_goes_both_ways_in_the_order_of_the_streams(run_python):
    script = f"""
        import sys
        sys.path.append({str(TESTS)!r})
        import numpy, pytest, other_gpu_library as other, warmfuse as wf

        theirs = other.full(3, 1.5)
        ours = wf.from_dlpack(theirs)
        assert ours.device == wf.device("cuda")
        assert other.from_dlpack(ours * 2).tolist() == [3, 3, 3]
        ours += 1
        assert other.from_dlpack(ours).address == theirs.address
        assert theirs.tolist() == [2.5, 2.5, 2.5]

        copied = wf.from_dlpack(theirs, copy=True)
        exported = other.from_dlpack(ours, copy=True)
        ours.zero_()
        assert copied.device == ours.device and copied.tolist() == exported.tolist() == [2.5, 2.5, 2.5]
        del ours
        wf.cuda.synchronize()
        assert theirs.loans == 0

        unordered = other.full(3, 4.0)
        assert wf.from_dlpack(unordered.__dlpack__(stream=-1)).tolist() == [4, 4, 4]
        assert wf.from_dlpack(copied).tolist() == wf.from_dlpack(copied.__dlpack__()).tolist() == [2.5, 2.5, 2.5]
        assert numpy.from_dlpack(copied, device="cpu").tolist() == numpy.array(copied).tolist() == [2.5, 2.5, 2.5]
        with pytest.raises(BufferError, match="use cpu"):
            copied.__dlpack__(dl_device=(1, 0), copy=False)
        for stream in (0, -2, "default", 2**64):
            with pytest.raises(BufferError, match="is no stream"):
                copied.__dlpack__(stream=stream)
        with pytest.raises(wf.Error, match="index 7 is out of range"):
            other.from_dlpack(copied.index_select(0, wf.tensor([7], device="cuda")))
        wf.cuda.synchronize()
    """
    run_python(script, **SIMULATED)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs: a GPU, and a PyTorch that is built for it")
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_pytorch_and_warmfuse_see_each_others_queued_work(on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else torch.cuda.default_stream()):
        for step in range(5):
            torch.cuda._sleep(10**7)  # Whatever does not wait for this stream now reads too early.
            theirs = torch.full((1 << 20,), float(step), device="cuda")
            ours = wf.from_dlpack(theirs)
            assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
            assert torch.equal(torch.from_dlpack(ours * 2 + 1), theirs * 2 + 1)
