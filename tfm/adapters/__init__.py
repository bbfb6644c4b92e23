"""Runs other libraries' models on the runtime. An adapter only extracts specs and routes calls."""

from torch import nn

from tfm.adapters import patching
from tfm.adapters.enabling import disable, enable
from tfm.adapters.estimates import estimate_memory, estimate_time
from tfm.adapters.library import LibraryAdapter
from tfm.adapters.registry import register_adapter
from tfm.adapters.report import Explanation, get_own_model

__all__ = [
    "Explanation",
    "LibraryAdapter",
    "accelerate",
    "disable",
    "enable",
    "estimate_memory",
    "estimate_time",
    "register_adapter",
    "restore",
]


def accelerate[Target](model_or_estimator: Target) -> Target:
    """Patch this one object in place to run on tfm, before or after `fit`, and return it.

    Args:
        model_or_estimator: any `torch.nn.Module`; an estimator of tabicl or tabpfn; or a scikit-learn pipeline, search
            or ensemble around those.

    Whole stages and blocks run fused where tfm recognizes their code. Elsewhere, large attention and linear calls do.
    `explain` reports how each module runs, and `restore` removes the patch.

        classifier = tfm.accelerate(TabICLClassifier()).fit(X, y)
    """
    is_model = isinstance(model_or_estimator, nn.Module) or get_own_model(model_or_estimator) is not None
    if not is_model and next(patching.find_patch_sites(model_or_estimator), None) is None:
        raise TypeError(
            f"found nothing to patch in a {type(model_or_estimator).__name__}. Supported: any torch.nn.Module, the "
            "estimators of tabicl and tabpfn, and scikit-learn pipelines, searches and ensembles around those"
        )
    patching.patch_target(model_or_estimator)
    return model_or_estimator


def restore[Target](model_or_estimator: Target) -> Target:
    """Undo `accelerate` on this object, in place, and return it. The library's own code then runs, on the fitted state.

    Args:
        model_or_estimator: anything that `accelerate` takes.
    """
    patching.unpatch_target(model_or_estimator)
    return model_or_estimator
