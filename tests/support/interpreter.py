"""Makes Triton's interpreter faster, without changing what it computes."""

from triton.runtime.interpreter import GridExecutor, InterpretedFunction

_patched = set()  # the modules for which it has patched triton.language in this launch


def _grid(executor, *args, run=GridExecutor.__call__, **kwargs):
    _patched.clear()
    return run(executor, *args, **kwargs)


def _device_function(function, *args, call=InterpretedFunction.__call__, **kwargs):
    """Patching triton.language again for each call would take a third of the interpreter's time."""
    if function.fn.__module__ in _patched:
        return function.rewrite()(*args, **kwargs)
    _patched.add(function.fn.__module__)
    return call(function, *args, **kwargs)


CALLS = {GridExecutor: _grid, InterpretedFunction: _device_function}
