"""NanoTabPFN: alternating feature attention and sample attention."""

from collections import OrderedDict
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tfm import runtime
from tfm.engine.patch_detection import guard_methods
from tfm.models.base import TabularModel
from tfm.models.specs import extract_two_way_block
from tfm.nn import TwoWayBlock
from tfm.runtime import extraction
from tfm.runtime.encoder import compute_label_features

LabelEncoding = Literal["index", "signed", "one_hot"]


@guard_methods("reference")
class NanoTabPFN(TabularModel):
    """The defaults are those of automl/nanoTabPFN, whose state dicts load strictly.

    Args:
        width: Channels per cell.
        heads: Heads in both attention layers.
        hidden: Hidden channels of each MLP.
        layers: Number of layers.
        classes: Maximum number of classes.
        label_encoding: Label cell contents. `index`: the class index, and in query rows the context's mean.
            `signed`: -1 or +1, and 0 in query rows. `one_hot`: a one-hot vector, and zeros in query rows.
    """

    def __init__(
        self,
        width: int = 96,
        heads: int = 4,
        hidden: int = 192,
        layers: int = 3,
        classes: int = 2,
        label_encoding: LabelEncoding = "index",
    ) -> None:
        super().__init__(
            width=width, heads=heads, hidden=hidden, layers=layers, classes=classes, label_encoding=label_encoding
        )
        if label_encoding not in get_args(LabelEncoding):
            raise ValueError(f"label_encoding must be one of {get_args(LabelEncoding)}, got {label_encoding!r}")
        if label_encoding == "signed" and classes != 2:
            raise ValueError(f"label_encoding='signed' needs classes=2, got {classes}")
        if width % heads:
            raise ValueError(f"width {width} is not a multiple of heads {heads}")
        self.label_encoding = label_encoding
        label_channels = classes if label_encoding == "one_hot" else 1
        self.feature_encoder = nn.Sequential(OrderedDict(linear_layer=nn.Linear(1, width)))
        self.target_encoder = nn.Sequential(OrderedDict(linear_layer=nn.Linear(label_channels, width)))
        self.transformer_blocks = nn.ModuleList(TwoWayBlock(width, heads, hidden) for _ in range(layers))
        self.decoder = nn.Sequential(
            OrderedDict(linear1=nn.Linear(width, hidden), gelu=nn.GELU(), linear2=nn.Linear(hidden, classes))
        )

    def encode_labels(self, y: Tensor) -> Tensor:  # [tables, context_rows] -> [tables, context_rows + 1, channels]
        """Return each context row's label value, then the one shared by all query rows."""
        if self.label_encoding == "one_hot":
            return F.pad(compute_label_features(y, self.classes, y.dtype), (0, 0, 0, 1))
        if self.label_encoding == "signed":
            return F.pad(2 * y - 1, (0, 1))[..., None]
        index = y.to(torch.promote_types(self.dtype, torch.float32))
        return torch.cat([index, index.mean(1, keepdim=True)], dim=1)[..., None]

    def get_max_cell_value(self, dtype: torch.dtype) -> float:
        # Cells are standardized in at least fp32 before the embedding.
        return super().get_max_cell_value(torch.promote_types(dtype, torch.float32))

    def reference(self, x: Tensor, y: Tensor) -> Tensor:
        rows, context_rows = x.shape[1], y.shape[1]
        features = runtime.standardize(x, runtime.compute_column_moments(x[:, :context_rows]))
        labels = self.encode_labels(y)[:, torch.arange(rows, device=x.device).clamp(max=context_rows)]
        label_cells = self.target_encoder(labels.to(x.dtype))[:, :, None]
        cells = torch.cat([self.feature_encoder(features[..., None]), label_cells], dim=2)
        for block in self.transformer_blocks:
            cells = block(cells, context_rows)  # [tables, rows, columns + 1, width]
        return self.decoder(cells[:, context_rows:, -1])

    def describe(self) -> runtime.TwoWayNetwork:
        return runtime.TwoWayNetwork(
            features=extraction.extract_linear(*extraction.extract_sequence(self.feature_encoder, 1)),
            labels=extraction.extract_linear(*extraction.extract_sequence(self.target_encoder, 1)),
            layers=tuple(extract_two_way_block(block) for block in self.transformer_blocks),
            decoder=extraction.extract_mlp(*extraction.extract_sequence(self.decoder, 3)),
        )
