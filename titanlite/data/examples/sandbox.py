"""Jinja's sandbox, in which every template runs, with limits on time and memory added.

The sandbox keeps a template away from Python's internals, but lets it loop for ever or fill the
memory. So each template is compiled with a call to `_charge` in every loop and macro, and around
every expression that builds a value. Operations that can multiply a value's size in a single
step, such as `'a' * 10**12`, are checked before they run.
"""

import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from titanlite.errors import JobError

MAX_SECONDS = 5
"""CPU time for one rendering."""
MAX_CHARACTERS = 2**27
"""The longest output. One rendering may build twice as much on the way to it."""
MAX_SOURCE_CHARACTERS = 2**18
MAX_INTEGER_BITS = 2**16
_STEPS_BETWEEN_CLOCK_READS = 64
_NESTED_WEIGHT = 8  # Printing lists and objects is slow, so their characters count for more.

_TAKE_A_SIZE = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_REPEAT_AN_ARGUMENT = {"indent", "expandtabs", "tojson", "wordwrap", "translate"}
_MULTIPLYING = _TAKE_A_SIZE | _REPEAT_AN_ARGUMENT | {"replace", "join", "format", "format_map"}
_FIELD_WIDTH = re.compile(r"[%:][^\s\d%:]{0,3}(\d{6,18})")


class _Usage:
    """What the rendering in progress has used."""

    steps = 0
    characters = 0
    deadline: float | None = None


class _ThreadState(threading.local):
    usage = _Usage()


_thread = _ThreadState()


class Template:
    def __init__(self, sandbox: "Sandbox", source: str, fault: str, advice: str) -> None:
        """A source that does not compile is reported as `fault`, the cause, and `advice`."""
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise JobError(f"{fault}: it is over {MAX_SOURCE_CHARACTERS:,} characters long.")
        _thread.usage = _Usage()  # Jinja evaluates constant expressions while it compiles.
        try:
            tree = _AddCharges().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"{fault}, at its line {error.lineno}: {error.message}. {advice}"
            ) from error
        except (RecursionError, SyntaxError, ValueError) as error:
            raise JobError(f"{fault}: it is nested too deeply or holds a huge number.") from error
        # Every rendering copies the globals, which is slow for the ChainMap that Jinja uses.
        self._template.globals = dict(self._template.globals)

    def render(self, variables: dict[str, Any]) -> str:
        _thread.usage = _Usage()
        return self._template.render(variables)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, filters: dict[str, Callable[..., Any]] | None = None, **options: Any):
        super().__init__(**options)
        del self.globals["lipsum"]  # It writes any amount of filler text in one call.
        self.filters |= filters or {}
        for name in _MULTIPLYING & self.filters.keys():
            self.filters[name] = _with_size_check(name, self.filters[name])
        self.filters |= {"_charge": _charge, "_charge_nested": _charge_nested}

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        _check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1) + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise OverflowError(f"it computes a number of over {MAX_INTEGER_BITS:,} bits")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(repeated, Sequence):
                _check_size(len(str(repeated)) * count)
        elif operator == "%" and isinstance(left, str):
            _check_growth("format", left, right if isinstance(right, tuple) else [right])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in _MULTIPLYING:
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", "")
            if name == "join" and args:  # `a.join(b)` is the filter `b | join(a)`.
                args = (list(args[0]), *args[1:])
                _check_growth(name, args[0], [subject])
            else:
                given = [value for key, value in kwargs.items() if not key.startswith("_")]
                _check_growth(name, subject, [*args, *given])
        return super().call(context, function, *args, **kwargs)


class _AddCharges(NodeTransformer):
    """Rewrites a parsed template so that it calls `_charge` as it runs."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_charge")))
            if isinstance(node, nodes.For) and node.test:
                node.test = _filtered(node.test, "_charge")
        elif isinstance(node, nodes.Assign) and _is_charge(node.node):
            # `set text = text + more` frees the old text, so the sizes must not be added up.
            node.node.args = [nodes.Const(False)]  # type: ignore[attr-defined]
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            if getattr(node, "ctx", "load") == "load" and node.find(nodes.Name):
                return _filtered(node, "_charge_nested")
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Mul | nodes.Mod):
            if isinstance(node, nodes.Add) and _is_charge(node.left):  # Once for `a + b + c`.
                node.left = node.left.node  # type: ignore[attr-defined]
            return _filtered(node, "_charge")
        elif (
            (isinstance(node, nodes.Filter) and node.node is not None)
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
            or (isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr))
        ):
            return _filtered(node, "_charge")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _is_charge(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == "_charge"


@jinja2.pass_context  # This stops Jinja from evaluating the filter once, at compile time.
def _charge(context: Context, value: Any, accumulate: bool = True) -> Any:
    """Count a step and the size of `value`, and return `value`."""
    usage = _thread.usage
    if isinstance(value, (str, list, tuple, bytes)):
        size = len(value) if isinstance(value, str) else 8 * len(value)
        usage.characters += size * accumulate
        if size > MAX_CHARACTERS:
            raise _too_large()
    if usage.characters > 2 * MAX_CHARACTERS:
        raise _too_large()
    usage.steps += 1
    if usage.steps % _STEPS_BETWEEN_CLOCK_READS == 0:
        now = time.thread_time()
        usage.deadline = usage.deadline or now + MAX_SECONDS
        if now > usage.deadline:
            raise TimeoutError(f"it runs for over {MAX_SECONDS} seconds")
    return value


@jinja2.pass_context
def _charge_nested(context: Context, value: Any) -> Any:
    """`[x, x]` takes little memory until it is printed, so its printed size is what counts."""
    _thread.usage.characters += _NESTED_WEIGHT * len(str(value))
    return _charge(context, value)


def _with_size_check(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters a context first.

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[first], Iterator):
            args = (*args[:first], list(args[first]), *args[first + 1 :])
        _check_growth(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return checked


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Estimate the size of what the filter or method `name` is about to make of `subject`."""
    sizes = [abs(value) if isinstance(value, int) else len(str(value)) for value in arguments]
    if (largest := max(sizes, default=0)) <= 4 and name != "format":
        return
    if name in _TAKE_A_SIZE:
        _check_size(1024 * largest)  # `slice` makes this many lists, and `round` a power of ten.
    elif name == "replace" and len(arguments) > 1:
        _check_size(str(subject).count(str(arguments[0])) * sizes[1])
    elif name == "join":
        _check_size(len(subject) * largest)
    elif name == "indent":
        _check_size((str(subject).count("\n") + 1) * largest)
    elif name in _REPEAT_AN_ARGUMENT:
        _check_size(len(str(subject)) * largest)
    else:
        pattern = str(subject)
        widths = sum(map(int, _FIELD_WIDTH.findall(pattern)))
        if not re.search(r"%[-+ #0.\d]*\*|:[^{}]*\{", pattern):  # No width comes from an argument.
            largest = max((len(str(value)) for value in arguments), default=0)
        _check_size(widths + (pattern.count("%") + pattern.count("{")) * largest)


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise _too_large()


def _too_large() -> OverflowError:
    return OverflowError(f"it builds over {MAX_CHARACTERS:,} characters of text")
