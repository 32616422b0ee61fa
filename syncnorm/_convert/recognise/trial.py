"""Running a layer's forward on a symbol, to see what it computes.

A copy of its code runs, in which the layer, the globals and the input are all proxies. These give
out numbers and further proxies, note what was read, and refuse all else. So the code can change
nothing, and learns of a mode or a shape only what a subclass tells it. A meta tensor wouldn't do:
the forward's other effects would still happen, and a loaded model is read in the middle of a step.
"""

import abc
import dis
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._common.torch_compat import NATIVE_FUNCTIONAL_MODULE, children_of
from ..assumptions import Globals
from ..bytecode import assigns_beyond_locals, codes_in, names_in
from ..refusal import UnconvertibleError
from .trial_assumptions import Expected

_SCALARS = (bool, int, float, str, type(None))
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# What a proxy can't intercept: imports, patterns and exception handlers.
_UNSEEN_INSTRUCTIONS = ("IMPORT_", "MATCH_", "SETUP_FINALLY", "PUSH_EXC_INFO")
# By these a class changes what a call of a layer runs, or what its attributes are.
_MACHINERY = {"__getattr__", "__getattribute__", *names_in(nn.Module.__call__.__code__)}
# By the `__name__` of the tensor's method.
_ARITHMETIC = {f"__{side}{name}__": name for name in ("add", "mul") for side in ("", "r")}
_ARITHMETIC |= {"__iadd__": "add_", "__imul__": "mul_", "__truediv__": "div", "__idiv__": "div_"}


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnconvertibleError("its forward does more than arithmetic on its input")


def tensor_operator(name: str) -> Callable[..., Any]:
    return lambda proxy, other: proxy.__getattr__(name)(other)


class Proxy:
    """Python's own answer to any of the refused questions might differ from the real object's."""

    def __init__(self, read: Callable[[str], Any], call: Callable[..., Any], value: Any) -> None:
        vars(self).update(__read__=read, __run__=call, __value__=value)

    def __getattr__(self, name: str) -> Any:
        return self.__read__(name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__run__(*arguments, **keywords)

    __setattr__ = __delattr__ = __bool__ = __eq__ = __hash__ = __repr__ = refuse


class TensorProxy(Proxy):
    """Its value is what the trial knows of it."""

    __add__, __radd__, __iadd__ = map(tensor_operator, ("__add__", "__radd__", "__iadd__"))
    __mul__, __rmul__, __imul__ = map(tensor_operator, ("__mul__", "__rmul__", "__imul__"))
    __truediv__, __itruediv__ = map(tensor_operator, ("__truediv__", "__itruediv__"))
    __pow__, __ipow__ = map(tensor_operator, ("__pow__", "__ipow__"))


class _Scope(dict[str, Any]):
    """A function's globals, which are looked up only as it uses them."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


class Trial(abc.ABC):
    """`expected` gathers all that the outcome depends on, even if that is a refusal."""

    def __init__(self, layer: nn.Module) -> None:
        self.expected = Expected(type(layer))
        self._scopes: dict[int, Globals] = {}

    @abc.abstractmethod
    def _operate(self, operator: str, /, *arguments: Any, **keywords: Any) -> Any:
        """What the code gets from one of torch's operators."""

    def _builtin(self, name: str) -> Any:
        refuse()

    def _tensor_method(self, tensor: TensorProxy, name: str) -> Proxy:
        method = getattr(Tensor, name)
        if not callable(method):  # `x.grad_fn is None` would never hold for a proxy
            refuse()
        return self._bound(self._found(Tensor, name, method), tensor)

    def _found(self, owner: Any, name: str, value: Any, holder: Expected | None = None) -> Any:
        """Notes an attribute's value, and returns what the code gets in its place."""
        holder = holder or self.expected
        if type(value) in _SCALARS:
            holder.add_value(owner, name, value)
            return value
        if isinstance(value, type | types.ModuleType):
            holder.add_value(owner, name, value)
            return Proxy(functools.partial(self._member, value), refuse, value)
        if isinstance(value, _FUNCTIONS):
            holder.add_value(owner, name, value)
            return Proxy(refuse, functools.partial(self._call, value), value)
        return self._object(value, holder.add_part(owner, name, type(value)))

    def _member(self, owner: type | types.ModuleType, name: str) -> Any:
        return self._found(owner, name, _unwrapped(inspect.getattr_static(owner, name)))

    def _method(self, cls: type, name: str, instance: Proxy) -> Proxy:
        function: Proxy = self._member(cls, name)
        takes_instance = inspect.isfunction(inspect.getattr_static(cls, name))
        return self._bound(function, instance) if takes_instance else function

    def _bound(self, function: Proxy, first: Proxy) -> Proxy:
        return Proxy(refuse, functools.partial(function, first), None)

    def _object(self, value: Any, expected: Expected) -> Proxy:
        def call(*arguments: Any, **keywords: Any) -> Any:
            return self._callee(proxy, expected)(*arguments, **keywords)

        proxy = Proxy(lambda name: self._attribute(proxy, expected, name), call, value)
        return proxy

    def _attribute(self, proxy: Proxy, expected: Expected, name: str) -> Any:
        value = proxy.__value__
        if name == "training" or _overrides(type(value), _MACHINERY):
            refuse()
        own = vars(value) | (children_of(value) if isinstance(value, nn.Module) else {})
        found = own[name] if name in own else inspect.getattr_static(value, name)
        is_method = inspect.isfunction(found) and name not in own
        if inspect.ismethod(found) and found.__self__ is value:
            found, is_method = found.__func__, True
        if name in own:
            _check_holds_no_objects(found)
        if not is_method:
            return self._found(None, name, found if name in own else _unwrapped(found), expected)
        if name not in own:  # torch.compile doesn't guard the function of a bound method
            expected.add_value(type(value), name, found)
        expected.methods += (name,)
        return self._bound(self._found(None, name, found, expected), proxy)

    def _callee(self, proxy: Proxy, expected: Expected) -> Callable[..., Any]:
        """What a call of a layer or of a partial runs."""
        value, cls = proxy.__value__, expected.cls
        if cls is functools.partial and not value.args:
            _check_holds_no_objects(value.func)
            _check_are_scalars(value.keywords.values())
            expected.add_value(None, "keywords", dict(value.keywords))
            function = self._found(None, "func", value.func, expected)
            return functools.partial(function, **value.keywords)
        if not isinstance(value, nn.Module):
            refuse()
        expected.is_called = True
        expected.add_value(cls, "__call__", cls.__call__)
        if _overrides(cls, {"__call__", *_MACHINERY}):
            refuse()
        return self._method(cls, "forward", proxy)

    def _call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if function is torch.overrides.has_torch_function_unary:
            return False  # a fused call takes only plain tensors
        if getattr(function, "__self__", None) is math:
            return function(*arguments, **keywords)
        if _is_operator(function):
            name = _ARITHMETIC.get(function.__name__, function.__name__)
            return self._operate(name, *arguments, **keywords)
        module = str(function.__globals__.get("__name__"))
        # The rest of torch may answer otherwise to a compiler, as `is_dynamo_compiling` does.
        if module.partition(".")[0] == "torch" and not module.startswith("torch.nn."):
            refuse()
        return self._run(function, arguments, keywords)

    def _run(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        code = function.__code__
        defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
        if function.__globals__ is not vars(nn.functional):  # which nothing reloads
            self.expected.add_value(function, "__code__", code)
            if defaults and len(arguments) < code.co_argcount:
                self.expected.add_value(function, "__defaults__", defaults)
            if keyword_defaults:
                self.expected.add_value(function, "__kwdefaults__", dict(keyword_defaults))
        _check_can_follow(code)
        _check_are_scalars([*(defaults or ()), *(keyword_defaults or {}).values()])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        scope = self._scopes.setdefault(id(function.__globals__), Globals(function))

        def parent(*given: Any) -> Proxy:
            cls = given[0].__value__ if given else cells["__class__"].cell_contents
            return self._super(cls, given[1] if given else arguments[0])

        def look_up(name: str) -> Any:
            if name in vars(scope):
                return self._found(scope, name, vars(scope)[name])
            return Proxy(refuse, parent, None) if name == "super" else self._builtin(name)

        closure = tuple(
            types.CellType(
                Proxy(refuse, refuse, None)
                if name == "__class__"
                else self._found(cell, "cell_contents", cell.cell_contents)
            )
            for name, cell in cells.items()
        )
        copy = types.FunctionType(code, _Scope(look_up), None, defaults, closure)
        copy.__kwdefaults__ = keyword_defaults
        return copy(*arguments, **keywords)

    def _super(self, cls: type, instance: Proxy) -> Proxy:
        classes = type(instance.__value__).__mro__

        def method(name: str) -> Proxy:
            for each in classes[classes.index(cls) + 1 :]:
                bound = self._method(each, name, instance)  # noted, as it may gain one of its own
                if name in vars(each):
                    return bound
            refuse()

        return Proxy(method, refuse, None)


def _is_operator(function: Any) -> bool:
    """Whether it is one of torch's own, so that its name says what it does."""
    if inspect.isbuiltin(function):
        return function.__module__ in ("torch", NATIVE_FUNCTIONAL_MODULE)
    if inspect.isfunction(function):  # a tensor's __pow__ is an operator in a thin wrapper
        is_torchs = str(function.__globals__.get("__name__")).startswith("torch.")
        return is_torchs and function in (Tensor.__pow__, Tensor.__ipow__)
    return issubclass(Tensor, function.__objclass__)


def _unwrapped(member: Any) -> Any:
    """A class's member as its attribute gives it. A property would run code in each check."""
    if type(member) is staticmethod:
        return member.__func__
    if hasattr(type(member), "__get__") and not isinstance(member, _FUNCTIONS):
        refuse()
    return member


def _overrides(cls: type, names: set[str]) -> bool:
    own_classes = (each for each in cls.__mro__ if each not in nn.Module.__mro__)
    members = (vars(each)[name] for each in own_classes for name in names & vars(each).keys())
    # Any C class has such wrappers.
    return any(type(each) is not types.WrapperDescriptorType for each in members)


def _check_are_scalars(values: Any) -> None:
    if any(type(each) not in _SCALARS for each in values):
        refuse()


def _check_holds_no_objects(function: Any) -> None:
    """For a layer's own function, which would keep alive the model that it refers to."""
    if inspect.isfunction(function):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        _check_are_scalars(cells + defaults)


@functools.lru_cache(maxsize=256)
def _check_can_follow(code: types.CodeType) -> None:
    # Before it runs: had it read a counter that it advances, each call would need a new trial.
    if assigns_beyond_locals(code):
        refuse()
    if any(name.startswith("__") for name in names_in(code)):  # a proxy has those of its own
        refuse()
    for each in codes_in(code):
        follows_flag = False
        for instruction in dis.get_instructions(each):
            # A proxy is not the object that it stands for, which is never None or a bool.
            has_constant = follows_flag and not instruction.is_jump_target
            compares_objects = instruction.opname == "IS_OP" and not has_constant
            if compares_objects or instruction.opname.startswith(_UNSEEN_INSTRUCTIONS):
                refuse()
            is_flag = isinstance(instruction.argval, bool | None)
            follows_flag = instruction.opname == "LOAD_CONST" and is_flag
