"""What a user can see of a model and of the package, as values that JSON can hold."""

import argparse
import importlib
import inspect
import pkgutil
from unittest import mock

import syncnorm
from syncnorm._convert.reporting import rows_of

_MODULES = ("syncnorm", "syncnorm.functional", "syncnorm.lightning")
_METHODS = ("forward", "reset_parameters")
_OPTIONS = (
    "alpha", "eps", "exchange", "memory_efficient", "momentum", "out_dtype", "post_norm",
    "residual_dtype", "round_before_weight", "track_running_stats", "zero_centered_weight",
)  # fmt: skip


def statuses(model):
    """The class and the status that the report gives each norm."""
    return {row.layer: f"{row.cls}, {row.status}" for row in rows_of(model)}


def options(model):
    return {
        f"{name}.{option}": repr(getattr(layer, option))
        for name, layer in model.named_modules()
        for option in _OPTIONS
        if hasattr(layer, option)
    }


def public_callables():
    found = {}
    for module in map(importlib.import_module, _MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def signatures():
    names = []
    for name, value in public_callables().items():
        methods = ("apply", "revert") if name.endswith(".SyncNorm") else _METHODS
        names += [name, *(f"{name}.{method}" for method in methods if inspect.isclass(value))]
    return {name: parameters_of(pkgutil.resolve_name(name)) for name in names}


def parameters_of(function):
    """[kind, default] by name. A layer's `**options` stands for those of its public base class."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_required = parameter.default is parameter.empty
        found[name] = [parameter.kind.name, None if is_required else repr(parameter.default)]
    for base in (syncnorm.LayerNorm, syncnorm.RMSNorm):
        if inspect.isclass(function) and issubclass(function, base) and function is not base:
            named = {name: each for name, each in found.items() if each[0] != "VAR_KEYWORD"}
            if named != found:
                inherited = parameters_of(base).items()
                found = named | {name: each for name, each in inherited if name not in named}
    return found


def command_line():
    """Each flag of `python -m syncnorm`, under its command. No command is run."""
    main = pkgutil.resolve_name("syncnorm.__main__:main")
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse:
        try:
            main()
        except SystemExit:
            return _flags(parse.call_args.args[0], "syncnorm")


def _flags(parser, command):
    flags, found = {}, {}
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, inner in action.choices.items():
                found |= _flags(inner, f"{command} {name}")
            continue
        for flag in action.option_strings or [action.dest]:
            flags[flag] = {
                "values": action.nargs,
                "type": getattr(action.type, "__name__", None),
                "default": action.default,
                "choices": list(action.choices or ()),
                "required": action.required,
            }
    return {command: flags} | found
