"""The supported libraries' models at full size, with released weights or seeded ones that need no download."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfm.benchmark.weights import build_seeded

TABPFN_VERSIONS = ("v2", "v2_5", "v2_6", "v3", "v3_5")
BUCKET_COUNT = 5000  # of a TabPFN regressor
SDM_MODELS = {"sdm": "TabICLv2", "kumo": "KumoTabular", "tabfm": "TabFM"}
LIBRARY_MODELS = ("tabicl", *SDM_MODELS, *(f"tabpfn-{version}" for version in TABPFN_VERSIONS))


def _get_tabicl_arguments(classification: bool, **sizes: Any) -> dict[str, Any]:
    """Return the constructor arguments in which the released v2 models differ from the defaults, and `sizes`."""
    task = {"max_classes": 10} if classification else {"max_classes": 0, "bias_free_ln": True}
    return {"row_rope_interleaved": False} | task | sizes


def create_tabicl_network(classification: bool = True, **sizes: Any) -> nn.Module:
    from tfm.adapters.tabicl.patches import TabICL

    return build_seeded(lambda: TabICL(**_get_tabicl_arguments(classification, **sizes)))


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tfm-")


@functools.cache
def _save_tabicl_checkpoint(classification: bool, **sizes: Any) -> Path:
    path = Path(tempfile.mkdtemp(dir=_get_temporary_directory().name), "seeded.ckpt")
    weights = create_tabicl_network(classification, **sizes).state_dict()
    torch.save({"config": _get_tabicl_arguments(classification, **sizes), "state_dict": weights}, path)
    return path


def create_tabicl_estimator(
    classification: bool = True, released: bool = False, sizes: dict[str, Any] | None = None, **options: Any
) -> Any:
    import tabicl

    if not released:
        options |= {"model_path": _save_tabicl_checkpoint(classification, **sizes or {}), "allow_auto_download": False}
    return (tabicl.TabICLClassifier if classification else tabicl.TabICLRegressor)(**options)


def create_sdm_network(classification: bool = True, **sizes: Any) -> nn.Module:
    from sdm.models.tabiclv2.model import _TabICLv2

    classes, quantiles = (10, 0) if classification else (0, 999)
    return build_seeded(lambda: _TabICLv2(classes, quantiles, norm_bias=classification, **sizes))


def create_sdm_model(name: str, classification: bool = True, released: bool = False, **options: Any) -> nn.Module:
    """Create `sdm.models.<name>`. A seeded TabFM has full width but two ICL layers, not a billion parameters."""
    import sdm

    task, cls = "classification" if classification else "regression", getattr(sdm.models, name)
    if released:
        return cls(task=task, **options)

    def build() -> nn.Module:
        if name != "TabFM":
            return cls(task=task, pretrained=False, **options)
        from sdm.models.tabfm.model import _TabFM

        model = cls(task=task, pretrained=False, device="meta")
        model.models[task] = _TabFM(num_classes=10 if classification else 0, num_icl_layers=2)
        return model

    return build_seeded(build)


class SdmEstimator:
    """A scikit-learn interface on arrays, so that sdm's models are timed and tested like the others."""

    def __init__(self, model: Any, classification: bool = True, **options: Any) -> None:
        self.model, self.classification, self.options = model, classification, options

    def table(self, values: np.ndarray, column_type: str = "numerical") -> Any:
        import pandas as pd
        import sdm

        frame = pd.DataFrame(values).add_prefix(column_type)
        return sdm.TableTensor.from_pandas(frame, dict.fromkeys(frame, column_type)).to(
            next(self.model.parameters()).device
        )

    def to_tensor(self, x: np.ndarray) -> Tensor:
        return torch.as_tensor(x, dtype=torch.float32, device=next(self.model.parameters()).device)

    def labels(self, y: np.ndarray) -> Any:
        return self.table(y, "categorical" if self.classification else "numerical")

    def fit(self, x: np.ndarray, y: np.ndarray) -> "SdmEstimator":
        generator = torch.Generator(next(self.model.parameters()).device).manual_seed(0)
        self.model.fit(self.to_tensor(x), self.labels(y), generator=generator, **self.options)
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(self.to_tensor(x)).numerical.float().cpu().numpy()

    predict = predict_proba


def create_tabpfn_network(version: str, classification: bool = True, **sizes: Any) -> tuple[nn.Module, Any]:
    from tabpfn.architectures import ARCHITECTURES

    architecture = ARCHITECTURES[f"tabpfn_{version}"]
    settings = {"max_num_classes": 10 if classification or version == "v3_5" else 0, "num_buckets": BUCKET_COUNT}
    config, _ = architecture.parse_config(settings | ({"icl_num_kv_heads_test": 1} if version == "v3" else {}) | sizes)
    return build_seeded(lambda: architecture.get_architecture(config)), config


def create_tabpfn_estimator(
    version: str,
    classification: bool = True,
    released: bool = False,
    sizes: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    import tabpfn
    from tabpfn.constants import ModelVersion
    from tabpfn.inference_config import InferenceConfig
    from tabpfn.regressor import FullSupportBarDistribution

    cls = tabpfn.TabPFNClassifier if classification else tabpfn.TabPFNRegressor
    if released:
        return cls.create_default_for_version(ModelVersion[version.upper()], **options)
    # From v2.6 on the preprocessing settings come with the checkpoint, so use those of v2.5.
    config_version = ModelVersion.V2 if version == "v2" else ModelVersion.V2_5
    preprocessing = InferenceConfig.get_default("multiclass" if classification else "regression", config_version)
    network, config = create_tabpfn_network(version, classification, **sizes or {})
    buckets = None if classification else FullSupportBarDistribution(torch.linspace(-4, 4, config.num_buckets + 1))
    if hasattr(tabpfn, "ModelSpecs"):
        specs = tabpfn.ModelSpecs(network, config, preprocessing, buckets)
    elif classification:  # earlier releases have a class for each task
        specs = tabpfn.base.ClassifierModelSpecs(network, config, preprocessing)
    else:
        specs = tabpfn.base.RegressorModelSpecs(network, config, preprocessing, buckets)
    return cls(model_path=specs, **options)


def create_network(library: str, is_shallow: bool) -> nn.Module:
    """Create a full-width network, if `is_shallow` with two ICL layers. `library` may be `kumo-small`."""
    if library == "tabicl":
        return create_tabicl_network(True, **{"icl_num_blocks": 2} if is_shallow else {})
    if library == "sdm":
        return create_sdm_network(True, **{"num_icl_layers": 2} if is_shallow else {})
    if library.startswith("tabpfn"):
        return create_tabpfn_network(library.removeprefix("tabpfn-"), True, **{"nlayers": 2} if is_shallow else {})[0]
    options: dict[str, Any] = {"size": "small"} if library == "kumo-small" else {}
    model: Any = create_sdm_model(SDM_MODELS[library.removesuffix("-small")], **options)
    network = model.models["classification"]
    if is_shallow:
        del network.icl_block.layers[2:]
    return network


def create_estimator(
    library: str,
    device: torch.device,
    released: bool = False,
    members: int | None = None,
    cached: bool = False,
    is_tuned: bool = False,
) -> Any:
    """Create a classifier with the library's default settings. `members` overrides the ensemble size.

    With `cached`, `fit` encodes the context, as it always does in sdm. `is_tuned` takes the fastest settings that
    need no other package and no compiling; for sdm that is fp16 autocast, which the caller applies.
    """
    if library in SDM_MODELS:
        model = create_sdm_model(SDM_MODELS[library], released=released).to(device)
        return SdmEstimator(model) if members is None else SdmEstimator(model, num_estimators=members)
    options: dict[str, Any] = {"device": device} | ({} if members is None else {"n_estimators": members})
    if library == "tabicl":
        return create_tabicl_estimator(released=released, kv_cache=cached, use_amp=is_tuned or "auto", **options)
    options |= {"fit_mode": "fit_with_cache"} if cached else {}
    options |= {"n_preprocessing_jobs": -1, "inference_config": {"ENABLE_GPU_PREPROCESSING": True}} if is_tuned else {}
    return create_tabpfn_estimator(
        library.removeprefix("tabpfn-"), released=released, ignore_pretraining_limits=True, **options
    )


def get_patch_target(model: Any) -> Any:
    return model.model if isinstance(model, SdmEstimator) else model


def create_tabicl_config(device: torch.device) -> Any:
    """Create a config that disables TabICL's own autocast, which is on by default even on the CPU."""
    from tfm.adapters.tabicl.patches import InferenceConfig

    config, stage = InferenceConfig(), {"device": device, "use_amp": False}
    config.update_from_dict({name: stage for name in ("COL_CONFIG", "ROW_CONFIG", "ICL_CONFIG")})
    return config


def call_network(library: str, network: Any, x: Tensor, y: Tensor) -> Tensor:
    """Run `network` on `x` `[rows, columns]` and `y` `[context_rows]`, under the caller's autocast state."""
    if library == "tabicl":
        return network(x[None], y[None].float(), inference_config=create_tabicl_config(x.device))[0]
    if library == "sdm":
        return network(x, y, num_classes=10)
    if library in SDM_MODELS:
        return network(x, y, x.new_zeros(x.shape[1], dtype=torch.bool))
    return network(x[:, None], y.float(), **({"task_type": "multiclass"} if library == "tabpfn-v3_5" else {}))


def get_network(library: str, fitted: Any) -> nn.Module:
    if library in SDM_MODELS:
        return fitted.model.models["classification"]
    return fitted.model_ if library == "tabicl" else fitted.models_[0]
