"""Following a class that IPython's autoreload replaces.

It moves the old class's instances to the new one, and may then stop updating the old. It finds
them by their exact class, so it misses those that have a subclass of ours.
"""

import gc
import sys
from collections.abc import Callable
from typing import Any


def follow_reloads(ours: type, original: type, remake: Callable[[Any], type]) -> None:
    """After such a reload, the instances of `ours` take on `remake(the new class)`."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return
    sample: Any = object.__new__(original)  # which autoreload does move

    def follow(*_: Any) -> None:
        if (reloaded := type(sample)) is not original:
            object.__setattr__(sample, "__class__", original)
            for each in gc.get_referrers(ours):
                if type(each) is ours:
                    object.__setattr__(each, "__class__", remake(reloaded))

    # Reloads come before a cell, in a callback that may follow ours.
    for event in "pre_run_cell", "post_run_cell":
        shell.events.register(event, follow)
