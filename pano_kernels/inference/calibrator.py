"""Makes a module int8: observes its GEMMs, and leaves out those that measure too sensitive."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels import quantization
from pano_kernels.inference import agreement
from pano_kernels.inference.agreement import Agreement
from pano_kernels.inference.explanation import shortened
from pano_kernels.inference.graph import Graph, Node, Options, Refusal, Statistics
from pano_kernels.inference.module import Optimized
from pano_kernels.inference.operators import invoke
from pano_kernels.inference.passes import quantize
from pano_kernels.inference.passes.quantize import Gemm
from pano_kernels.inference.plan import isolated
from pano_kernels.inference.replay import Values, operands_of

Batch = tuple[Any, ...]

TOLERANCE = 0.1
_GOOD_ENOUGH = 0.02  # Below this error, no layer is measured.
_MOST_COMPARED = 8  # batches
_MOST_TRIALS = 48  # A deeper network's neighbouring layers are measured together.
_OUTLIER = 4  # times the error for each unit of time saved, over the network's average
_MOST_FORGONE = 0.5  # of the time that int8 could save
# A layer on one pixel gives calibration few values, and mostly costs nothing.
_SMALLEST_SAVING_ON_A_PIXEL = 0.01


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _checked(batches: Iterable[Batch], example: Batch) -> Iterator[Batch]:
    def kinds(batch: Batch) -> list[object]:
        return [(x.dim(), x.dtype, x.device) for x in _tensors(batch)]

    for batch in batches:
        if not isinstance(batch, tuple | list) or kinds(tuple(batch)) != kinds(example):
            raise TypeError(
                "calibration must give tuples like example_inputs, such as [(x,) for x in images], "
                "with the same types and numbers of axes"
            )
        # −∞ may be a mask's.
        if not all(x.numel() and x.max() < math.inf for x in _tensors(batch)):
            raise ValueError("a calibration batch is empty, or has values that are not finite")
        # A loader may fill the same tensor again.
        yield pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), tuple(batch))


def _steps(graph: Graph, values: Values, first: int = 0) -> Iterator[tuple[int, Node]]:
    """Runs the nodes from `first` on, each after it is yielded, unless `values` has it by then."""
    last_reader = graph.last_readers()
    for index, node in list(enumerate(graph.nodes))[first:]:
        yield index, node
        if node not in values:
            values[node] = invoke(node.target, operands_of(node, values))
        for each in node.all_input_nodes:
            if last_reader[each] is node:
                del values[each]


def _by_node(gemms: Iterable[Gemm]) -> dict[Node, list[Gemm]]:
    found = collections.defaultdict(list)
    for each in gemms:
        found[each.node].append(each)
    return found


class _Calibration:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wide = self._with({})
        self.observers: dict[Hashable, quantization.ActivationObserver] = {}
        self.savings: collections.Counter[Hashable] = collections.Counter()
        self.names: dict[Hashable, str] = {}
        self.compared: list[Batch] = []
        self._batches, self._spacing = 0, 1

    def _with(self, quantized: dict[Hashable, Statistics]) -> Optimized:
        return Optimized(self.module, Options(int8=True, quantized=quantized), False, None)

    def observe(self, batch: Batch) -> None:
        graph = self.wide.plan(*batch).graph
        savings = {each: each.saving() for each in quantize.gemms(graph)}
        least = _SMALLEST_SAVING_ON_A_PIXEL * sum(x for x in savings.values() if x > 0)
        gemms = _by_node(
            each
            for each, saving in savings.items()
            if saving > (least if each.node.meta["val"].shape[2:] == (1, 1) else 0)
            or each.key in self.observers
        )
        values = dict(zip(graph.inputs, _tensors(batch)))
        for _, node in _steps(graph, values):
            if node not in gemms:
                continue
            op: Any = node.target
            inputs = op.named(*operands_of(node, values).values()).gemm_inputs()
            for each in gemms[node]:
                observer = self.observers.setdefault(each.key, quantization.ActivationObserver())
                observer.update(inputs[each.name])
                self.savings[each.key] += max(1, int(savings[each]))
                part = f" ({each.name})" * (each.name != "weight")
                self.names[each.key] = shortened(node.meta["layers"]) + part
        # Those that are kept are spread evenly, however many come.
        if self._batches % self._spacing == 0:
            self.compared.append(batch)
        if len(self.compared) > _MOST_COMPARED:
            self.compared, self._spacing = self.compared[::2], 2 * self._spacing
        self._batches += 1

    def _results(self, fast: Optimized) -> list[list[Tensor]]:
        results = [_tensors(fast(*batch)) for batch in self.compared]
        fast.release_memory()
        return results

    def _trials(
        self, statistics: dict[Hashable, Statistics], expected: list[Tensor]
    ) -> dict[tuple[Hashable, ...], float]:
        """The squared error of the first batch's results, with only some GEMMs in int8."""
        batch = self.compared[0]
        graph = self.wide.plan(*batch).graph
        gemms = [each for each in quantize.gemms(graph) if each.key in statistics]
        size = -(-len(gemms) // _MOST_TRIALS) or 1
        groups = [gemms[first : first + size] for first in range(0, len(gemms), size)]
        wide, errors = dict(zip(graph.inputs, _tensors(batch))), {}
        for index, start in _steps(graph, wide):
            for group in (each for each in groups if each[0].node is start):
                values, chosen = dict(wide), _by_node(group)
                for _, node in _steps(graph, values, index):
                    if node in chosen:
                        named = dict(operands_of(node, values))
                        for each in chosen[node]:
                            named |= quantize.arguments(graph, each, statistics[each.key])
                        values[node] = invoke(node.target, named)
                actual = [values[x] if isinstance(x, Node) else x for x in graph.outputs]
                errors[tuple(x.key for x in group)] = agreement.error([actual], [expected]) ** 2
        return errors

    def finish(self, tolerance: float) -> Optimized:
        statistics = {
            key: Statistics(
                quantization.activation_qparams(each.by_sign), tuple(each.channel_means.tolist())
            )
            for key, each in self.observers.items()
        }
        expected = self._results(self.wide)

        def attempt(spared: Sequence[tuple[Hashable, ...]]) -> tuple[Optimized, Agreement]:
            keys = [key for group in spared for key in group]
            fast = self._with({key: x for key, x in statistics.items() if key not in keys})
            actual = self._results(fast)
            fast.agreement = Agreement(
                agreement.error(actual, expected), *agreement.by_class(actual, expected),
                len(expected), len(statistics) - len(keys), tuple(self.names[key] for key in keys),
            )  # fmt: skip
            return fast, fast.agreement

        fast, found = attempt([])
        if tolerance == math.inf or found.error <= min(tolerance, _GOOD_ENOUGH):
            return fast
        errors = self._trials(statistics, expected[0])
        shares = {x: sum(self.savings[key] for key in x) / self.savings.total() for x in errors}
        waiting = sorted(errors, key=lambda each: errors[each] / shares[each])
        spared: list[tuple[Hashable, ...]] = []
        outlier, allowed = _OUTLIER * sum(errors.values()), math.inf
        while True:
            count = len(spared)
            while (
                waiting
                and sum(shares[x] for x in (*spared, waiting[-1])) <= _MOST_FORGONE
                and (
                    errors[waiting[-1]] > outlier * shares[waiting[-1]]
                    or sum(map(errors.__getitem__, waiting)) > allowed
                )
            ):
                spared.append(waiting.pop())
            if len(spared) > count:
                fast, found = attempt(spared)
            if found.error <= tolerance:
                return fast
            if len(spared) == count and allowed < math.inf:
                raise Refusal(
                    f"int8 is too far from float32 for {self.module._get_name()}, whose tolerance "
                    f"is {tolerance:.1%}. Use float32, or other calibration inputs.\n{found}"
                )
            # Errors of different layers add as their squares.
            allowed = sum(map(errors.__getitem__, waiting)) * (0.95 * tolerance / found.error) ** 2


def quantized(
    module: nn.Module, example: Batch, batches: Iterable[Batch], tolerance: float
) -> Optimized:
    """`module` is a frozen copy. The batches are drawn in the caller's thread."""
    calibration = _Calibration(module)
    for batch in _checked(batches, example):
        isolated(lambda batch=batch: calibration.observe(batch))  # type: ignore[misc]
    if not calibration.compared:
        raise ValueError("calibration is empty; int8 needs some typical inputs")
    return isolated(lambda: calibration.finish(tolerance))
