"""The memory and disk that a cell needs, and whether any machine has them."""

from __future__ import annotations

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from bench.api.needs import Need
from bench.api.replica import LOGITS_AT_ONCE
from bench.common import distributed
from bench.common.errors import InputError
from bench.common.files import size
from bench.models.float32_loss import HELD_VALUES
from bench.models.hardware import usable_gpus
from bench.runner.fit.outlook import Outlook, Stretch
from bench.serving.activation_cache import DISK_BYTES
from bench.training.loop import pass_tokens

if TYPE_CHECKING:
    from bench.runner.cells import Cell
    from bench.runner.corpus import Corpus

log = logging.getLogger(__name__)

PROCESS_BYTES = 1.0e9
"""The libraries, the datasets and the tokenized queries."""
DRIVER_BYTES = 1.0e9
"""What a GPU's libraries take of main memory."""
SCORING_BYTES = 0.5e9
DOUBT = 0.8
"""A cell is refused only if even this share of its estimate is too much."""


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: float
    gpus: int = 0
    gpu_memory: float = math.inf
    disk: float = math.inf

    @classmethod
    def here(cls, folder: Path) -> Machine:
        limit, gpus = Path("/sys/fs/cgroup/memory.max"), usable_gpus()
        allowed = float(limit.read_text().replace("max", "inf")) if limit.exists() else math.inf
        each = min((torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpus)), default=math.inf)
        free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
        return cls(torch.get_num_threads(), min(psutil.virtual_memory().total, allowed), gpus, each, free)

    def holds(self, footprint: Footprint) -> bool:
        memory = DOUBT * footprint.memory <= self.memory and DOUBT * footprint.gpu_memory <= self.gpu_memory
        return memory and footprint.gpus <= self.gpus


@dataclass(frozen=True)
class Footprint:
    """In bytes, of one machine."""

    memory: float
    gpus: int
    gpu_memory: float
    """Of each GPU."""
    disk: float


def estimate(outlook: Outlook, shards: int) -> Footprint:
    shape, here = outlook.shape, distributed.on_this_machine(shards)
    inner = shape.layers * shape.layer_parameters
    held = (shape.parameters - inner + inner / shards) / shape.parameters
    victim = shape.parameters * outlook.itemsize * held * (2 if outlook.outline.releases else 1)
    secured = outlook.parameters(outlook.outline.secured)
    # In one process, a replica has the served model's public weights in common with it. Of a 16-bit model, only
    # the layers' linear modules: the rest is widened, and narrowed again to be scored.
    trained = max((outlook.parameters(stretch.work.trains) for stretch in outlook.stretches), default=0)
    widened = (shape.parameters - shape.layers * shape.linear_parameters) * (outlook.itemsize < 4)
    own = min(max(secured, trained) + widened, shape.parameters)
    own = own if shards == 1 else shape.parameters * held
    replica = 4 * own
    scoring = SCORING_BYTES + (0 if outlook.itemsize == 4 and shards == 1 else own * outlook.itemsize)
    working = max([scoring, *(_training(outlook, stretch, shards, held) for stretch in outlook.stretches)])
    gathered = 2 * 4 * shape.layer_parameters * (shards > 1)
    if not outlook.rules.scores_tasks and not any(stretch.work.runs for stretch in outlook.stretches):
        replica, working = 0, SCORING_BYTES
    # `Context.loss` holds in float32 the embeddings, the head, one whole layer and the states that wait for the next.
    measuring = shape.parameters - inner + shape.layer_parameters + max(HELD_VALUES, shape.layer_parameters) / shards
    redrawn = 4 * measuring if outlook.outline.redraws else 0
    each = victim + gathered + max(redrawn + SCORING_BYTES, replica + working if outlook.applies else 0)
    answers = min(DISK_BYTES, sum(2 * s.asked * shape.width * outlook.itemsize for s in outlook.stretches))
    disk = (
        answers + (2 * 12 + 4 * len(outlook.stretches[1:])) * trained
    )  # A checkpoint is there twice as it is replaced.
    # Each process reads the public base whole into main memory, whatever the device.
    base = (
        shape.parameters
        * outlook.itemsize
        * (outlook.applies and (Need.BASE in outlook.attack.needs or outlook.scores_base))
    )
    if outlook.device == "cpu":
        return Footprint(here * (PROCESS_BYTES + each + base), 0, 0, disk)
    host = DRIVER_BYTES + PROCESS_BYTES + _passing_through(outlook, held, trained, base)
    return Footprint(here * host, here * outlook.device.startswith("cuda"), each, disk)


def _passing_through(outlook: Outlook, held: float, trained: float, base: float) -> float:
    """The most that a process keeps in main memory on its way to or from a GPU."""
    shape = outlook.shape
    # A lone process loads the whole model before it moves it. Sharded ones read only their own rows.
    loading = shape.parameters * outlook.itemsize * held
    # A replica's weights are drawn here in float32, one at a time. The head's, or a layer's, bound the largest.
    drawn = 4 * max(shape.head_flops / 2, shape.layer_parameters)
    checkpoint = 12 * held * trained  # The weights and AdamW's moments are copied out all at once.
    return max(loading, base + max(drawn, checkpoint))


def _training(outlook: Outlook, stretch: Stretch, shards: int, held: float) -> float:
    """Gradients, AdamW's moments, activations and logits."""
    shape, work = outlook.shape, stretch.work
    through = outlook.backward_through(work)
    # The longest of a run's batches sets the peak.
    usual = pass_tokens(outlook.device, outlook.layers(work.trains) / shape.layers)
    tokens = min(2 * work.step_tokens, outlook.settings.pass_tokens or usual) / shards
    layer = tokens * (10 * shape.width + 4 * shape.mlp_width) * (2.6 if outlook.autocast else 4)
    layer += 2 * shape.layer_parameters * outlook.autocast
    layers = outlook.layers(through)
    activations = layer * layers if shards == 1 else layer + layers * tokens * shape.width * 4
    logits = (4 * 4 * LOGITS_AT_ONCE + 2 * shape.head_flops * outlook.has_head(work.trains)) * outlook.has_head(through)
    return 12 * held * outlook.parameters(work.trains) + activations + logits + 4 * work.kept_values * stretch.asked


def outlook_of(cell: Cell, corpus: Corpus) -> Outlook:
    setup = cell.setup
    queries = corpus.sizes(cell.budget.query_tokens)
    return Outlook(
        setup.settings, setup.shape, setup.device, setup.dtype, cell.defense, cell.attack, *queries, bool(setup.base)
    )


def footprint_of(cell: Cell, corpus: Corpus, shards: int) -> Footprint:
    return estimate(outlook_of(cell, corpus), shards)


def fitting(cells: Sequence[Cell], corpus: Corpus, machines: Sequence[Machine], shards: int) -> list[Cell]:
    """Of one setup's cells. One that can't fit is an error, unless only `auto` asked for it and another can run.

    A cheaper attack may well break that defense. If none does, its row stays open.
    """
    outlooks = {cell: outlook_of(cell, corpus) for cell in cells}
    # The dearest case is no ground to refuse on.
    problems = {cell: misfit(replace(own, idle=not own.declared), machines, shards) for cell, own in outlooks.items()}
    found = [cell for cell in cells if not problems[cell]]
    for cell in (cell for cell in cells if problems[cell]):
        named = " against ".join(reversed(cell.labels))
        if not (cell.auto and found):
            raise InputError(f"{named} on {cell.setup.source.name} {problems[cell]}")
        log.warning("`auto` leaves out %s, which %s", named, problems[cell])
    disk = max(estimate(outlooks[cell], shards).disk for cell in found)
    if machines and disk > (free := max(machine.disk for machine in machines)):
        log.warning("Checkpoints need %s, and %s is free. Cells may not be able to resume.", size(disk), size(free))
    return found


def misfit(outlook: Outlook, machines: Sequence[Machine], shards: int) -> str | None:
    """Why no machine can hold the cell, and what would help."""

    def fits(tried: Outlook, count: int) -> bool:
        return any(machine.holds(estimate(tried, count)) for machine in machines)

    if fits(outlook, shards):
        return None
    footprint = estimate(outlook, shards)
    gpus = max((machine.gpus for machine in machines), default=0)
    if footprint.gpus > gpus:
        return f"needs {footprint.gpus} GPUs, and no machine has over {gpus}. Lower --shards, or give --device cpu."
    if footprint.gpu_memory * DOUBT > (each := max((machine.gpu_memory for machine in machines), default=math.inf)):
        lack = f"needs about {size(footprint.gpu_memory)} on each GPU, which has {size(each)}"
        enough = next((n for n in range(shards, 1025) if estimate(outlook, n).gpu_memory <= each), None)
        fixes = [f"--shards {enough}" if enough <= gpus else f"{enough} such GPUs under torchrun"] if enough else []
    else:
        most = max((machine.memory for machine in machines), default=0)
        lack, fixes = f"needs about {size(footprint.memory)} of memory, and no machine has over {size(most)}", []
    if fits(replace(outlook, dtype="bfloat16"), shards):
        fixes.append("--dtype bfloat16")
    if fits(replace(outlook, idle=True), shards):
        fixes.append("an attack that trains fewer weights")
    fixes.append("a smaller --model")
    return f"{lack}. Try {', or '.join(fixes)}. `bench run --no-check-fit` runs it all the same."
