"""What torch's functions and tensor methods make of their input's layout, by their names.

Any that isn't listed may depend on it, as `view` and `stride` do.
"""

from torch import nn

from ..following.values import names


def _with_dimensions(words: str) -> frozenset[str]:
    return frozenset(f"{name}{count}d" for name in words.split() for count in (1, 2, 3))


# These give the same result, in the same layout, whatever the input's layout is.
ERASING = names(
    """
    shape ndim dtype device is_cuda requires_grad size dim numel is_floating_point is_tensor
    isinstance item new_empty new_zeros new_ones new_full linear conv1d conv_transpose1d
    layer_norm instance_norm
    """
)
# These return their input's own memory in one layout, and a copy in another.
COPYING_OR_NOT = names("contiguous reshape reshape_as flatten")
# These give the same values for any layout, but may hand it on. So may their forms in place.
PASSING = (
    COPYING_OR_NOT
    | names(
        """
        T mT to type type_as float half bfloat16 double clone detach
        permute transpose movedim squeeze unsqueeze unflatten expand expand_as chunk split unbind
        cat concat stack add sub mul div neg abs exp sqrt square pow clamp matmul bmm einsum
        sum mean amax softmax log_softmax sigmoid tanh softplus
        relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid
        pad interpolate pixel_shuffle pixel_unshuffle batch_norm group_norm
        """
    )
    | _with_dimensions("conv conv_transpose dropout")
    | _with_dimensions("avg_pool max_pool adaptive_avg_pool adaptive_max_pool")
)
# Their result is channels_last if either their input or their weight is.
CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# They draw a number for each element, in the order of memory.
DROPOUTS = (nn.Dropout, nn.AlphaDropout)
