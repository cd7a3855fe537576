"""Shows that generated kernels ran."""

import contextlib
from unittest import mock

from shardwright.fuse import Kernel
from shardwright.runtime import Executable


@contextlib.contextmanager
def launches():
    """Yields a list that gets each kernel that is launched in the block."""
    launched, run = [], Executable.__call__

    def counted(self, *args):
        run(self, *args)
        launched.extend(action for action in self.schedule.actions if isinstance(action, Kernel))

    with mock.patch.object(Executable, "__call__", counted):
        yield launched
