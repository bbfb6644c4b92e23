"""The backends that run blocks, and backend selection.

`TorchBackend` defines every step. The others override the steps that they have kernels for.
"""

from tfm.engine.routes import Route, choose_route, create_backend
from tfm.engine.torch_backend import TorchBackend as Backend

__all__ = ["Backend", "Route", "choose_route", "create_backend"]
