"""Where a run starts: its checkpoint, its run folder, and whether the data is still the same."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from common.locking import read_result, run_folder, run_to_resume

from c2_checkpoint import FILE_NAME, Checkpoint, CheckpointFolder, read_checkpoint
from c2_databases import Database
from c2_flags import Config
from image_folder.unreadable import UnreadableRecord

RUNS = Path("runs/caffe2_port")
CHANGED_HINT = "Restore it, or continue in another --output with --load_model_path CHECKPOINT."


def own_checkpoint(args: Config) -> Path | None:
    """The checkpoint that --resume continues.

    With --load_model_path there may be none yet, so that one command serves every start.
    """
    if args.evaluate or not (args.resume or args.file_store_path):
        return None
    place = args.file_store_path or args.output or run_to_resume(RUNS, "*.pt")
    saved = CheckpointFolder(place, _stem(args, place), args.load_model_path)
    newest = saved.newest()
    if not args.resume:
        if newest and not saved.is_source(newest):
            raise FileExistsError(f"{newest} is there; use --resume, or another --save_model_name")
        return None
    if not newest and not args.load_model_path:
        raise ValueError(
            f"--resume found no checkpoint {saved.stem}_<epochs>.pt in {place}; "
            "check --output, --file_store_path and --save_model_name"
        )
    return newest


def _stem(args: Config, folder: Path) -> str:
    """--save_model_name, or if it is left out, the one name that a run folder's files have."""
    if "save_model_name" in args.given or args.file_store_path or args.load_model_path:
        return args.save_model_name  # other jobs' files may lie there too
    matches = [FILE_NAME.fullmatch(path.name) for path in folder.glob("*.pt")]
    stems = {match["stem"] for match in matches if match}
    return stems.pop() if len(stems) == 1 else args.save_model_name


def claim_run_folder(args: Config, own: Path | None) -> AbstractContextManager[Path]:
    """Lock the folder of the run that `own` continues, or else that of a new run."""
    marker, reopen = "*.pt", own is not None
    if own and args.file_store_path and args.output:
        marker = "metrics.jsonl"  # the checkpoints lie elsewhere, and the folder may be new
        reopen = (args.output / marker).exists()
    elif args.resume and not own:
        marker = f"{args.save_model_name}_*.pt"  # --load_model_path's file may lie there
    return run_folder(args.output, RUNS, marker, reopen, "caffe2_port")


def read_own_checkpoint(path: Path, folder: Path) -> Checkpoint:
    """Version 1 kept some settings only in the result.json of a stopped run's `folder`."""
    checkpoint = read_checkpoint(path, training=True)
    if "settings" not in checkpoint:
        raise ValueError(f"{path} is Caffe2's; start from it with --load_model_path")
    flags = read_result(folder).get("flags", {})
    for name in flags.keys() & {"num_epochs", "test_epoch_size", "eval_batch_stats"}:
        checkpoint["settings"].setdefault(name, flags[name])
    return checkpoint


def check_same_data(
    checkpoint: Checkpoint, train: Database | None, folder: Path | None = None
) -> None:
    """Refuse changed training data. A record that stopped the run may be mended or removed."""
    count, now = checkpoint["train_count"], len(train or [])
    places = [name.partition(" of ") for name in UnreadableRecord(folder).read()]
    unreadable = sorted(int(index) for index, _, total in places if int(total) == count)
    if not 0 <= count - now <= len(unreadable):
        raise ValueError(
            f"cannot resume: the run had {count:,} training records, and --train_data has {now:,}."
            f"\n{CHANGED_HINT}"
        )
    if train is None:
        return
    digests = {checkpoint.get("train_digest"), train.digest} - {None}  # either may have none
    checksums = checkpoint.get("train_checksums", [])
    if len(digests) > 1 or not train.has_checksums(checksums, count, unreadable):
        raise ValueError(
            f"cannot resume: the training data in {train.path} has changed since the run began."
            f"\n{CHANGED_HINT}"
        )
