"""Find the newest checkpoint in the cluster, and check that it belongs to this data."""

from __future__ import annotations

from pathlib import Path

from elastic_checkpoint import Checkpoint, CheckpointFile
from elastic_cluster import Cluster
from elastic_flags import Config, add_missing_defaults
from elastic_settings import RECIPE, resumed_values, settings_to_save
from image_folder import VAL_FRACTION
from image_folder.unreadable import UnreadableRecord
from plumbing import UsageError


def newest_state(file: CheckpointFile, cluster: Cluster) -> Checkpoint | None:
    """Each node reads its own disk, and the one that got furthest sends its state to all."""
    state = file.read() if cluster.local_rank == 0 else None
    position = (state["epochs_done"], state["step"]) if state else (-1, -1)
    positions, damages, runs = zip(*cluster.gather((position, file.damage, _identity(state))))
    if len(set(runs) - {None}) > 1:
        raise UsageError(f"the nodes hold different runs in {file.path}; choose another --output")
    damage = list(dict.fromkeys(line for lines in damages for line in lines))
    if max(positions) == (-1, -1):
        if damage:
            raise UsageError(f"{damage[0]}, and no node has another; choose another --output")
        return None
    for line in damage:
        cluster.say(f"warning: {line}; resuming from the newest whole checkpoint")
    return cluster.broadcast(state, source=positions.index(max(positions)))


def _identity(state: Checkpoint | None) -> str | None:
    """What all checkpoints of one run share. The original example's have nothing to compare."""
    if not state or not state["settings"]:
        return None
    settings = {"val_fraction": VAL_FRACTION, **state["settings"], "epochs": None}
    return str([state["classes"], *(settings.get(name) for name in (*RECIPE, "train_count"))])


def share_unreadable_images(folder: Path, cluster: Cluster) -> None:
    """Tell each node of the bad images that others met, so that all list the same training set."""
    record = UnreadableRecord(folder)
    known = record.read()
    for problems in cluster.gather(known):
        for name in problems.keys() - known.keys():
            folder.mkdir(parents=True, exist_ok=True)
            record.add(name, problems[name])


def check_same_data(
    state: Checkpoint, path: Path, classes: list[str], count: int, digest: str | None = None
) -> None:
    """Refuse to resume the checkpoint from `path` on another training set."""
    saved_classes = state["classes"] or classes
    saved_count = state["settings"].get("train_count", count)
    if saved_classes != classes:
        differing = sorted(set(classes) ^ set(saved_classes)) or ["in another order"]
        problem = f"it has other classes ({', '.join(differing[:5])})"
    elif saved_count != count:
        problem = f"it has {saved_count:,} training images, not {count:,}"
    elif (state.get("train_digest") or digest) != digest:
        problem = "the names or labels of the training data have changed"
    elif len(classes) > state["model"]["outputs"]:
        problem = f"it has {state['model']['outputs']:,} outputs for {len(classes):,} classes"
    else:
        return
    raise UsageError(
        f"cannot resume {path}: {problem}.\n"
        "Restore the data, or choose another --output for a new run."
    )


def settle_settings(
    state: Checkpoint, args: Config, classes: list[str], count: int, world_size: int
) -> None:
    """The checks of a resume in one call, which records their outcome in `args` and `state`."""
    add_missing_defaults(args)
    vars(args).update(resumed_values(args, state))
    args.global_batch_size = args.global_batch_size or args.batch_size * world_size
    check_same_data(state, args.checkpoint_file, classes, count, state.get("train_digest"))
    state["model"]["image_size"] = args.image_size
    state["classes"] = classes
    state["settings"] = settings_to_save(args, count)
