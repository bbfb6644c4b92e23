"""Checks that the library code that a handler reimplements is unchanged.

If one of those functions differs or is patched, the handler may be wrong, so the library's code runs instead.
Functions are compared by AST, which ignores comments, docstrings, annotations and formatting.
After checking the adapters against a new release, record it with `make fingerprints`.
"""

import ast
import functools
import hashlib
import importlib
import inspect
import json
import operator
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tfm.storage import suppress_file_errors
from tfm_kernels.fallback import Cause, FallbackReason

MISSING, FOREIGN = "missing", "foreign"  # in place of a digest
_DECORATORS = ("torch.", "functools.", "contextlib.", "tabpfn.architectures.shared.compile_utils.")  # by module
_TRUSTED_PACKAGES = ("torch", "einops", "typing", "copy")  # their functions are recognized by name
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx", "is_lazy")


guards: "weakref.WeakSet[SourceGuard]" = weakref.WeakSet()


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _normalize_ast(node: Any) -> Any:
    """Return an AST as plain lists, without fields that have no effect or differ between Python versions."""
    if isinstance(node, list):
        return [_normalize_ast(item) for item in node if not _is_docstring(item) and getattr(item, "value", None) != ""]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return [type(node).__name__, *([name, _normalize_ast(value)] for name, value in fields if value not in (None, []))]


@functools.cache
def _parse_functions(path: str) -> dict[int, ast.FunctionDef]:
    """Return a file's functions and methods by `co_firstlineno`."""
    outer: list[ast.stmt] = []
    with suppress_file_errors(SyntaxError):
        outer = ast.parse(Path(path).read_bytes()).body
    nodes = [inner for node in outer for inner in (node.body if isinstance(node, ast.ClassDef) else [node])]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return {min([node.lineno, *(line.lineno for line in node.decorator_list)]): node for node in functions}


@functools.cache
def _load_digests(path: Path) -> dict[str, list[str]]:
    """Return the digests of the known releases, by label."""
    return json.loads(path.read_text())["functions"] if path.exists() else {}


def get_module_name(function: Any) -> str:
    """Return the module in which `function` was compiled. Unlike `__module__`, `functools.wraps` does not copy it."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def _unwrap(member: Any) -> tuple[Any, int]:
    """Return the function inside descriptors and known decorators, and the number of those decorators."""
    if type(member) in (property, staticmethod, classmethod, MethodType):
        member = member.fget if type(member) is property else member.__func__
    if get_module_name(member) == "sklearn.utils._set_output":  # it wraps `transform` when the class is created
        return _unwrap(member.__wrapped__)
    is_decorator = type(member) is functools._lru_cache_wrapper or f"{get_module_name(member)}.".startswith(_DECORATORS)
    if not (is_decorator and hasattr(member, "__wrapped__")):
        return member, 0
    function, decorator_count = _unwrap(member.__wrapped__)
    return function, decorator_count + 1


class _Binding(NamedTuple):
    """A name that guarded code looks up."""

    label: str
    owner: Any  # a module, or the class of `self`
    name: str

    def get_value(self) -> Any:
        return getattr(self.owner, self.name, None)


def qualify_names(module: ModuleType | str, *names: str) -> list[tuple[ModuleType, str]]:
    """Return `(module, name)` pairs for a `SourceGuard`."""
    resolved = importlib.import_module(module) if isinstance(module, str) else module
    return [(resolved, name) for name in names]


class SourceGuard:
    """The functions that one handler reimplements: those in `names`, and their callees in the same package.

    A name is `function`, `Class.method`, or `Class` for its fields. It is checked once, and again if it is rebound.
    The known digests are in `fingerprints.json`, beside the file `adapter_path`. For a guard that is no patch's,
    `feature` tells `tfm.explain` what is lost when it fails.
    """

    def __init__(
        self, adapter_path: str, names: Iterable[tuple[ModuleType, str]], feature: str = "", follows_calls: bool = True
    ) -> None:
        guards.add(self)
        self.feature, self.follows_calls = feature, follows_calls
        self.path = Path(adapter_path).with_name("fingerprints.json")
        self.names = list(names)
        self.package = self.names[0][0].__name__.partition(".")[0]
        self._bound: tuple[tuple[Any, ...], ...] = ()  # (owners, names, values) at the last check
        self.reason: FallbackReason | None = None

    def _find_roots(self) -> Iterator[_Binding]:
        for module, dotted in self.names:
            label, (name, _, method) = f"{module.__name__.rpartition('.')[2]}.{dotted}", dotted.partition(".")
            is_method = method and hasattr(module, name)
            yield _Binding(label, getattr(module, name), method) if is_method else _Binding(label, module, name)

    def _find_callees(self, binding: _Binding, function: FunctionType, node: ast.FunctionDef) -> Iterator[_Binding]:
        module_name, is_method = get_module_name(function), isinstance(binding.owner, type)
        for child in (child for statement in node.body for child in ast.walk(statement)):
            if isinstance(child, ast.Name):
                callee = _Binding(f"{module_name.rpartition('.')[2]}.{child.id}", sys.modules[module_name], child.id)
            elif is_method and isinstance(child, ast.Attribute) and getattr(child.value, "id", None) == "self":
                callee = _Binding(f"{binding.label.rpartition('.')[0]}.{child.attr}", binding.owner, child.attr)
            else:
                continue
            # Follow a recorded name even if its value is no function, such as a mock or a partial.
            if callee.label in _load_digests(self.path) or inspect.isfunction(_unwrap(callee.get_value())[0]):
                yield callee

    def _compute_digests(self) -> Iterator[tuple[_Binding, str]]:
        pending, seen = list(self._find_roots()), set()
        for binding in pending:
            if binding.label in seen:
                continue
            seen.add(binding.label)
            value, decorator_count = _unwrap(binding.get_value())
            package, node = get_module_name(value).partition(".")[0], None
            if package == self.package:
                node = _parse_functions(value.__code__.co_filename).get(value.__code__.co_firstlineno)
            if node is not None and decorator_count <= len(node.decorator_list):
                yield binding, hashlib.sha256(json.dumps(_normalize_ast(node)).encode()).hexdigest()[:10]
                pending += self._find_callees(binding, value, node) if self.follows_calls else ()
            elif isinstance(value, type):
                yield binding, " ".join(inspect.get_annotations(value))
            else:
                yield binding, MISSING if value is None else value.__name__ if package in _TRUSTED_PACKAGES else FOREIGN

    def _is_still_bound(self) -> bool:
        """Return whether no name was rebound. Each block call checks dozens, so the loops run in C."""
        owners, names, values = self._bound
        try:
            current = list(map(getattr, owners, names))
        except AttributeError:
            return False
        # By identity, since a proxy equals the function that it wraps. Only a class method is bound anew each time.
        if all(map(operator.is_, current, values)):
            return True
        return all(x is y or (type(x) is MethodType and x == y) for x, y in zip(current, values, strict=True))

    def check_source(self) -> FallbackReason | None:
        """Return a reason if a guarded function differs from the recorded releases, else None."""
        if self._bound and self._is_still_bound():
            return self.reason
        known, digests = _load_digests(self.path), list(self._compute_digests())
        changed = [binding.label for binding, digest in digests if digest not in known.get(binding.label, ())]
        self.reason = FallbackReason(Cause.SOURCE_CHANGED, (changed[0], self.package)) if changed else None
        bound = [(x.owner, x.name, x.get_value()) for x, _ in digests if hasattr(x.owner, x.name)]
        self._bound = tuple(zip(*bound, strict=True))
        return self.reason

    def record(self, version: str) -> None:
        """Accept the installed code from now on. `version` is the release of the adapter's library."""
        known = json.loads(self.path.read_text()) if self.path.exists() else {"functions": {}, "releases": []}
        known["releases"] = sorted({*known["releases"], version}, key=lambda x: [*map(int, re.findall(r"\d+", x))])
        for binding, digest in self._compute_digests():
            if digest == FOREIGN:  # recording that would let any patch pass
                raise ValueError(f"{binding.label} is wrapped or patched, so its code cannot be recorded")
            known["functions"][binding.label] = sorted({*known["functions"].get(binding.label, ()), digest})
        text = json.dumps(known, indent=1, sort_keys=True)
        self.path.write_text(re.sub(r'\n +("[^\n]*"(?=,?\n)(?<!\[)|\])', r" \1", text) + "\n")  # a line for each list
        _load_digests.cache_clear()
        self._bound = ()
