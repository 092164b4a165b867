"""The order of the passes. Each is a file of rules for `Graph.rewrite`."""

from pano_kernels.inference.graph import Graph
from pano_kernels.inference.passes import (
    attention,
    canonicalize,
    concatenation,
    epilogue,
    fold_scaling,
    fold_shortcut,
    hoist_pointwise,
    inverted_residual,
    narrow,
    prologue,
    quantize,
    select_kernels,
    ties,
    tokens,
)


def simplify(graph: Graph) -> None:
    """Algebra that leaves ATen's operators, and less for them to do: for any device, and export."""
    graph.rewrite(canonicalize.drop_idle)
    graph.rewrite(fold_scaling.fold, fold_shortcut.fold)
    graph.rewrite(hoist_pointwise.hoist)


def recognize(graph: Graph) -> None:
    """One form for attention, for layers on tokens and for SiLU, however they were written."""
    graph.rewrite(canonicalize.drop_idle)
    graph.rewrite(attention.recognize)
    graph.rewrite(*tokens.RULES, attention.select)
    graph.rewrite(epilogue.recognize_silu)


def fuse(graph: Graph) -> None:
    """Both, and then the fused ops wherever they apply."""
    if graph.options.quantized is not None:
        quantize.number_calls(graph)
    recognize(graph)
    graph.rewrite(concatenation.distribute)
    simplify(graph)
    graph.rewrite(select_kernels.select)
    graph.rewrite(*epilogue.RULES)
    graph.rewrite(*prologue.RULES)
    for rule in inverted_residual.RULES:
        graph.rewrite(rule)
    graph.rewrite(prologue.layer_norm)
    graph.rewrite(concatenation.nest)
    ties.keep(graph)
    if graph.options.quantized:
        quantize.apply(graph, graph.options.quantized)
        narrow.apply(graph)
