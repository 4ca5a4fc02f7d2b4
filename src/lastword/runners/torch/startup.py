"""Starting the fastest runner that gives a model's own logits.

There are hundreds of architectures, and more in each release of transformers. So a runner is not
trusted with a model until it has matched that model's plain forward pass on a short trial.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import torch

from lastword import logs
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError
from lastword.runners import machine
from lastword.runners.interface import PreparedRunner, Segment
from lastword.runners.torch import attention, devices
from lastword.runners.torch.blueprint import Blueprint, first_line
from lastword.runners.torch.model import Model
from lastword.runners.torch.onednn import use_onednn
from lastword.runners.torch.paged import PagedRunner
from lastword.runners.torch.stateful import StatefulRunner
from lastword.runners.torch.survey import survey
from lastword.settings import EngineSettings

TorchRunner = PagedRunner | StatefulRunner
_TRIAL_STEPS = ((0, 5), (5, 11), (11, 12))
"""The tokens of each step: a prefill, a prefill that continues it, and a decode step."""
_TOLERANCE = {torch.float32: 0.002, torch.bfloat16: 0.2}
"""As a share of the logits' spread. Rounding to bfloat16 alone gives GPT-2 over 0.05."""


def prepare(
    checkpoint: Checkpoint, settings: EngineSettings, device_name: str | None
) -> PreparedRunner:
    device = devices.find(device_name)
    dtype = devices.dtype_for(device)
    blueprint = Blueprint(checkpoint, dtype, trusted=settings.trust_remote_code)
    room = devices.memory(device)
    machine.check_room(checkpoint.source, blueprint.weight_bytes, room, "a smaller model")

    def start() -> TorchRunner:
        torch.set_num_threads(settings.threads or machine.cores())
        with devices.working_on(device):
            return _start(blueprint.build(device), settings, _TOLERANCE[dtype])

    name = f"torch/{device.type}/{str(dtype).removeprefix('torch.')}"
    return PreparedRunner(name, blueprint.vocabulary_size, start)


def _start(model: Model, settings: EngineSettings, tolerance: float) -> TorchRunner:
    seeded = torch.Generator().manual_seed(0)
    _, length = _TRIAL_STEPS[-1]
    tokens = torch.randint(model.vocabulary_size, (length,), generator=seeded)
    rows = torch.arange(len(tokens), device=model.device)
    try:
        expected, _ = model.run(tokens.to(model.device), rows, rows, use_cache=False)
    except Exception as error:
        raise ModelError(f"the model's own forward pass fails: {first_line(error)}") from error
    if model.device.type == "cpu":
        use_onednn(model.module)
    reasons: list[str] = []
    for mode, make in _candidates(model, settings):
        try:
            with ExitStack() as undo:
                runner = make()
                undo.callback(runner.close)
                _run_trial(runner, tokens.tolist(), expected.float(), tolerance)
                undo.pop_all()
        except Exception as error:  # Each model's code raises what it likes.
            if (reason := first_line(error)) not in reasons:
                reasons.append(reason)
        else:
            why = "; ".join(reasons) or None
            logs.info("runner started", mode=mode, context=runner.capacity.context, no_faster=why)
            return runner
    raise ModelError(f"the torch runner cannot run this model: {'; '.join(reasons)}")


def _candidates(
    model: Model, settings: EngineSettings
) -> Iterator[tuple[str, Callable[[], TorchRunner]]]:
    """Each mode and how to make its runner, fastest first.

    The model's attention function is switched between yields, so try each before taking the next.
    """
    budget = devices.kv_budget(model.device, settings.kv_cache_mib)

    def paged(runner_class: Callable[..., PagedRunner]) -> PagedRunner:
        return runner_class(model, survey(model), budget, settings.max_batch)

    if model.module.is_backend_compatible():
        model.module.set_attn_implementation(attention.NAME)
        if devices.has_tensor_cores_for_bfloat16(model.device) and find_spec("triton"):
            from lastword.runners.torch.cuda.runner import CudaRunner, GraphRunner

            yield "paged, fused, with CUDA graphs", partial(paged, GraphRunner)
            yield "paged, with the CUDA kernel", partial(paged, CudaRunner)
        yield "paged", partial(paged, PagedRunner)
        model.module.set_attn_implementation("eager")
    yield "a cache for each sequence", partial(StatefulRunner, model, budget, resumes=True)
    yield (
        "a cache for each sequence, extended a token at a time",
        partial(StatefulRunner, model, budget, resumes=False),
    )


def _run_trial(
    runner: TorchRunner, tokens: list[int], expected: torch.Tensor, tolerance: float
) -> None:
    """Raises `ModelError` unless the runner gives the expected logits.

    Each step has a segment of another sequence first, to show up any state that the two share.
    """
    other_blocks, own_blocks = array("i", [0]), array("i", [runner.capacity.block_count - 1])
    room_for_both = runner.capacity.block_count > 1
    for start, end in _TRIAL_STEPS:
        segments = [Segment(tokens[start:end], start, own_blocks, end - start, sequence_id=0)]
        if room_for_both:
            other = Segment(tokens[::-1][start:end], start, other_blocks, wanted=0, sequence_id=1)
            segments.insert(0, other)
        error = _relative_error(runner.forward(segments).rows, expected[start:end])
        if not error < tolerance:  # Written so that NaN fails too.
            raise ModelError("its logits changed")
    runner.release(0)
    runner.release(1)


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The typical row's error, as a share of the spread of its logits."""
    finite = expected[0].isfinite()
    actual, expected = actual[:, finite].float(), expected[:, finite].float()
    errors = (actual - expected).std(-1) / expected.std(-1)
    # Rounding can send a row to another expert. The median passes over such a row, and a row that
    # is alone is allowed five times the error.
    return errors.median() if len(errors) > 1 else errors[0] / 5
