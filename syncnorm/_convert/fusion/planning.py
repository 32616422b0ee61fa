"""Planning, applying and undoing the fusion of a model's batch norms with their activations."""

import itertools
from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._common.torch_compat import children_of
from ..forwards import TIMM_NORM_ACTS
from ..fused_calls import fuses_after_add
from ..fusing_norms import MAY_FUSE, is_plain_norm
from ..known_activations import is_known, twin_of
from ..refusal import CLASS_HAS_CHANGED, UnconvertibleError
from ..registry import is_scripted, kind_of
from .classes import Recipe, fused_class, methods_of, recipe_of, rewriting
from .patterns import LACKS_ACTIVATION, Finding
from .roles import is_activation, roles_in

# Each norm that may fuse, with the class that it has once converted.
Norms = dict[nn.Module, type[nn.Module]]


class Candidate(NamedTuple):
    """A finding, in the module whose layers it names. A norm with no name is that module."""

    parent: nn.Module
    finding: Finding

    @property
    def norm(self) -> nn.Module:
        norm: nn.Module = self.layer(self.finding.norm) if self.finding.norm else self.parent
        return norm

    @property
    def activation(self) -> Any:
        activation = self.finding.activation
        return self.layer(activation) if isinstance(activation, str) else activation

    @property
    def twin(self) -> Any:
        """The activation as the kernels take it. None while it is patched."""
        return twin_of(self.activation)

    def layer(self, name: str) -> Any:
        return children_of(self.parent).get(name)

    def refusal(self) -> str | None:
        """What keeps the calls apart, other than hooks."""
        if self.finding.refusal:
            return self.finding.refusal
        if not is_known(self.activation):
            return f"{LACKS_ACTIVATION} {type(self.activation).__name__}"
        present = [name for name in self.finding.must_be_none if self.layer(name) is not None]
        present += [n for n in self.finding.between if type(self.layer(n)) is not nn.Identity]
        return f"{present[0]} runs between it and the activation" if present else None

    def fuses_activation(self, memory_efficient: bool) -> bool:
        if self.twin is None:
            return False
        return not self.finding.add or fuses_after_add(self.twin, memory_efficient)


class Fusion(NamedTuple):
    norms: Norms
    classes: dict[nn.Module, type[nn.Module]]
    candidates: list[Candidate]


def marked_norms(model: nn.Module) -> Norms:
    return {layer: type(layer) for layer in model.modules() if MAY_FUSE in vars(layer)}


def plan_fusion(model: nn.Module, norms: Norms, *, as_it_is: bool = False) -> Fusion:
    """Changes nothing. With `as_it_is`, a module that has a fused class keeps that one."""
    fusion = Fusion(norms, {}, [])
    plain = {norm for norm, cls in norms.items() if is_plain_norm(norm, cls)}
    for parent in model.modules():
        if holds_activation(norms.get(parent)):
            if type(children_of(parent).get("act")) not in (nn.Identity, type(None)):
                finding = Finding("", "act", between=("drop",))
                fusion.candidates.append(Candidate(parent, finding))
        elif not plain.isdisjoint(parent.children()) and kind_of(parent) is None:
            earlier = recipe_of(parent)
            recipe = (earlier if as_it_is else None) or _recipe_for(parent, plain)
            findings = _findings(parent, recipe, plain)
            # Its methods may have been patched or reloaded since it was fused.
            is_done = recipe == earlier and (as_it_is or not _has_fused_class(parent))
            if not is_done and not all(each.refusal for each in findings):
                try:
                    _check_can_change_class(parent)
                    fusion.classes[parent] = fused_class(recipe)
                except UnconvertibleError as refusal:
                    findings = [each._replace(refusal=str(refusal)) for each in findings]
            elif earlier and recipe != earlier and _has_fused_class(parent):
                fusion.classes[parent] = earlier.original  # what was fused no longer may be
            fusion.candidates.extend(Candidate(parent, finding) for finding in findings)
    return fusion


def apply_fusion(fusion: Fusion) -> None:
    for norm in fusion.norms:
        vars(norm)[MAY_FUSE] = True
    for parent, cls in fusion.classes.items():
        object.__setattr__(parent, "__class__", cls)  # its own __setattr__ might refuse


def holds_activation(cls: type | None) -> bool:
    return getattr(cls, "_syncnorm_forward", None) in TIMM_NORM_ACTS


def unfused_class(parent: nn.Module, recipe: Recipe) -> type[nn.Module]:
    if not _has_fused_class(parent):
        raise UnconvertibleError(CLASS_HAS_CHANGED)
    return recipe.original


def _has_fused_class(parent: nn.Module) -> bool:
    """And not one that derives from it."""
    return "_fusion_recipe" in vars(type(parent))


def _recipe_for(parent: nn.Module, norms: set[nn.Module]) -> Recipe:
    earlier = recipe_of(parent)
    original = earlier.original if earlier else type(parent)
    norm_names = {name for name, layer in children_of(parent).items() if layer in norms}
    uses = (method.names for method in methods_of(original) if method.names & norm_names)
    return Recipe(original, roles_in(parent, norms, set().union(*uses)))


def _findings(parent: nn.Module, recipe: Recipe, norms: set[nn.Module]) -> list[Finding]:
    layers, (methods, found) = children_of(parent), rewriting(recipe)
    findings = [each for each in found if layers.get(each.norm) in norms]
    if "forward" in methods.get(nn.Sequential, ()):
        for (name, layer), (next_name, following) in itertools.pairwise(layers.items()):
            if layer in norms and is_activation(following):
                finding = Finding(name, next_name)
                findings.append(finding._replace(refusal=Candidate(parent, finding).refusal()))
    return findings


def _check_can_change_class(parent: nn.Module) -> None:
    if earlier := recipe_of(parent):
        unfused_class(parent, earlier)
        return
    modules = [cls.__module__ for cls in type(parent).__mro__]
    # Their code relies on the exact class, or makes it anew.
    is_managed = any(name.startswith(("torch.ao.", "torch.distributed.")) for name in modules)
    if is_managed or is_parametrized(parent) or is_scripted(parent):
        raise UnconvertibleError(f"torch manages the class {type(parent).__name__}")
    if isinstance(parent, fx.GraphModule):
        raise UnconvertibleError("torch.fx generates the forward that calls it")
