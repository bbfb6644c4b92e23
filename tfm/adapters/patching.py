"""Patches one instance by changing its class to a subclass whose methods route to the runtime.

The class survives copies, pickles and scikit-learn's clones, and affects neither other instances nor the state dict.
Pickles refer to `allocate_patched` and `get_patched_class` by name, so those names must stay.
"""

import copy
import copyreg
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from tfm.adapters import constructor_hooks, context_cache, network_calls, registry, routing
from tfm.adapters.lookup import find_patch
from tfm.adapters.nesting import find_inner_estimators
from tfm.adapters.patch_types import AnyPatch, EstimatorPatch, ModulePatch, ScopePatch
from tfm.adapters.warning_frames import hide_wrappers
from tfm.models import TabularModel
from tfm.runtime import spec_cache
from tfm.runtime.extraction import get_original_class

_set_type = vars(object)["__class__"].__set__  # bypasses a patched class's `__class__` property


def is_patched(instance: Any) -> bool:
    return get_original_class(instance) is not type(instance)


def _patch_after_call(original_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original_method)
    def method(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        with constructor_hooks.patch_new_instances(patched=False):  # the library may share the new network
            result = original_method(estimator, *args, **kwargs)
            patch_target(estimator)
        return result

    return method


def _patch_new_estimators(original_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original_method)
    def method(*args: Any, **kwargs: Any) -> Any:
        for package in sys.modules.keys() & registry.get_packages():
            constructor_hooks.install_hooks(package, get_patched_class)
        with constructor_hooks.patch_new_instances(patched=True):
            return original_method(*args, **kwargs)

    return method


def _invalidate_specs(module: nn.Module) -> None:
    for submodule in (module, *module.children()):  # a stage's spec may be cached on a child
        spec_cache.invalidate(submodule)


def _invalidate_before_call(original_method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `_apply`, through which `to`, `cpu` and `half` move the weights, to drop cached specs."""

    @functools.wraps(original_method)
    def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _invalidate_specs(module)
        return original_method(module, *args, **kwargs)

    return method


def allocate_patched(base_cls: type) -> Any:
    return object.__new__(get_patched_class(base_cls))


def _reduce_patched(instance: Any, protocol: int) -> tuple[Any, ...]:
    base_cls = get_original_class(instance)
    constructor, args, *state = base_cls.__reduce_ex__(instance, max(protocol, 2))
    if constructor is copyreg.__newobj__:  # type: ignore[attr-defined]
        return allocate_patched, (base_cls,), *state
    return constructor, args, *state


def _create_methods(
    base_cls: type, patch: AnyPatch | None, get_method: Callable[[str], Callable[..., Any]]
) -> dict[str, Callable[..., Any]]:
    if isinstance(patch, ModulePatch):
        names = [name for name in patch.handlers if hasattr(base_cls, name)]
        wrapped = {name: routing.wrap_with_handler(patch, get_method(name), name) for name in names}
        return wrapped | {"_apply": _invalidate_before_call(get_method("_apply"))}
    if isinstance(patch, EstimatorPatch):
        decorators = [
            *patch.decorators.items(),
            *((name, _patch_after_call) for name in patch.rebuild_methods),
            *((name, _patch_new_estimators) for name in patch.constructing_methods),
        ]
        decorated: dict[str, Callable[..., Any]] = {}
        for name, decorate in decorators:
            if hasattr(base_cls, name):
                decorated[name] = decorate(decorated.get(name) or get_method(name))
        return decorated
    assert patch is not None
    methods = {name: routing.wrap_with_router(get_method(name)) for name in patch.methods}
    for name, decorate in patch.decorators.items():
        if hasattr(base_cls, name):
            methods[name] = decorate(methods.get(name) or get_method(name))
    return {name: _patch_new_estimators(x) for name, x in methods.items()} if patch.builds_estimators else methods


def _assign_class(instance: Any, cls: type) -> None:
    _set_type(instance, cls if "_tfm_patched" in vars(cls) else get_patched_class(cls))


def _patch_clone(original_method: Callable[..., Any]) -> Callable[..., Any]:
    def method(estimator: Any) -> Any:
        clone = original_method(estimator)
        patch_target(clone)
        return clone

    return method


def _create_patched_class(base_cls: type) -> type:
    def get_method(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base_cls, name))
        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            # Looked up in each call, so that a later patch of the original class applies.
            return getattr(super(cls, instance), name)(*args, **kwargs)

        return method

    members: dict[str, Any] = _create_methods(base_cls, find_patch(base_cls), get_method)
    members = network_calls.wrap_observed_methods(base_cls, members, get_method)
    for member in () if issubclass(base_cls, nn.Module) else members.values():
        hide_wrappers(member)
    if hasattr(base_cls, "__sklearn_clone__"):
        members["__sklearn_clone__"] = _patch_clone(get_method("__sklearn_clone__"))
    # Code such as `super(self.__class__, self)` and `remove_parametrizations` must see the original class.
    members |= {"__class__": property(get_original_class, _assign_class), "__reduce_ex__": _reduce_patched}
    names = {"__module__": base_cls.__module__, "__qualname__": base_cls.__qualname__, "__doc__": base_cls.__doc__}
    cls: Any = type(base_cls)(base_cls.__name__, (base_cls,), members | names | {"_tfm_patched": members})
    return cls


def get_patched_class(base_cls: type) -> type:
    """Return the patched subclass. `__subclasses__` is weak; a cache would keep a parametrized module alive."""
    subclasses: list[type] = type.__subclasses__(base_cls)
    return next((cls for cls in subclasses if "_tfm_patched" in vars(cls)), None) or _create_patched_class(base_cls)


def _calls_super_of_own_type(base_cls: type) -> bool:
    """Return whether a method calls `super(type(self), self)`, which recurses without end in any subclass."""
    members = [item for base in base_cls.__mro__ if base not in nn.Module.__mro__ for item in vars(base).items()]
    for name, member in members:
        code = getattr(member, "__code__", None)
        if name != "__init__" and isinstance(code, CodeType) and "super" in code.co_names and "type" in code.co_names:
            operands = [instruction.argval for instruction in dis.get_instructions(code)]
            if ("super", "type") in itertools.pairwise(operands):
                return True
    return False


class PatchSite(NamedTuple):
    name: str
    instance: Any
    patch: AnyPatch


def _get_children(target: Any, patch: AnyPatch | None) -> Iterator[tuple[str, Any]]:
    if isinstance(target, nn.Module):
        yield from target.named_children()
        return
    if patch is None and not hasattr(type(target), "get_params"):
        return
    if isinstance(patch, EstimatorPatch):
        networks = dict.fromkeys(container[key] for container, key in patch.get_network_slots(target))
        yield from ((f"network{index or ''}", network) for index, network in enumerate(networks))
    for name, inner in find_inner_estimators(target):
        # A library may share networks between estimators, so only copies of those in known slots are patched.
        is_patched_on_creation = is_patched(inner) and isinstance(patch, ScopePatch)
        if patch is None or not isinstance(inner, nn.Module) or is_patched_on_creation:
            yield name, inner


def _needs_patch(instance: Any, patch: AnyPatch, ancestors: tuple[AnyPatch, ...]) -> bool:
    """Return whether to patch `instance`, given the patches of its ancestor modules."""
    enclosing = [outer for outer in ancestors if isinstance(outer, ModulePatch) and outer.extract_spec is not None]
    if isinstance(patch, ModulePatch):
        block_classes = [outer.cls for outer in enclosing if not outer.is_stage]
        return patch.covered_by is None or not any(issubclass(cls, patch.covered_by) for cls in block_classes)
    if not isinstance(instance, nn.Module):
        return True
    # A user may call any of the model's modules directly. torch.nn's leaves are covered by their parents.
    is_entry = (
        not ancestors or isinstance(instance, nn.Sequential) or not type(instance).__module__.startswith("torch.")
    )
    return is_entry and not enclosing and get_original_class(instance).forward is not nn.Module.forward


def _visit_sites(
    instance: Any, name: str, ancestors: tuple[AnyPatch, ...], seen: dict[int, Any]
) -> Iterator[PatchSite]:
    is_compiled = hasattr(type(instance), "_torchdynamo_orig_callable")
    # TorchScript has no Python methods to patch, and tfm's models already use the runtime.
    if id(instance) in seen or is_compiled or isinstance(instance, torch.jit.ScriptModule | TabularModel):
        return
    seen[id(instance)] = instance
    patch = find_patch(get_original_class(instance))
    if patch is not None and _needs_patch(instance, patch, ancestors):
        yield PatchSite(name, instance, patch)
    if patch is not None and isinstance(instance, nn.Module):
        ancestors = (*ancestors, patch)
    for child_name, child in _get_children(instance, patch):
        yield from _visit_sites(child, f"{name}.{child_name}".lstrip("."), ancestors, seen)


def find_patch_sites(target: Any) -> Iterator[PatchSite]:
    """Yield each patchable object in `target` once. An estimator is yielded before its networks are looked up."""
    return _visit_sites(target, "", (), {})


def _copy_down_to_blocks(module: nn.Module) -> nn.Module:
    """Shallow-copy `module` down to its blocks, whose classes change. Their submodules and weights stay shared."""
    clone = copy.copy(module)
    vars(clone).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict | set)})
    patch = find_patch(get_original_class(module))
    if not isinstance(patch, ModulePatch) or patch.is_stage:
        # Not `named_children`, which omits a module's second name and would leave that entry shared.
        clone._modules.update({name: _copy_down_to_blocks(x) for name, x in module._modules.items() if x is not None})
    return clone


def _unshare_networks(estimator: Any, patch: EstimatorPatch, patched: bool) -> None:
    """Copy each network whose classes will change, since other estimators may share it."""
    patch.on_patch(estimator, patched)
    copies: dict[nn.Module, nn.Module] = {}
    for container, key in patch.get_network_slots(estimator):
        network = container[key]
        if network not in copies:
            needs_copy = any(is_patched(site.instance) != patched for site in find_patch_sites(network))
            copies[network] = _copy_down_to_blocks(network) if needs_copy else network
        container[key] = copies[network]


def _set_patched(target: Any, patched: bool) -> None:
    would_recurse: Any = functools.cache(_calls_super_of_own_type)  # it disassembles every method
    with constructor_hooks.patch_new_instances(patched=False):
        for name, instance, patch in find_patch_sites(target):
            if patched and isinstance(instance, nn.Module) and isinstance(instance, Hashable):
                routing.names[instance] = name
            if not patched:
                _set_type(instance, get_original_class(instance))
            elif not (is_patched(instance) or would_recurse(type(instance))):
                _set_type(instance, get_patched_class(type(instance)))
            if isinstance(patch, EstimatorPatch):
                _unshare_networks(instance, patch, patched)
            elif not patched and isinstance(instance, Hashable):
                routing.outcomes.pop(instance, None)
                routing.single_outcomes.pop(instance, None)
                context_cache.invalidate(instance)
            if not patched and isinstance(instance, nn.Module):
                _invalidate_specs(instance)


def patch_target(target: Any) -> None:
    _set_patched(target, patched=True)


def clone_patched(estimator: Any) -> Any:
    from sklearn.base import clone

    patch_target(copied := clone(estimator))
    return copied


def unpatch_target(target: Any) -> None:
    _set_patched(target, patched=False)
