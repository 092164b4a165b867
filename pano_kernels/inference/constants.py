"""Weights, and what is computed from them alone. Plans for all input sizes share them."""

import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakIdKeyDictionary

from pano_kernels.ops.fused import packing


class Constants:
    """Knows each by how it was computed, so that equal ones are stored and packed once."""

    def __init__(self) -> None:
        self._keys, self._copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._derived: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def own(self, tensor: Tensor, key: str | None = None) -> Tensor:
        """Of a tensor that nothing else can change."""
        if tensor not in self._keys:
            self._keys[tensor] = key or str(next(self._numbers))
        return packing.freeze(tensor)

    def adopt(self, tensor: Tensor) -> Tensor:
        """A tensor from outside the module, such as a global, is copied."""
        if tensor in self._keys:
            return tensor
        if tensor not in self._copies:
            self._copies[tensor] = self.own(tensor.detach().clone())
        return self._copies[tensor]

    def derive(
        self, function: object, arguments: dict[str, Any], compute: Callable[[], Any]
    ) -> Any:
        """compute(), unless a result of `function` for these arguments is still in use."""
        named = map_aggregate(
            arguments, lambda each: [self._keys[each]] if isinstance(each, Tensor) else each
        )
        key = hashlib.blake2b(repr((function, named)).encode(), digest_size=16).hexdigest()
        places = itertools.count()

        def shared(result: Any) -> Any:
            if not isinstance(result, Tensor):
                return result
            own = f"{key}/{next(places)}"
            return self._derived.setdefault(own, self.own(result, own))

        known = self._derived.get(key)
        if known is None and isinstance(known := map_aggregate(compute(), shared), Tensor):
            self._derived[key] = known
        return known
