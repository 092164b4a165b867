"""Lets `torch.fx` record a function as one call, where it would trip on checks of shapes."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


def proxy_among(*values: object) -> Proxy | None:
    for value in values:
        if isinstance(value, Proxy):
            return value
    return None


def fx_leaf[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Unlike `torch.fx.wrap`, this holds under whatever name the caller imported it."""

    @functools.wraps(function)
    def leaf(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (proxy := proxy_among(*args, *kwargs.values())) is None:
            return function(*args, **kwargs)
        return proxy.tracer.create_proxy("call_function", leaf, args, kwargs)

    return leaf
