"""What torch's functions and tensor methods make of their input's precision, by their names.

Any that isn't listed may need all of it, as a reduction, `exp` or another norm does.
"""

import torch

from ..following.values import Arguments, names

# Autocast rounds their inputs.
ROUNDING = names(
    """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention
    """
)
# These read neither its values nor, to compute with it, its dtype.
DESCRIBING = names(
    """
    shape ndim device is_cuda is_nested requires_grad size dim numel stride is_contiguous
    is_floating_point is_tensor
    """
)
ADDING = frozenset({"add", "sub"})
# These move its elements or work on each, in any dtype. So do their forms in place.
# `dtype` is among them, since whatever is cast to the output's dtype is rounded with it.
PASSING = ADDING | names(
    """
    to type type_as float half bfloat16 contiguous clone detach dtype promote_types
    T mT view view_as reshape reshape_as flatten unflatten permute transpose movedim squeeze
    unsqueeze expand expand_as repeat repeat_interleave chunk split split_with_sizes unbind narrow
    roll flip cat concat stack pad masked_fill mul div neg
    dropout dropout1d dropout2d dropout3d
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid
    sigmoid tanh
    """
)
_AUTOCAST_DTYPES = {torch.float32, torch.bfloat16, torch.float16}


def fixes_dtype(name: str, arguments: Arguments) -> bool:
    """Whether it writes to `out=`, views the bits, or casts to a dtype that autocast leaves."""
    dtypes = {each.thing for each in arguments.all().things if isinstance(each.thing, torch.dtype)}
    others = dtypes if name == "view" else dtypes - _AUTOCAST_DTYPES
    return bool(others) or "out" in dict(arguments.keywords)
