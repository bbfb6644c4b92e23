"""Fits and applies tabicl's `PreprocessingPipeline` on all columns at once. The fitted objects are tabicl's own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import PowerTransformer, StandardScaler

from tfm.adapters import routing, single_calls
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabicl.modules import preprocessing
from tfm.engine import modes, settings
from tfm.preprocessing import normalization
from tfm.preprocessing.normalization import Normalization, OutlierBounds, PowerStatistics, Scaling
from tfm.runtime.extraction import get_original_class

MIN_GPU_CELLS = 2**16  # a smaller table takes less time on the CPU than a GPU's launches
MAX_CELL_VALUE = 1e15  # the squares of larger ones can overflow in tabicl's float32
TRACE_NAME = "preprocessing"

_FEATURE = "Preprocessing is not batched"
_CLASSES = ("PreprocessingPipeline", "CustomStandardScaler", "OutlierRemover")
_TABICL_CODE = [f"{name}.{method}" for name in _CLASSES for method in ("__init__", "fit", "transform")]
_SKLEARN_CODE = [
    *(f"PowerTransformer.{name}" for name in ("_fit", "transform", "_yeo_johnson_optimize")),
    *("_is_constant_feature", "_handle_zeros_in_scale", "StandardScaler.transform"),
]
_SCIPY_CODE = [
    *qualify_names("scipy.stats", "yeojohnson"),
    *qualify_names("scipy.stats._morestats", "yeojohnson_normmax", "_yeojohnson_transform"),
]
_GUARDS = [
    SourceGuard(__file__, names, feature=_FEATURE, follows_calls=False)
    for names in (
        qualify_names(preprocessing, *_TABICL_CODE),
        qualify_names("sklearn.preprocessing._data", *_SKLEARN_CODE),
        _SCIPY_CODE,
    )
]


def _is_supported(pipeline: Any, X: Any) -> bool:
    if get_original_class(pipeline) is not preprocessing.PreprocessingPipeline or not routing.can_route():
        return False
    if type(X) is not np.ndarray or X.dtype not in (np.float32, np.float64) or X.ndim != 2 or X.size == 0:
        return False
    if pipeline.normalization_method not in ("none", "power") or not (X.flags.forc and X.flags.writeable):
        return False
    is_in_range = X.min() > -MAX_CELL_VALUE and X.max() < MAX_CELL_VALUE  # false for NaN
    return is_in_range and not modes.find_interception() and not any(guard.check_source() for guard in _GUARDS)


def _choose_device(X: np.ndarray) -> torch.device:
    device = getattr(settings.current.estimator, "device_", None)
    is_gpu = isinstance(device, torch.device) and device.type == "cuda"
    return device if is_gpu and X.size >= MIN_GPU_CELLS else torch.device("cpu")  # type: ignore[return-value]


def _set_fitted(estimator: Any, X: np.ndarray, **attributes: Any) -> Any:
    vars(estimator).update(n_features_in_=X.shape[1], **attributes)
    return estimator


def _fit(pipeline: Any, X: np.ndarray) -> Any:
    uses_power, threshold = pipeline.normalization_method == "power", pipeline.outlier_threshold
    table, tensors = normalization.fit_normalization(torch.from_numpy(X), _choose_device(X), uses_power, threshold)
    fitted = {name: tensor.numpy() for name, tensor in tensors.items()}
    scaler = _set_fitted(preprocessing.CustomStandardScaler(), X, mean_=fitted["mean"], scale_=fitted["scale"])
    _set_fitted(pipeline, X, standard_scaler_=scaler, normalizer_=None, X_transformed_=table.numpy())
    if uses_power:
        moments = {"mean_": fitted["power_mean"], "var_": fitted["power_variance"], "scale_": fitted["power_scale"]}
        inner_scaler = StandardScaler(copy=False).set_output(transform="default")
        _set_fitted(inner_scaler, X, n_samples_seen_=np.float64(len(X)), **moments)
        pipeline.normalizer_ = _set_fitted(PowerTransformer(), X, lambdas_=fitted["exponents"], _scaler=inner_scaler)
        pipeline.X_min_, pipeline.X_max_ = fitted["minimum"][None], fitted["maximum"][None]
    pipeline.outlier_remover_ = _set_fitted(
        preprocessing.OutlierRemover(threshold=threshold),
        X,
        means_=fitted["inlier_mean"],
        stds_=fitted["inlier_deviation"],
        lower_bounds_=fitted["lower"],
        upper_bounds_=fitted["upper"],
    )
    return pipeline


def _read_normalization(pipeline: Any) -> Normalization | None:
    """Return None if a fitted step is not as `fit` makes it."""
    scaler, power, outliers = pipeline.standard_scaler_, pipeline.normalizer_, pipeline.outlier_remover_
    classes = [get_original_class(step) for step in (scaler, outliers)]
    if classes != [preprocessing.CustomStandardScaler, preprocessing.OutlierRemover]:
        return None
    is_default_power = type(power) is PowerTransformer and power.method == "yeo-johnson" and power.standardize
    if not (power is None or is_default_power) or not -scaler.clip_min == scaler.clip_max == normalization.CLIP:
        return None
    convert = functools.partial(torch.tensor, device="cpu")
    return Normalization(
        Scaling(convert(scaler.mean_), convert(scaler.scale_)),
        power and PowerStatistics(*map(convert, (power.lambdas_, power._scaler.mean_, power._scaler.scale_))),
        OutlierBounds(convert(outliers.lower_bounds_), convert(outliers.upper_bounds_)),
    )


def _transform(pipeline: Any, X: np.ndarray) -> np.ndarray | None:
    """Return None where tabicl raises, or clips the rows because their transform overflows."""
    is_fitted = hasattr(pipeline, "outlier_remover_") and not hasattr(pipeline, "feature_names_in_")
    if not is_fitted or pipeline.n_features_in_ != X.shape[1] or not (fitted := _read_normalization(pipeline)):
        return None
    table = torch.from_numpy(X.astype(np.result_type(X, pipeline.standard_scaler_.mean_), copy=False))
    result = normalization.apply_normalization(table, _choose_device(X), fitted)
    return None if result is None else result.numpy()


def batch_fit(fit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fit)
    def method(pipeline: Any, X: Any, y: Any = None) -> Any:
        # Below a threshold of 2, a column can be left with fewer than two inliers.
        if not (_is_supported(pipeline, X) and len(X) > 1 and pipeline.outlier_threshold >= 2):
            return fit(pipeline, X, y)
        settings.count_step(TRACE_NAME)
        vars(pipeline).pop("feature_names_in_", None)
        return single_calls.call_unrouted(_fit, pipeline, X)

    return method


def batch_transform(transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def method(pipeline: Any, X: Any) -> Any:
        if not _is_supported(pipeline, X) or (result := single_calls.call_unrouted(_transform, pipeline, X)) is None:
            return transform(pipeline, X)
        settings.count_step(TRACE_NAME)
        return result

    return method


def use_estimator_device(original_method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an estimator's method, so that the pipelines that it calls can find its device."""

    @functools.wraps(original_method)
    def method(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        with settings.override("estimator", estimator):
            return original_method(estimator, *args, **kwargs)

    return method
