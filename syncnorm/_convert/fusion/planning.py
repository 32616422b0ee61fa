"""Planning, applying and undoing the fusion of a model's norms with the operations around them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._common.activations import KIND_OF_MODULE
from ..._common.torch_compat import children_of
from ..forwards import TIMM_NORM_ACTS
from ..fused_calls import fuses_after_add, is_identity
from ..fusing_norms import MAY_FUSE, is_plain_norm, takes_add
from ..fusing_row_norms import is_fusing_row_norm
from ..hooks import has_other_forward, set_class
from ..known_activations import is_known, twin_of
from ..recognise.activation_trial import ActivationReading
from ..recognise.trial_readings import reading_of
from ..refusal import CLASS_HAS_CHANGED, UnconvertibleError
from ..registry import is_scripted, kind_of
from .classes import Recipe, fused_class, methods_of, recipe_of, rewriting
from .deferring_rows import RowSite
from .dry_runs import DryRun
from .patterns import LACKS_ACTIVATION, NO_ADD, RESIDUAL, Finding
from .pending import calls_own_layers, pending_forward_of, through
from .roles import attributes_in, layer_at, layers_of, roles_in

# Each norm that may fuse, with the class that it has once converted.
Norms = dict[nn.Module, type[nn.Module]]
# The call that each module leaves pending, by the guess for tests that only a call can decide.
_Endings = dict[bool, dict[nn.Module, Finding]]

REPLACED_FORWARD = (
    "the forward of the module around it has been replaced, and may bypass the fusion"
)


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
    def reading(self) -> ActivationReading | None:
        """None unless the activation is of another class than torch's."""
        is_torchs = type(self.activation) in KIND_OF_MODULE
        return None if is_torchs else reading_of(self.activation, ActivationReading)

    @property
    def twin(self) -> Any:
        """The activation as the kernels take it, hooks and autocast aside. None if patched."""
        return reading.twin if (reading := self.reading) else twin_of(self.activation)

    @property
    def is_add_alone(self) -> bool:
        return self.finding.is_pending and self.finding.activation is None

    def layer(self, name: str) -> Any:
        return layer_at(self.parent, name)

    def refusal(self) -> str | None:
        """What keeps the calls apart, other than hooks."""
        if self.finding.refusal:
            return self.finding.refusal
        if not (self.is_add_alone or is_known(self.activation)):
            return f"{LACKS_ACTIVATION} {type(self.activation).__name__}"
        present = [name for name in self.finding.must_be_none if self.layer(name) is not None]
        present += [n for n in self.finding.between if not is_identity(self.layer(n))]
        return f"{present[0]} runs between it and the activation" if present else None

    def fuses_activation(self, memory_efficient: bool) -> bool:
        if self.twin is None:
            return False
        return not self.finding.add or fuses_after_add(self.twin, memory_efficient)


class Fusion(NamedTuple):
    norms: Norms
    classes: dict[nn.Module, type[nn.Module]]
    candidates: list[Candidate]
    row_sites: list[tuple[nn.Module, RowSite]]  # each with the module that it is in


def marked_norms(model: nn.Module) -> Norms:
    return {layer: type(layer) for layer in model.modules() if MAY_FUSE in vars(layer)}


def plan_fusion(model: nn.Module, norms: Norms, *, as_it_is: bool = False) -> Fusion:
    """Changes nothing. With `as_it_is`, a module that has a fused class keeps that one."""
    fusion = Fusion(norms, {}, [], [])
    row_norms = {norm for norm, cls in norms.items() if is_fusing_row_norm(cls)}
    plain = {norm for norm, cls in norms.items() if is_plain_norm(norm, cls)}
    endings: _Endings = {guess: dict.fromkeys(plain, Finding("")) for guess in (False, True)}
    recipes: dict[nn.Module, Recipe] = {}
    for parent in _children_first(model, set()):
        sources = {child for child in parent.children() if _is_source(child, endings)}
        own_rows, own_endings = row_norms.intersection(parent.children()), {}
        if holds_activation(norms.get(parent)):
            act, drop = (type(children_of(parent).get(name)) for name in ("act", "drop"))
            if act not in (nn.Identity, type(None)):
                fusion.candidates.append(Candidate(parent, Finding("", "act", between=("drop",))))
            elif act is drop is nn.Identity and calls_own_layers(norms[parent]):
                own_endings = dict.fromkeys(endings, Finding("", between=("drop", "act")))
        elif (sources or own_rows) and kind_of(parent) is None:
            earlier = recipe_of(parent)
            recipe = earlier if as_it_is else None
            recipe = recipe or _recipe_for(parent, plain, own_rows, sources)
            row_sites = rewriting(recipe).row_sites
            findings, own_endings = _findings(parent, recipe, plain, endings)
            ends_in_own_code = own_endings and pending_forward_of(parent) is not through
            # Its methods may have been patched or reloaded since it was fused.
            is_done = _is_like(earlier, recipe) and (as_it_is or not _has_fused_class(parent))
            fuses = row_sites or not all(each.refusal for each in findings)
            if not is_done and (ends_in_own_code or fuses):
                try:
                    _check_can_change_class(parent)
                    fused_class(recipe)
                    recipes[parent] = recipe
                except UnconvertibleError as refusal:
                    findings = [each._replace(refusal=str(refusal)) for each in findings]
                    own_endings = {} if ends_in_own_code else own_endings
                    row_sites = [each._replace(refusal=str(refusal)) for each in row_sites]
            if earlier and not _is_like(earlier, recipe) and _has_fused_class(parent):
                fusion.classes[parent] = earlier.original  # what was fused no longer may be
            fusion.candidates.extend(Candidate(parent, finding) for finding in findings)
            fusion.row_sites.extend((parent, site) for site in row_sites)
        for guess, ending in own_endings.items():
            endings[guess][parent] = ending
    fusion.classes.update(_needed_classes(recipes, fusion))
    return fusion


def _needed_classes(
    recipes: dict[nn.Module, Recipe], fusion: Fusion
) -> Iterator[tuple[nn.Module, type[nn.Module]]]:
    """A module that merely ends in a norm keeps its class, unless a caller fuses that norm."""
    fusing, deferring = {parent for parent, _ in fusion.row_sites}, set()
    for candidate in fusion.candidates:
        parent, finding = candidate
        if finding.is_pending and finding.refusal in (None, RESIDUAL):
            crossed = map(candidate.layer, finding.crossed)
            deferring |= {parent, *(m for m in crossed if pending_forward_of(m) is not through)}
        elif not finding.refusal:
            fusing.add(parent)
    for parent, recipe in recipes.items():
        # Its caller may be outside the part that is converted now.
        if parent in deferring or recipe == recipe_of(parent):
            yield parent, fused_class(recipe)
        elif parent in fusing:
            yield parent, fused_class(dataclasses.replace(recipe, defers=False))


def _is_like(earlier: Recipe | None, recipe: Recipe) -> bool:
    return earlier is not None and earlier.roles == recipe.roles


def _is_source(layer: nn.Module, endings: _Endings) -> bool:
    layers = layer.children() if type(layer) is nn.ModuleList else [layer]
    return any(each in known for each in layers for known in endings.values())


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, seen)
    yield module


def apply_fusion(fusion: Fusion) -> None:
    for norm in fusion.norms:
        vars(norm)[MAY_FUSE] = True
    for parent, cls in fusion.classes.items():
        set_class(parent, cls)


def holds_activation(cls: type | None) -> bool:
    return getattr(cls, "_syncnorm_forward", None) in TIMM_NORM_ACTS


def unfused_class(parent: nn.Module, recipe: Recipe) -> type[nn.Module]:
    if not _has_fused_class(parent):
        raise UnconvertibleError(CLASS_HAS_CHANGED)
    return recipe.original


def _has_fused_class(parent: nn.Module) -> bool:
    """And not one that derives from it."""
    return "_fusion_recipe" in vars(type(parent))


def _recipe_for(
    parent: nn.Module, norms: set[nn.Module], row_norms: set[nn.Module], sources: set[nn.Module]
) -> Recipe:
    earlier = recipe_of(parent)
    original = earlier.original if earlier else type(parent)
    names = {name for name, layer in layers_of(parent).items() if layer in sources | row_norms}
    uses = (method.names for method in methods_of(original) if method.names & names)
    roles = roles_in(parent, norms, row_norms, sources, set().union(*uses))
    return Recipe(original, roles, defers=True)


def _findings(
    parent: nn.Module, recipe: Recipe, norms: set[nn.Module], endings: _Endings
) -> tuple[list[Finding], dict[bool, Finding]]:
    """And the call that its forward leaves pending, by the guess."""
    found, attributes = rewriting(recipe), attributes_in(parent, recipe.roles)
    findings = [
        each._replace(refusal=NO_ADD) if each.add and not takes_add(norm) else each
        for each in found.findings
        if (norm := layer_at(parent, each.norm)) in norms
    ]
    own_endings = {}
    for guess, known in endings.items():
        run, last = DryRun(parent, known), None
        for outline in found.outlines:
            outline.run(run, attributes, guess)
        if "forward" in found.members.get(nn.Sequential, ()):
            value = run.through(children_of(parent), None)
            last = run.ending(value) if pending_forward_of(parent) is through else None
        if found.pending_outline:
            last = run.ending(found.pending_outline.run(DryRun(parent, known), attributes, guess))
        findings += run.findings
        if last:
            own_endings[guess] = last
    return list(dict.fromkeys(findings)), own_endings


def _check_can_change_class(parent: nn.Module) -> None:
    # It may call the old wrapper, and Hugging Face's checkpoints only while the class has that one.
    if has_other_forward(parent) and hasattr(type(parent).forward, "__wrapped__"):
        raise UnconvertibleError(REPLACED_FORWARD)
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
