"""Find the newest checkpoint in the cluster, and check that it belongs to this command."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from elastic_checkpoint import CheckpointFile
from elastic_cluster import Cluster

RECIPE = (
    "arch",
    "weights",
    "image_size",
    "global_batch_size",
    "lr",
    "lr_schedule",
    "warmup_epochs",
    "momentum",
    "weight_decay",
    "seed",
    "epochs",
)


def newest_state(file: CheckpointFile, cluster: Cluster) -> dict[str, Any] | None:
    """Each node reads its own disk, and the one that got furthest sends its state to all."""
    state = file.read() if cluster.local_rank == 0 else None
    position = (state["epochs_done"], state["step"]) if state else (-1, -1)
    run = None  # also for the original's checkpoints, which have no settings
    if state and state["settings"]:
        run = str([state["classes"], {**state["settings"], "epochs": None}])
    positions, damages, runs = zip(*cluster.gather((position, file.damage, run)))
    if len(set(runs) - {None}) > 1:
        raise ValueError(f"the nodes hold different runs in {file.path}; choose another --output")
    damage = list(dict.fromkeys(line for lines in damages for line in lines))
    if max(positions) == (-1, -1):
        if damage:
            raise ValueError(f"{damage[0]}, and no node has another; remove it to start afresh")
        return None
    for line in damage:
        cluster.say(f"warning: {line}; going on from the newest whole checkpoint")
    return cluster.broadcast(state, source=positions.index(max(positions)))


def settle_settings(
    state: dict[str, Any], args: Namespace, classes: list[str], count: int, world_size: int
) -> None:
    """Fill unset flags from the state, refuse changed ones by name, and record them all."""
    saved = {**state["model"], **state["settings"]}
    args.image_size = args.image_size or saved["image_size"]
    args.global_batch_size = (
        args.global_batch_size or saved.get("global_batch_size") or args.batch_size * world_size
    )
    if not state["settings"]:  # a new run, or the original's checkpoint, which records neither
        saved["image_size"] = state["model"]["image_size"] = args.image_size
    now = {name: getattr(args, name) for name in RECIPE}
    changes = [
        f"--{name.replace('_', '-')} {saved[name]}, not {value}"
        for name, value in now.items()
        if saved.get(name, value) != value and not (name == "epochs" and value > saved[name])
    ]
    if (state["classes"] or classes) != classes:
        differing = sorted(set(classes) ^ set(state["classes"]))
        changes.append(f"other classes ({', '.join(differing[:5])})")
    elif saved.get("train_count", count) != count:
        changes.append(f"{saved['train_count']:,} training pictures, not {count:,}")
    if len(classes) > saved["outputs"]:
        changes.append(f"{saved['outputs']:,} outputs, too few for {len(classes):,} classes")
    if changes:
        raise ValueError(
            f"cannot resume {args.checkpoint_file}: it has {'; '.join(changes)}.\n"
            "For a new run, choose another --output."
        )
    state.update(classes=classes, settings={**now, "train_count": count})
