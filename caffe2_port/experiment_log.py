"""Caffe2's experiment log, with the same file name and columns, so existing scripts can read it.

Unlike Caffe2's, it is written once for the whole job, into the run folder. Its loss and accuracy
cover the whole epoch on all devices, and its counts include the images of all shards.
"""

from __future__ import annotations

import time
from argparse import Namespace

from common.accuracy import Scorecard, Scores

from flags import plain
from model import network_name


class ExperimentLog:
    def __init__(self, args: Namespace, step: int) -> None:
        model, rate = network_name(args), args.base_learning_rate
        # Caffe2 wrote two decimals, which would show a small learning rate as 0.00.
        rate_text = f"{rate:.2f}" if round(rate, 2) == rate else f"{rate:g}"
        name = f"{model}_gpu{args.num_gpus}_b{args.batch_size}_L{args.num_labels}_lr{rate_text}"
        self.path = args.output / f"{name}_v2_{time.strftime('%Y%m%d_%H%M%S')}.log"
        self.flags = f"# {Namespace(**plain(vars(args)))}"  # as Caffe2 printed them
        self.global_batch_size = args.batch_size * args.num_shards
        self.step = step
        self.opened = self.logged = time.monotonic()

    def add(
        self, epoch: int, step: int, rate: float, train: Scores, test: Scorecard | None
    ) -> None:
        now, inputs = time.monotonic(), (step - self.step) * self.global_batch_size
        row = {
            "time_spent": now - self.logged,
            "cumulative_time_spent": now - self.opened,
            "input_count": inputs,
            "cumulative_input_count": step * self.global_batch_size,
            "cumulative_batch_count": step - 1,
            "inputs_per_sec": inputs / (now - self.logged),
            "accuracy": train.top1 / 100,
            "epoch": epoch - 1,
            "learning_rate": rate,
            "loss": train.loss,
            "top1_test_accuracy": test.scores.top1 / 100 if test else -1,
            "top5_test_accuracy": test.scores.top5 / 100 if test else -1,
        }
        self.step, self.logged = step, now
        with self.path.open("a", encoding="utf-8") as file:
            if file.tell() == 0:
                print(self.flags, ",".join(row), sep="\n", file=file)
            print(*row.values(), sep=",", file=file)
