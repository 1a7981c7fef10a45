"""From the flags to a model and its data: for a new run, for a resume, or for --evaluate."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.locking import refuse_other_run, run_folder

import seams
from elastic_checkpoint import (
    BEST_NAME,
    EXAMPLE,
    FORMAT_VERSION,
    Checkpoint,
    CheckpointFile,
    new_state,
    read_checkpoint,
)
from elastic_cluster import Cluster
from elastic_datasets import Datasets, FolderDataset, Split, adopt
from elastic_flags import NEW_HEAD_LR_FACTOR, RUNS, Config
from elastic_lock import FolderLocks
from elastic_model import adapt, load_pretrained, load_strictly
from elastic_resume import check_same_data, newest_state, share_unreadable_images
from elastic_settings import evaluation_values, new_run_values, resumed_values, settings_to_save
from elastic_weight_sources import Pretrained, fetch_weights
from image_folder.transforms import ValTransform
from plumbing import UsageError, given_flags

CreateDatasets = Callable[[Config], Datasets]
CreateModel = Callable[[Config, int], nn.Module]


class Start(NamedTuple):
    model: nn.Module
    train: Split
    val: Split
    classes: list[str]
    checkpoint: Checkpoint  # without the weights, which are in the model
    file: CheckpointFile


def start_training(
    args: Config,
    cluster: Cluster,
    locks: FolderLocks,
    create_datasets: CreateDatasets,
    create_model: CreateModel,
) -> Start:
    """Resume from the newest checkpoint, or else begin. Fills in the rest of `args`."""
    folders = sorted({args.output, args.checkpoint_file.parent})
    file = CheckpointFile(args.checkpoint_file)
    found = _find_checkpoint(file, args, cluster, locks)
    pretrained = fetch_weights(args.weights, args.arch) if args.weights and not found else None
    vars(args).update(resumed_values(args, found) if found else new_run_values(args, pretrained))
    args.global_batch_size = args.global_batch_size or args.batch_size * cluster.world_size

    share_unreadable_images(args.output, cluster)
    train, val, classes = _create_data(create_datasets, args, cluster)
    digest = train.digest()
    each_ranks_data = cluster.gather((digest, len(train), len(val), *classes))
    if len(set(each_ranks_data)) > 1:
        raise UsageError(f"the nodes do not all have the same images in {args.data}")

    if found:
        check_same_data(found, file.path, classes, len(train), digest)
        model = restore(create_model, args, found, _sample(val), cluster.say)
    else:
        model = _create_model(create_model, args, len(classes), _sample(val))
    if pretrained:
        new_head = _start_fine_tuning(model, pretrained, args, classes, cluster.say)
        if new_head and given_flags(args).keys().isdisjoint({"lr", "head_lr_factor"}):
            args.head_lr_factor = NEW_HEAD_LR_FACTOR[args.optimizer]
    locks.add(folders)  # last, so that a mistake leaves no folder behind

    checkpoint = found or new_state({"outputs": len(classes)}, classes)
    _describe(checkpoint, args, model, val, classes)
    checkpoint["settings"] = settings_to_save(args, len(train))
    checkpoint["train_digest"] = digest
    return Start(model, train, val, classes, checkpoint, file)


def start_evaluation(
    args: Config,
    cluster: Cluster,
    locks: FolderLocks,
    create_datasets: CreateDatasets,
    create_model: CreateModel,
) -> Start:
    """Rebuild the model of --evaluate, and claim a folder. Fills in the rest of `args`."""
    assert args.evaluate
    found = read_checkpoint(args.evaluate)
    vars(args).update(evaluation_values(args, found))
    args.global_batch_size = args.global_batch_size or args.batch_size
    args.saved_digest = found.get("train_digest")
    _, val, classes = _create_data(create_datasets, args, cluster)
    if (found["classes"] or classes) != classes:
        raise UsageError(f"{args.evaluate} was trained on other classes than create_datasets gives")
    model = restore(create_model, args, found, _sample(val), cluster.say)
    if cluster.rank == 0:
        claim = run_folder(args.output, RUNS / "evaluations", "*.pth.tar", False, EXAMPLE)
        args.output = locks.enter_context(claim)

    checkpoint = new_state(found["model"], classes)
    _describe(checkpoint, args, model, val, classes)
    return Start(model, val, val, classes, checkpoint, CheckpointFile(args.evaluate))


def _find_checkpoint(
    file: CheckpointFile, args: Config, cluster: Cluster, locks: FolderLocks
) -> Checkpoint | None:
    """The run's newest checkpoint on any node. Without one, the folders must hold no other run."""
    if file.path.is_dir():
        raise UsageError(f"--checkpoint-file {file.path} is a folder")
    refuse_other_run(args.output, EXAMPLE, resume=True)
    locks.add(folder for folder in sorted({args.output, file.path.parent}) if folder.is_dir())
    found = newest_state(file, cluster)
    best = file.path.with_name(BEST_NAME)
    if best.exists() and not found:
        raise FileExistsError(f"{best} is another run's; move it, or choose another folder")
    refuse_other_run(args.output, EXAMPLE, resume=found is not None)
    return found


def _create_data(
    create_datasets: CreateDatasets, args: Config, cluster: Cluster
) -> tuple[Split, Split, list[str]]:
    seams.seed_everything(args.seed)  # so that a random split is the same on every rank and start
    with cluster.printing_once():
        datasets = create_datasets(args)
    if not isinstance(datasets, tuple) or len(datasets) != 3:
        raise UsageError("create_datasets must return (training set, validation set, class names)")
    train, val, names = datasets
    classes = [str(name) for name in names]
    val = adopt(val, args, len(classes))
    train = val if args.evaluate else adopt(train, args, len(classes))
    return train, val, classes


def _sample(dataset: Split) -> Tensor:
    """A batch of two blank inputs, of the shape that the model will get."""
    return torch.zeros(2, *dataset.blank.shape)


def _create_model(
    create_model: CreateModel, args: Config, outputs: int, sample: Tensor
) -> nn.Module:
    torch.manual_seed(args.seed)
    model = create_model(args, outputs)
    seams.choose_memory_format(model, sample, outputs)
    return model


def restore(
    create_model: CreateModel,
    args: Config,
    checkpoint: Checkpoint,
    sample: Tensor,
    say: Callable[[str], None],
) -> nn.Module:
    """create_model's model, with the weights moved out of the checkpoint into it."""
    if checkpoint["classes"] is None:
        say(
            "note: this checkpoint has 1,000 outputs and no class names; its head is kept, "
            "with the sorted class folders as its first outputs"
        )
    model = _create_model(create_model, args, checkpoint["model"]["outputs"], sample)
    seams.check_layers(model, checkpoint.get("layers"))
    weights = checkpoint.pop("state_dict")
    if args.image_size != checkpoint["model"]["image_size"]:
        weights = adapt(model, weights, args.image_size)
    load_strictly(model, weights, "the checkpoint")
    return model


def _start_fine_tuning(
    model: nn.Module,
    pretrained: Pretrained,
    args: Config,
    classes: list[str],
    say: Callable[[str], None],
) -> bool:
    """Load the weights, and say what had to be assumed. Return whether the head is new."""
    new_head = load_pretrained(model, pretrained, args.image_size, classes, say)
    if not pretrained.preprocessing:
        say(f"note: {pretrained.name} does not state its preprocessing; check the line below")
    if args.transform_input and not pretrained.arch:
        say("note: the model rescales its input, as torchvision's weights for it expect")
    has_layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in model.modules())
    if has_layer_norm and args.optimizer == "sgd" and "optimizer" not in given_flags(args):
        say("note: ViTs and ConvNeXts are usually fine-tuned with --optimizer adamw")
    return new_head


def _describe(
    checkpoint: Checkpoint, args: Config, model: nn.Module, val: Split, classes: list[str]
) -> None:
    """Record in the checkpoint how to build the model again, and how to prepare its input."""
    checkpoint["model"].update(
        arch=args.arch,
        image_size=args.image_size,
        transform_input=args.transform_input,
        timm_options=args.timm_options,
    )
    checkpoint["format_version"] = FORMAT_VERSION
    checkpoint["layers"] = seams.count_layers(model)
    checkpoint["classes"] = classes
    checkpoint["preprocessing"] = args.preprocessing._asdict()
    built_in = isinstance(val, FolderDataset) and isinstance(val.transform, ValTransform)
    checkpoint["own_input_shape"] = None if built_in else list(val.blank.shape)
