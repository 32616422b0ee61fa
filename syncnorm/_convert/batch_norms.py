"""What torch's batch norms become: each is ours, and still torch's by name and by isinstance."""

from typing import Any

from torch import Tensor, nn
from torch.fx.proxy import Proxy

from .._batch_norm import modules
from .._common.activations import activate, kind_and_slope
from .._common.known_forward import KnownForward, library_forward
from .._common.torch_compat import BatchNormBase
from .fusing_norms import PLAIN_NORMS
from .patched_batch_norms import refuse_mask, run_patched_torch_forward


class ConvertedBatchNorm(modules.SyncBatchNorm):
    _torch_forward: KnownForward

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        known = self._torch_forward
        if known.is_unchanged() or isinstance(input, Proxy):
            return modules.SyncBatchNorm.forward(self, input, residual, mask=mask)
        refuse_mask(known, mask)
        if residual is None:
            output = run_patched_torch_forward(self, input)
        elif known.has_same_code():
            output = run_patched_torch_forward(self, input) + residual
        else:  # a second argument may be one of the patch's own
            output = run_patched_torch_forward(self, input, residual)
        return activate(output, *kind_and_slope(self.activation))

    @classmethod
    def _is_plain(cls, layer: nn.Module) -> bool:
        """Whether the layer would run `_normalise` and no more, as an instance of this class."""
        is_unpatched = cls.forward is _FORWARD and cls._torch_forward.is_unchanged()
        return is_unpatched and getattr(layer, "activation", None) is None

    def _get_name(self) -> str:
        return modules.SyncBatchNorm.__name__

    def __reduce_ex__(self, protocol: Any) -> Any:
        from .classes import reduced  # which imports this module

        original = self._torch_forward.cls
        return reduced(self, protocol, (original, modules.SyncBatchNorm, None))


_FORWARD = ConvertedBatchNorm.forward


class TorchSyncBatchNorm(nn.SyncBatchNorm):
    """With the constructor that ours expects of its base."""

    __init__ = BatchNormBase.__init__


class BatchNorm1d(ConvertedBatchNorm, nn.BatchNorm1d):
    _torch_forward = library_forward(nn.BatchNorm1d)


class BatchNorm2d(ConvertedBatchNorm, nn.BatchNorm2d):
    _torch_forward = library_forward(nn.BatchNorm2d)


class BatchNorm3d(ConvertedBatchNorm, nn.BatchNorm3d):
    _torch_forward = library_forward(nn.BatchNorm3d)


class SyncBatchNorm(ConvertedBatchNorm, TorchSyncBatchNorm):
    _torch_forward = library_forward(nn.SyncBatchNorm)


class _Lazy(nn.Module):
    def initialize_parameters(
        self, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        super().initialize_parameters(input)  # type: ignore[misc]

    def _get_name(self) -> str:
        return f"{type(self).__name__}[syncnorm]"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).pop("cls_to_become", None)  # older pickles name the plain SyncBatchNorm


class LazyBatchNorm1d(_Lazy, nn.LazyBatchNorm1d, ConvertedBatchNorm):
    _torch_forward = library_forward(nn.LazyBatchNorm1d)
    cls_to_become: Any = BatchNorm1d


class LazyBatchNorm2d(_Lazy, nn.LazyBatchNorm2d, ConvertedBatchNorm):
    _torch_forward = library_forward(nn.LazyBatchNorm2d)
    cls_to_become: Any = BatchNorm2d


class LazyBatchNorm3d(_Lazy, nn.LazyBatchNorm3d, ConvertedBatchNorm):
    _torch_forward = library_forward(nn.LazyBatchNorm3d)
    cls_to_become: Any = BatchNorm3d


# By torch's class.
BATCH_NORMS: dict[type, type[nn.Module]] = {
    cls._torch_forward.cls: cls for cls in ConvertedBatchNorm.__subclasses__()
}
PLAIN_NORMS.update(BATCH_NORMS.values())
