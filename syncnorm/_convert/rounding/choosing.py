"""Which row norms `convert` leaves without its `out_dtype`."""

from torch import nn

from ..classes import replaces_forward
from ..kinds import LAYER, RMS
from ..out_dtypes import takes_out_dtype
from ..registry import kind_of
from .following import find_obstacles


def obstacles_of(model: nn.Module, layers: list[nn.Module]) -> dict[nn.Module, str | None]:
    """The reason for each of them. A norm that is converted by itself obeys if it can."""
    obstacles: dict[nn.Module, str | None] = {}
    followed = []
    for layer in layers:
        if kind_of(layer) not in (LAYER, RMS):
            continue
        _, _, forward = getattr(layer, "_syncnorm_recipe", (None, None, None))
        if replaces_forward(forward):
            obstacles[layer] = "its forward is a registered one"
        elif not takes_out_dtype(layer):
            obstacles[layer] = "its class has an attribute of that name"
        elif layer is not model:
            followed.append(layer)
    return obstacles | (find_obstacles(model, followed) if followed else {})
