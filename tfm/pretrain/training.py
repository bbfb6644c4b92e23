"""The training loop, for any model and prior, on one device or on each of torchrun's."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tfm.models import Checkpoint
from tfm.pretrain.batches import create_seed, prefetch_tables, sample_held_out
from tfm.pretrain.priors import Tables
from tfm.pretrain.recipes import Recipe
from tfm.storage import PathLike

REPORT_INTERVAL = 100  # steps between held-out scores and checkpoints


class Report(NamedTuple):
    step: int
    seconds: float  # spent on training steps so far
    loss: float  # mean since the previous report
    accuracy: float | None  # on held-out tables of the prior; None for regression
    held_out_loss: float | None = None  # None in the checkpoints of release 0.1.0


def compute_query_outputs(model: nn.Module, tables: Tables, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return fp32 outputs `[queries, outputs]`, -inf beyond a table's classes, and the targets `[queries]`."""
    x, y, classes = (torch.as_tensor(tensor).to(device) for tensor in (tables.x, tables.y, tables.classes))
    outputs, targets = model(x, y[:, : tables.context_rows]), y[:, tables.context_rows :]
    min_outputs = max(1, int(torch.as_tensor(tables.classes).max()))
    if not isinstance(outputs, Tensor) or outputs.shape[:-1] != targets.shape or outputs.shape[-1] < min_outputs:
        actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ValueError(
            f"the model must return [{len(x)} tables, {targets.shape[1]} query rows, at least {min_outputs} outputs], "
            f"got {actual}"
        )
    outputs = outputs.float()
    if not tables.is_regression:
        unused = torch.arange(outputs.shape[-1], device=device) >= classes[:, None, None]
        outputs = outputs.masked_fill(unused, -math.inf)
    return outputs.flatten(0, 1), targets.flatten()


def _compute_loss(recipe: Recipe, model: nn.Module, tables: Tables, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the loss, and whether each query row's largest output is its label."""
    with torch.autocast(device.type, torch.bfloat16, enabled=recipe.dtype == "bfloat16"):
        outputs, targets = compute_query_outputs(model, tables, device)
    if recipe.loss is not None:
        loss = recipe.loss(outputs, targets)
    elif not tables.is_regression:
        loss = F.cross_entropy(outputs, targets)
    elif outputs.shape[1] == 1:
        loss = F.mse_loss(outputs[:, 0], targets.float())
    else:
        raise ValueError(f"regression with {outputs.shape[1]} outputs needs Recipe(loss=...); the default takes one")
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        raise ValueError(f"the loss must be a scalar tensor, got {getattr(loss, 'shape', type(loss).__name__)}")
    return loss, outputs.argmax(-1) == targets


@torch.no_grad()
def _score_held_out(
    recipe: Recipe, model: nn.Module, batches: list[Tables], device: torch.device
) -> tuple[float | None, float]:
    """Return the accuracy and the loss."""
    model.eval()
    losses, is_correct = zip(*(_compute_loss(recipe, model, tables, device) for tables in batches), strict=True)
    model.train()
    accuracy = None if batches[0].is_regression else float(torch.cat(is_correct).float().mean())
    return accuracy, float(torch.stack(losses).mean())


def _get_learning_rate(recipe: Recipe, step: int) -> float:
    warm_up = min(1.0, step / (0.03 * recipe.steps))
    return recipe.learning_rate * warm_up * 0.5 * (1 + math.cos(math.pi * (step - 1) / recipe.steps))


def _restore_state(path: PathLike, recipe: Recipe, model: nn.Module, optimizer: torch.optim.Optimizer) -> list[Report]:
    if differences := recipe.find_differences(Checkpoint.load_training(path).get("recipe", {})):
        raise ValueError(f"cannot resume {path} with another recipe: {'; '.join(differences)}")
    saved = Checkpoint.load(path, type(model))
    model.load_state_dict(saved.model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.optimizer})
    return [Report(*report) for report in saved.training["history"]]


def _check_output_path(out: PathLike | None, resume: bool) -> None:
    if out is None:
        if resume:
            raise ValueError("resume=True requires a checkpoint path, got out=None")
    elif not Path(out).resolve().parent.is_dir():
        raise FileNotFoundError(f"the parent directory of {out} does not exist")
    elif Path(out).exists() and not resume:
        raise FileExistsError(f"{out} exists: resume it, or choose another name")


@contextlib.contextmanager
def _join_process_group(device: torch.device) -> Iterator[tuple[int, int]]:
    """Yield this process's rank and the rank count. A group that the caller has created is used as it is."""
    with contextlib.ExitStack() as stack:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            stack.callback(dist.destroy_process_group)
        yield (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _run_step(
    recipe: Recipe, model: nn.Module, optimizer: torch.optim.Optimizer, tables: Tables, step: int, device: torch.device
) -> float:
    """Take one optimizer step, and return the loss, averaged over the ranks."""
    optimizer.param_groups[0]["lr"] = _get_learning_rate(recipe, step)
    optimizer.zero_grad()
    loss, _ = _compute_loss(recipe, model, tables, device)
    loss.backward()
    gradient_norm, loss = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), loss.detach()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        dist.all_reduce(loss.div_(dist.get_world_size()))
    if not (loss + gradient_norm).isfinite():
        raise FloatingPointError(
            f"the loss or its gradient became NaN or infinite at step {step}; "
            f"try a learning rate below {recipe.learning_rate}"
        )
    optimizer.step()
    return loss.item()


def _train_rank(
    recipe: Recipe,
    out: PathLike | None,
    resume: bool,
    device: torch.device,
    on_step: Callable[[int, list[Report]], None] | None,
    rank: int,
    rank_count: int,
) -> Checkpoint:
    if recipe.batch_size % rank_count:
        raise ValueError(f"batch_size must be a multiple of the {rank_count} processes, got {recipe.batch_size}")
    _seed_generators(device, recipe.seed)
    model = recipe.create_model().to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    history = _restore_state(out, recipe, model, optimizer) if resume and out is not None else []
    last_step, seconds = history[-1][:2] if history else (0, 0.0)
    held_out, losses = sample_held_out(recipe.prior), []
    training = {"recipe": recipe.describe(), "history": history, "is_regression": held_out[0].is_regression}
    replica = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if rank_count > 1 else model

    steps = range(last_step + 1, recipe.steps + 1)
    with contextlib.closing(prefetch_tables(recipe.prior, recipe.batch_size, recipe.seed, steps)) as batches:
        for step in steps:
            started = time.perf_counter()
            _seed_generators(device, create_seed(recipe.seed, step, rank, 1))  # for dropout, so that a run resumes
            # Every rank draws the whole batch, so that the tables do not depend on the rank count.
            tables = next(batches).select(slice(rank, None, rank_count))
            losses.append(_run_step(recipe, replica, optimizer, tables, step, device))
            seconds += time.perf_counter() - started
            if step % REPORT_INTERVAL == 0 or step == recipe.steps:
                scores = _score_held_out(recipe, model, held_out, device)
                history.append(Report(step, seconds, sum(losses) / len(losses), *scores))
                losses.clear()
                if out is not None and rank == 0:
                    # A finished run needs no optimizer state, which is two thirds of the file.
                    state = optimizer.state_dict()["state"] if step < recipe.steps else {}
                    Checkpoint(model, training, state, recipe.config).save(out)
            if on_step is not None:
                on_step(step, history)
    if rank_count > 1:
        dist.barrier()  # the file exists when any rank returns
    return Checkpoint(model.eval(), training, config=recipe.config)


@torch.enable_grad()
def train(
    recipe: Recipe,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    device: torch.device | str = "cpu",
    on_step: Callable[[int, list[Report]], None] | None = None,
) -> Checkpoint:
    """Train a model on synthetic tables. Under torchrun, the processes share each batch.

    Args:
        recipe: The model, the prior, the loss and the schedule.
        out: Checkpoint path. It is rewritten at every report.
        resume: Whether to continue from the checkpoint at `out`.
        device: Device to train on. Under torchrun, `cuda` is each process's own GPU.
        on_step: Called after each step, with its number and the reports so far.
    """
    _check_output_path(out, resume)
    device = torch.device(device)
    gpus = []
    if device.type == "cuda":
        default_index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        gpus = [device := torch.device("cuda", default_index if device.index is None else device.index)]
    with (
        torch.cuda.device(device.index if gpus else -1),
        torch.random.fork_rng(gpus),
        _join_process_group(device) as (rank, rank_count),
    ):
        return _train_rank(recipe, out, resume, device, on_step, rank, rank_count)
