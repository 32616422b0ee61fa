"""What `convert(fuse=True)` has made of each row norm. One that nothing could take gets no note."""

import contextlib
from collections.abc import Iterable

from torch import nn

from ..._common.torch_compat import all_modules_have_hooks
from ..fused_calls import is_identity
from ..fusing_row_norms import arguments_of
from .deferring_rows import RowSite
from .pending_rows import DTYPES
from .roles import layer_at


def row_note(
    norm: nn.Module, sites: Iterable[tuple[nn.Module, RowSite]]
) -> tuple[bool, str] | None:
    """`sites` are those of the norm, each with the module that calls it."""
    kinds = {
        kind
        for parent, site in sites
        if _is_reached(parent, site)
        for kind, layer in site.steps
        if not (layer and is_identity(layer_at(parent, layer)))
    }
    if not kinds:
        return None
    if all_modules_have_hooks():
        return False, "not fused: there are global module hooks"
    if not any(arguments_of(norm, dtype) for dtype in DTYPES):
        return False, "not fused: it has hooks, or does more than normalise its rows"
    if norm.memory_efficient:
        kinds -= {"product", "modulation"}
    parts = ["the scaled add" if "product" in kinds else "the add"] if "sum" in kinds else []
    parts += ["the modulation"] if "modulation" in kinds else []
    if not parts:
        return False, "not fused: with memory_efficient it takes no scale"
    return True, f"with {' and '.join(parts)}"


def _is_reached(parent: nn.Module, site: RowSite) -> bool:
    with contextlib.suppress(Exception):  # an attribute has gone
        return all(eval(test, {})(parent) for test in site.tests)
    return False
