"""Training that receives SIGKILL at a chosen function call or checkpoint write."""

import itertools
import os
import signal
import sys

from ftu.splits.selection import ExtraData
from ftu.training import loop
from ftu.training.cross_validation import cross_validate
from ftu.training.plans import TrainingInputs


def train(config, data, out, *, kill_at_call=None, kill_in_save=None):
    calls, saves = itertools.count(), itertools.count()

    def on_call(frame, event, _):
        is_ftu_call = event == "call" and f"{os.sep}ftu{os.sep}" in frame.f_code.co_filename
        if is_ftu_call and next(calls) == kill_at_call:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save(descriptor):
        if next(saves) == kill_in_save:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    loop.CHECKPOINT_SECONDS, os.fsync = 0, on_save
    sys.setprofile(on_call if kill_at_call else None)
    cross_validate(config, TrainingInputs.read(data, ExtraData(), None), out)
