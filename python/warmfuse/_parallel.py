"""Data, sharded, tensor and pipeline parallelism. The work is done by the classes of warmfuse/distributed.h."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import TracebackType

from . import _core
from ._core import DType, Error, Stats, Tensor, collective
from ._core.collective import ProcessGroup
from ._creation import Place
from ._modes import _Mode
from .nn import Linear, Module, Parameter
from .optim import Optimizer

__all__ = [
    "ColumnParallelLinear",
    "DataParallel",
    "Pipeline",
    "RowParallelLinear",
    "barrier",
    "chunk_scope",
    "get_rank",
    "get_world_size",
    "shard_scope",
    "unshard",
]

#: How long a rank that has failed may take over its own exit, while the others wait for it.
_GRACE_SECONDS = 3


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's number in the group, or in the job."""
    return (group or ProcessGroup()).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of processes in the group, or in the job."""
    return (group or ProcessGroup()).size()


def barrier(group: ProcessGroup | None = None) -> None:
    """Returns once every rank has called it."""
    (group or ProcessGroup()).barrier()


def _members(model: Module) -> _core.Members:
    return _core.Members(dict(model.named_buffers()), dict(model.named_parameters()))


class DataParallel:
    """From now on, every `backward()` ends with the model's gradients averaged over the ranks. It wraps nothing.

    It copies rank 0's parameters and buffers to the others. `sharding` says what the ranks divide among them: "none",
    "optimizer_state", "gradients" or "parameters", of which each includes those before it.

    It lasts until `close()` or the end of its `with` statement, whether or not you keep it: the ranks' garbage
    collectors would not end it at the same step.
    """

    def __init__(
        self,
        model: Module,
        group: ProcessGroup | None = None,
        *,
        sharding: str = "none",
        min_sharded_elements: int = collective._MIN_SHARDED_ELEMENTS,
        broadcast_buffers: bool = True,
        grouping: str = "by_size",
        size_limit: int = collective._SIZE_LIMIT,
        count_limit: int | None = None,
    ) -> None:
        self._native = collective._DataParallel(
            _members(model),
            group or ProcessGroup(),
            grouping,
            size_limit,
            count_limit,
            broadcast_buffers,
            sharding,
            min_sharded_elements,
        )

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Within it, gradients only accumulate on each rank. The next exchange takes their sum."""
        return _Mode(lambda: self._native.no_sync().close)

    def close(self) -> None:
        """Ends the averaging. What is sharded stays so."""
        self._native.close()

    def __enter__(self) -> "DataParallel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class shard_scope(_Mode):
    """Shards each parameter that a module is given, so that no rank holds the whole model while it is made."""

    def __init__(self, group: ProcessGroup | None = None, min_elements: int = collective._MIN_SHARDED_ELEMENTS) -> None:
        chosen = group or ProcessGroup()
        super().__init__(lambda: collective._ShardScope(chosen, min_elements).close)


def unshard(model: Module) -> None:
    """Makes the parameters whole on every rank, so that one can use the model alone. Every rank must call it."""
    collective._unshard(_members(model))


class _SplitLinear(Module):
    weight: Parameter
    bias: Parameter | None

    def _start(self, in_features: int, out_features: int, group: ProcessGroup | None) -> None:
        self.in_features, self.out_features, self.group = in_features, out_features, group or ProcessGroup()

    def _share(self, whole: Tensor, dim: int) -> Parameter:
        share = Parameter(collective._share_of(whole, dim, self.group))
        collective.mark_sharded(share, self.group, dim)
        return share

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, ranks={self.group.size()}"


class ColumnParallelLinear(_SplitLinear):
    """Each rank computes its share of the outputs, from an input that is equal on all.

    From one seed, the shards are the parts of the `Linear` that one process would make.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Place = None,
        dtype: DType | None = None,
        *,
        group: ProcessGroup | None = None,
        gather_output: bool = False,
    ) -> None:
        self._start(in_features, out_features, group)
        collective._check_splits(type(self).__name__, "out_features", out_features, self.group)
        whole = Linear(in_features, out_features, bias, device, dtype)
        self.weight = self._share(whole.weight, 0)
        self.bias = None if whole.bias is None else self._share(whole.bias, 0)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        return collective._column_parallel_linear(input, self.weight, self.bias, self.group, self.gather_output)


class RowParallelLinear(_SplitLinear):
    """Each rank takes its share of the inputs, as a column-parallel layer leaves it, and all get the whole result."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Place = None,
        dtype: DType | None = None,
        *,
        group: ProcessGroup | None = None,
    ) -> None:
        self._start(in_features, out_features, group)
        collective._check_splits(type(self).__name__, "in_features", in_features, self.group)
        whole = Linear(in_features, out_features, bias, device, dtype)
        self.weight = self._share(whole.weight, 1)
        self.bias = whole.bias

    def forward(self, input: Tensor) -> Tensor:
        return collective._row_parallel_linear(input, self.weight, self.bias, self.group)


class chunk_scope(_Mode):
    """Puts ops in a chunk of the pipeline. Chunk c runs on stage c mod stages."""

    def __init__(self, chunk: int) -> None:
        super().__init__(lambda: collective._ChunkScope(chunk).close)


class Pipeline:
    """Runs a model's chunks on different ranks. Every rank makes the same model, and calls this with the same batch.

    `loss` takes the tensors of one micro-batch, and returns a single number. It may not read values or change tensors
    in place. `schedule` is "1f1b", "f_then_b" or "interleaved".
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        group: ProcessGroup | None = None,
        *,
        schedule: str = "1f1b",
        micro_batches: int = 1,
        chunks_per_stage: int = 1,
        disable_passes: Sequence[str] = (),
    ) -> None:
        self._loss = loss
        self._native = collective._Pipeline(
            schedule, micro_batches, chunks_per_stage, group or ProcessGroup(), disable_passes
        )

    def run(self, *batch: Tensor) -> Tensor:
        """Returns the mean loss on every rank. If gradients are on, it adds its gradient to this stage's parameters."""
        return self._native.run(self._loss, batch)

    def step(self, optimizer: Optimizer, *batch: Tensor) -> Tensor:
        """`zero_grad`, `run`, and the optimizer's step."""
        optimizer.zero_grad()
        loss = self.run(*batch)
        optimizer.step()
        return loss

    def share_parameters(self) -> None:
        """Copies each trained parameter and its optimizer's state from its stage to the others."""
        self._native.share_parameters()

    def stats(self) -> Stats:
        """What this stage has done."""
        return self._native.stats()


def _end_job_on_uncaught_exceptions() -> None:
    """Python would wait for its other threads before it exits, and the other ranks for this one until their timeout."""
    previous = sys.excepthook

    def end_job(kind: type[BaseException]) -> None:
        try:
            _core.wait_for_checkpoint()
        except Error as error:
            print(error, file=sys.stderr)
        finally:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            collective._end_job(f"its threads have not stopped after an uncaught {kind.__name__}")

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if collective._has_joined_job():
            print(f"warmfuse: rank {get_rank()} ends the job: an uncaught {kind.__name__}", file=sys.stderr)
            timer = threading.Timer(_GRACE_SECONDS, end_job, (kind,))
            timer.daemon = True
            timer.start()

    sys.excepthook = hook


if collective._is_launched():
    _end_job_on_uncaught_exceptions()
