"""The training program, with dropout in its CNN. In the first attempt, rank 0 stalls in mid-epoch.

It then makes $PID_FILE a link to its process id, and waits to be killed.
"""

import faulthandler
import multiprocessing
import os
import signal
from unittest import mock

from torch import nn

import train
from training import architectures
from training.model import residual_cnn
from training.trainer import Trainer


def with_dropout():
    def cnn(*arguments, **options):
        return residual_cnn(*arguments, **options).insert(-1, nn.Dropout())

    return mock.patch.object(architectures, "residual_cnn", cnn)


def step_then_stall(trainer, batch, take_step=Trainer.step):
    take_step(trainer, batch)
    if trainer.progress.step == 9:
        os.symlink(str(os.getpid()), os.environ["PID_FILE"])
        signal.pause()


if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)  # a job that hangs then logs where
    multiprocessing.set_start_method("fork", force=True)  # so the loader's workers import nothing
    if os.environ["RANK"] == os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        Trainer.step = step_then_stall
    with with_dropout():
        train.main()
