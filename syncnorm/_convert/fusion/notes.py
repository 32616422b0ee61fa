"""What `convert(fuse=True)` has made of each norm, as the next call would find it."""

import inspect
from collections.abc import Container
from typing import Any

from torch import nn

from ..._common.torch_compat import CALL_OVERRIDE, all_modules_have_hooks, has_hooks_or_own_forward
from ..frozen import FrozenNorm
from ..fused_calls import is_patched_identity
from ..fusing_norms import FUSING_NORMS, MAY_FUSE, is_plain_norm, takes_add
from ..hooks import has_other_forward, may_bypass_forward
from ..known_activations import is_known
from .classes import recipe_of, rewriting, runs_rewritten
from .consumers import Consumers, Step, activation_name, operations_in
from .kept_inputs import KEEPS_INPUT
from .patterns import LACKS_ACTIVATION, NO_ADD, RESIDUAL
from .pending import pending_forward_of
from .planning import (
    REPLACED_FORWARD,
    Candidate,
    Fusion,
    holds_activation,
    marked_norms,
    plan_fusion,
)
from .roles import layer_at
from .row_notes import row_note

# The attribute by which a model shows that convert(fuse=True) found no norm to select.
FUSE_ASKED = "_fuse_asked"

_CHANGED = "the model has changed since convert"
_ADD_ALONE = "with the add"


def was_asked_to_fuse(model: nn.Module) -> bool:
    return any(MAY_FUSE in vars(each) or FUSE_ASKED in vars(each) for each in model.modules())


def fusion_notes(model: nn.Module) -> dict[nn.Module, tuple[bool, str]]:
    """For each selected norm: whether a call of it is fused, and with what or why not."""
    norms, consumers = marked_norms(model), Consumers(model)
    outcomes: dict[nn.Module, list[tuple[bool, str]]] = {
        norm: [] for norm in norms if isinstance(norm, FUSING_NORMS)
    }
    fusion = plan_fusion(model, norms, as_it_is=True)
    candidates = fusion.candidates
    pending = {each.norm for each in candidates if each.finding.is_pending and not each.refusal()}
    fused_adds = set()
    for candidate in candidates:
        is_overtaken = candidate.norm in pending and candidate.refusal()
        if is_overtaken or _is_irrelevant(candidate, consumers):
            continue
        obstacle = _refusal(candidate) or _obstacle(candidate)
        outcome = (False, f"not fused: {obstacle}") if obstacle else (True, _describe(candidate))
        outcomes[candidate.norm].append(outcome)
        if not obstacle:
            fused_adds.add((candidate.parent, candidate.finding.line))
    notes = _row_notes(fusion)
    for norm, found in outcomes.items():
        texts = [text for _, text in sorted(set(found), reverse=True)]
        # A caller may add an activation to what a module fuses by itself.
        texts = [text for text in texts if text != _ADD_ALONE or text == texts[0]]
        texts = texts or [f"not fused: {_why_no_candidate(norm, consumers, fused_adds)}"]
        if KEEPS_INPUT in vars(norm) and not norm.memory_efficient:
            texts.append("it keeps its input despite memory_efficient")
        notes[norm] = any(is_fused for is_fused, _ in found), "; ".join(texts)
    return notes


def _row_notes(fusion: Fusion) -> dict[nn.Module, tuple[bool, str]]:
    sites: dict[nn.Module, list[Any]] = {}
    for parent, site in fusion.row_sites:
        if (norm := layer_at(parent, site.norm)) in fusion.norms:
            sites.setdefault(norm, []).append((parent, site))
    notes = {}
    for norm, found in sites.items():
        if note := row_note(norm, found):
            obstacles = (
                site.refusal or (_replaced_method(parent) if recipe_of(parent) else _CHANGED)
                for parent, site in found
            )
            obstacle = next(filter(None, obstacles), None)
            notes[norm] = (False, f"not fused: {obstacle}") if obstacle else note
    return notes


def _is_irrelevant(candidate: Candidate, consumers: Consumers) -> bool:
    """Whether it tells of a method that couldn't be read, and that a call doesn't run."""
    parent, finding = candidate
    method = (finding.refusal or "").partition(" ")[0]
    is_unread = finding.activation is None and "." in method
    return is_unread and consumers.is_off_path(parent, method, finding.norm)


def _obstacle(candidate: Candidate) -> str | None:
    parent, finding = candidate
    if finding.norm and recipe_of(parent) is None:
        return _CHANGED
    if has_other_forward(parent) and not finding.norm:
        return "its forward has been replaced"
    if all_modules_have_hooks():
        return "there are global module hooks"
    layers = {"it": candidate.norm} if finding.norm else {}
    if not candidate.is_add_alone:
        layers["the activation"] = candidate.activation
    skipped = [*finding.crossed, *filter(None, [finding.drop_path])]  # only their forwards run
    others = *finding.between, *skipped, *finding.make_residual
    layers |= {name: candidate.layer(name) for name in others}
    for name, layer in layers.items():
        if has_hooks_or_own_forward(layer):
            return f"{name} has {'a replaced forward' if 'forward' in vars(layer) else 'hooks'}"
        if type(layer).__call__ is not nn.Module.__call__:
            return f"{name} has its own __call__"
        if is_patched_identity(layer):
            return f"the class of {name} has a replaced forward"
    if not candidate.is_add_alone and candidate.twin is None:
        return "the class of the activation has a replaced forward"
    reading = candidate.reading
    if reading and reading.expected.calls_layer_with_hooks(candidate.activation):
        return "a layer inside the activation has hooks or a replaced forward"
    for name in skipped:
        if CALL_OVERRIDE in vars(layers[name]):
            return f"{name} is compiled by itself"
        if name != finding.drop_path and pending_forward_of(layers[name]) is None:
            return f"the class of {name} has changed since convert"
    if finding.is_pending and finding.add and candidate.norm.memory_efficient:
        return "with memory_efficient it would keep the sum and the residual"
    if finding.norm and (replaced := _replaced_method(parent)):
        return replaced
    if name := _stale_method(parent):
        return f"the attribute {name} holds a method from before convert, and may bypass the fusion"
    return None


def _replaced_method(parent: nn.Module) -> str | None:
    if may_bypass_forward(parent):
        return REPLACED_FORWARD
    if recipe_of(parent) and not runs_rewritten(parent):
        return f"a method of {type(parent).__name__} has been replaced since convert"
    return None


def _stale_method(parent: nn.Module) -> str:
    """The attribute, if any, that holds a bound method which has since been rewritten."""
    recipe = recipe_of(parent)
    members = rewriting(recipe).members if recipe else {}
    replaced = [vars(owner).get(name) for owner, methods in members.items() for name in methods]
    methods = ((name, each) for name, each in vars(parent).items() if inspect.ismethod(each))
    return next((name for name, method in methods if method.__func__ in replaced), "")


def _describe(candidate: Candidate) -> str:
    text, finding = _what_fuses(candidate), candidate.finding
    if finding.drop_path and (not finding.add or isinstance(candidate.norm, FrozenNorm)):
        return f"{text}, while {type(candidate.layer(finding.drop_path)).__name__} is the identity"
    return text


def _what_fuses(candidate: Candidate) -> str:
    if candidate.is_add_alone:
        return _ADD_ALONE
    activation = type(candidate.activation).__name__
    if not candidate.fuses_activation(bool(candidate.norm.memory_efficient)):
        return f"with the add, but not {activation}: backward would keep one more tensor"
    if candidate.finding.is_modulated:
        activation = f"the scale, the shift and {activation}"
    limits = []
    if isinstance(candidate.norm, FrozenNorm) and type(candidate.twin) is not nn.ReLU:
        limits.append("in calls that need no gradient")
    if candidate.reading and candidate.reading.depends_on_autocast:
        limits.append("outside CUDA's autocast")
    if not takes_add(candidate.norm) and getattr(candidate.norm, "_fast_norm", False):
        limits.append("outside autocast")
    if not limits:
        return f"with the add and {activation}" if candidate.finding.add else f"with {activation}"
    add = "with the add, and " if candidate.finding.add else ""
    return f"{add}with {activation} only {', '.join(limits)}"


def _refusal(candidate: Candidate) -> str | None:
    """The rewriter knows layers only by their names, and a reader wants their classes."""
    activation, finding = candidate.activation, candidate.finding
    if isinstance(activation, nn.Module) and not is_known(activation):
        return f"{LACKS_ACTIVATION} {activation_name(activation)}"
    if finding.refusal and finding.refusal.startswith(LACKS_ACTIVATION):
        return _CHANGED
    return candidate.refusal()


def _why_no_candidate(norm: nn.Module, consumers: Consumers, fused_adds: Container[Any]) -> str:
    if not (is_plain_norm(norm, type(norm)) or holds_activation(type(norm))):
        return "its class has a forward of its own, or has changed"
    if holds_activation(type(norm)) and callable(vars(norm).get("act")):
        return "its activation is a function, and not a layer"
    if (holder := consumers.holder_of(norm)) is None:
        return "it is the whole model"
    if replaced := _replaced_method(holder.parent):
        return replaced
    steps = consumers.steps_after(norm)
    if any(step.place in fused_adds for step in operations_in(steps)[:1]):
        return RESIDUAL
    if not takes_add(norm) and any(s.kind.startswith("add") for s in operations_in(steps)[:1]):
        return NO_ADD
    if reason := _why_apart(steps):
        return reason
    if route := _route(steps):
        return f"its output {route}"
    for cls in nn.ModuleList, nn.ModuleDict:
        if isinstance(holder.parent, cls):
            return f"it is in a {cls.__name__}, and convert can't tell what takes its output"
    parent = type(holder.parent).__name__
    return f"convert can't tell where {parent} calls it, or what takes its output"


def _why_apart(steps: tuple[Step, ...]) -> str | None:
    """None unless they reach an add or an activation."""
    operations = operations_in(steps)
    ends = [step for step in operations if step.kind != "operation"]
    if not ends:
        return None
    end = "the add" if ends[0].kind.startswith("add") else ends[0].name
    if operations[0].kind == "operation":
        return f"{operations[0].name} runs between it and {end}"
    if ends[0].kind == "other activation":
        return f"{LACKS_ACTIVATION} {end}"
    if ends[0].kind == "add to another":
        return "it is added in place to a tensor that other code may hold"
    return f"convert doesn't rewrite the code between it and {end}"


def _route(steps: tuple[Step, ...]) -> str:
    """Its first two stops. Nothing is said of what may follow them."""
    operations = operations_in(steps)
    parts = (
        [f"goes to {', then '.join(step.name for step in operations[:2])}"] if operations else []
    )
    last = steps.index(operations[0]) if operations else 0
    if len(operations) < 2 and (left := _left(steps[last:])):
        parts.append(f"leaves {left}")
    return ", then ".join(parts)


def _left(steps: tuple[Step, ...]) -> str:
    return next((step.name for step in steps if step.kind == "return"), "")
