"""What `convert(fuse=True)` has made of each batch norm, as the next call would find it."""

import inspect

from torch import nn

from ..._common.torch_compat import all_modules_have_hooks, has_hooks_or_own_forward
from ..fused_calls import is_patched, is_plain_norm
from .classes import recipe_of, rewriting
from .kept_inputs import KEEPS_INPUT
from .planning import Candidate, holds_activation, marked_norms, plan_fusion


def fusion_notes(model: nn.Module) -> dict[nn.Module, tuple[bool, str]]:
    """For each selected norm: whether a call of it is fused, and with what or why not."""
    norms = marked_norms(model)
    outcomes: dict[nn.Module, list[tuple[bool, str]]] = {norm: [] for norm in norms}
    for candidate in plan_fusion(model, norms, as_it_is=True).candidates:
        obstacle = candidate.refusal() or _obstacle(candidate)
        outcome = (False, f"not fused: {obstacle}") if obstacle else (True, _describe(candidate))
        outcomes[candidate.norm].append(outcome)
    notes = {}
    for norm, found in outcomes.items():
        texts = [text for _, text in sorted(set(found), reverse=True)] or [_why_no_candidate(norm)]
        if KEEPS_INPUT in vars(norm) and not norm.memory_efficient:
            texts.append("it keeps its input despite memory_efficient")
        notes[norm] = any(is_fused for is_fused, _ in found), "; ".join(texts)
    return notes


def _obstacle(candidate: Candidate) -> str | None:
    parent, finding = candidate
    if finding.norm and recipe_of(parent) is None:
        return "the model has changed since convert"
    if "forward" in vars(parent) and not finding.norm:
        return "its forward has been replaced"
    if all_modules_have_hooks():
        return "there are global module hooks"
    layers = {"it": candidate.norm} if finding.norm else {}
    layers["the activation"] = candidate.activation
    layers |= {name: candidate.layer(name) for name in finding.between}
    for name, layer in layers.items():
        if has_hooks_or_own_forward(layer):
            return f"{name} has {'a replaced forward' if 'forward' in vars(layer) else 'hooks'}"
        if is_patched(layer):
            return f"the class of {name} has a replaced forward"
    if "forward" in vars(parent):
        return "the forward of the module around it has been replaced, and may bypass the fusion"
    if name := _stale_method(parent):
        return f"the attribute {name} holds a method from before convert, and may bypass the fusion"
    return None


def _stale_method(parent: nn.Module) -> str:
    """The attribute, if any, that holds a bound method which has since been rewritten."""
    recipe = recipe_of(parent)
    members = rewriting(recipe)[0] if recipe else {}
    replaced = [vars(owner).get(name) for owner, methods in members.items() for name in methods]
    methods = ((name, each) for name, each in vars(parent).items() if inspect.ismethod(each))
    return next((name for name, method in methods if method.__func__ in replaced), "")


def _describe(candidate: Candidate) -> str:
    activation = type(candidate.activation).__name__
    if not candidate.fuses_activation(bool(candidate.norm.memory_efficient)):
        return f"with the add, but not {activation}: backward would keep one more tensor"
    return f"with the add and {activation}" if candidate.finding.add else f"with {activation}"


def _why_no_candidate(norm: nn.Module) -> str:
    if is_plain_norm(norm, type(norm)) or holds_activation(type(norm)):
        return "not fused: no activation was found to follow it"
    return "not fused: its class has a forward of its own, or has changed"
