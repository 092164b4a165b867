"""OpenCV's two lens models, between rays in camera axes and the normalised image plane.

Past some angle a lens's polynomial folds back, and would show rays from outside as ghosts inside
the image. A lens's `field` ends there.

A rational fit often has a zero that nearly cancels a pole. In a thin ring
there the formula oscillates, though the lens does not, and is replaced by a straight line.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

_KNOTS = 4096
_NEWTON_STEPS = 40
_CANCELLATION = 1e-10  # what rounding may leave of a rational lens's formula
_RING_WIDTHS = np.radians(np.geomspace(1e-3, 6, 64))


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """With the constant term first."""
    *lower, highest = map(float, np.polynomial.polynomial.polytrim(coefficients))
    total = torch.full_like(x, highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _derivative(coefficients: Sequence[float]) -> list[float]:
    return [power * each for power, each in enumerate(coefficients)][1:]


def _positive_roots(*polynomials: Polynomial) -> list[float]:
    """The real ones, in increasing order."""
    # Through the reversed polynomial, whose leading term is 1 however small the others are.
    roots = np.concatenate([np.roots(each.coef) for each in polynomials])
    real = roots.real[(abs(roots.imag) <= 1e-9 * np.abs(roots)) & (roots.real > 1e-12)]
    return sorted((1 / real).tolist())


class _Ring(NamedTuple):
    """Between two undistorted radii, the distorted one is `intercept + slope * radius`."""

    inner: float
    outer: float
    intercept: float
    slope: float


def _bridging_ring(numerator: Polynomial, denominator: Polynomial, middle: float) -> _Ring | None:
    """The thinnest ring whose two edges have about the same slope, if there is one."""
    for half in _RING_WIDTHS * (1 + middle**2) / 2:
        r = np.array([middle - half, middle + half])
        radii = r * numerator(r) / denominator(r)
        derivative = (
            numerator(r) + r * numerator.deriv()(r) - radii * denominator.deriv()(r)
        ) / denominator(r)
        chord = (radii[1] - radii[0]) / (2 * half)
        if r[0] > 0 and (abs(derivative - chord) < 0.2 * chord).all():
            return _Ring(float(r[0]), float(r[1]), float(radii[0] - chord * r[0]), float(chord))
    return None


class Lens(abc.ABC):
    field: float  # radians from the axis

    @abc.abstractmethod
    def project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rays' normalised image coordinates, and whether they lie in the field."""

    @abc.abstractmethod
    def unproject(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The points' unnormalised rays, and whether they are valid."""

    @abc.abstractmethod
    def _radius(self, angle: Tensor) -> Tensor:
        """How far from the centre a ray lands, without tangential distortion."""

    @functools.cached_property
    def _knots(self) -> tuple[Tensor, Tensor]:
        angles = torch.linspace(0, self.field * (1 - 1e-7), _KNOTS, dtype=torch.float64)
        return angles, self._radius(angles)

    def _initial_angle(self, radius: Tensor) -> Tensor:
        """Where Newton's method starts: on the right side of the fold, and close."""
        angles, radii = (each.to(radius) for each in self._knots)
        knot = torch.searchsorted(radii, radius.detach().contiguous()).clamp(1, _KNOTS - 1)
        fraction = (radius.detach() - radii[knot - 1]) / (radii[knot] - radii[knot - 1])
        return torch.lerp(angles[knot - 1], angles[knot], fraction.nan_to_num().clamp(0, 0.999))


def _tolerance(radius: Tensor) -> Tensor:
    return (1 + radius) * (64 * torch.finfo(radius.dtype).eps)


def _converged(error: Tensor, previous: Tensor | None, tolerance: Tensor) -> bool:
    """Whether every point is within tolerance or has stopped improving."""
    return previous is not None and not ((error > tolerance) & (error < 0.9 * previous)).any()


class Brown(Lens):
    """A pinhole with k1, k2, p1, p2, k3, k4, k5, k6."""

    def __init__(self, coefficients: Sequence[float], max_angle: float) -> None:
        if len(coefficients) in (3, 6, 7) or any(coefficients[8:]):
            raise ValueError(
                "a pinhole's distortion is k1 k2 [p1 p2 [k3 [k4 k5 k6]]], without thin-prism or "
                f"tilt terms; got {len(coefficients)} coefficients"
            )
        k1, k2, self.p1, self.p2, k3, k4, k5, k6 = [*coefficients, *[0.0] * 8][:8]
        self.numerator, self.denominator = (1.0, k1, k2, k3), (1.0, k4, k5, k6)
        self.distorts = any(coefficients)
        # The distortion is injective while its radial and transverse stretch exceed what
        # the tangential terms can take away.
        r = Polynomial([0, 1])
        numerator, denominator = (
            Polynomial(self.numerator)(r**2),
            Polynomial(self.denominator)(r**2),
        )
        tangential = 6 * math.hypot(self.p1, self.p2) * r * denominator
        radial_stretch = (
            (r * numerator).deriv() * denominator
            - r * numerator * denominator.deriv()
            - tangential * denominator
        )
        self.rings: list[_Ring] = []
        self.is_rational, end = any(self.denominator[1:]), math.inf
        for root in _positive_roots(radial_stretch, numerator - tangential, denominator):
            if self.rings and root < self.rings[-1].outer:
                continue
            if not (ring := self.is_rational and _bridging_ring(numerator, denominator, root)):
                end = root
                break
            self.rings.append(ring)
        self.field = min(max_angle, math.atan(end))

    def _scale(self, square: Tensor, with_slope: bool = False) -> Tensor:
        """The radial factor or, stacked on it, its derivative by the squared radius."""
        wide = (
            square.double() if self.is_rational else square
        )  # Both polynomials may nearly vanish.
        in_rings = [(wide > ring.inner**2) & (wide < ring.outer**2) for ring in self.rings]
        plain = functools.reduce(lambda x, inside: x.masked_fill(inside, 0), in_rings, wide)
        denominator = _horner(self.denominator, plain)
        parts = [_horner(self.numerator, plain) / denominator]
        if with_slope:
            d_numerator, d_denominator = (
                _horner(_derivative(each), plain) for each in (self.numerator, self.denominator)
            )
            parts.append((d_numerator - parts[0] * d_denominator) / denominator)
        for ring, inside in zip(self.rings, in_rings):
            radius = wide.clamp(min=ring.inner**2).sqrt()
            bridged = ring.intercept / radius + ring.slope, -ring.intercept / (2 * radius**3)
            parts = [torch.where(inside, new, old) for old, new in zip(parts, bridged)]
        return (torch.stack(parts) if with_slope else parts[0]).to(square.dtype)

    def _radius(self, angle: Tensor) -> Tensor:
        return angle.tan() * self._scale(angle.tan().square())

    def _distort(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        square = a * a + b * b
        scale = self._scale(square) + 2 * (self.p1 * b + self.p2 * a)
        return a * scale + self.p2 * square, b * scale + self.p1 * square

    def _in_field(self, a: Tensor, b: Tensor) -> Tensor:
        return a * a + b * b < math.tan(self.field) ** 2

    def project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        depth = torch.where(z > 0, z, 1)
        a, b = x / depth, y / depth
        return *(self._distort(a, b) if self.distorts else (a, b)), (z > 0) & self._in_field(a, b)

    def unproject(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not self.distorts:
            return u, v, torch.ones_like(u), self._in_field(u, v)
        radius = torch.hypot(u, v).detach()
        start = self._initial_angle(radius).tan() / radius.clamp(min=1e-30)
        # Near the fold the first step would diverge, so it starts a little inside.
        start = start.minimum(0.98 * math.tan(self.field) / radius)
        a, b, previous = u * start, v * start, None
        tolerance = _tolerance(radius).clamp(min=_CANCELLATION * self.is_rational)
        for _ in range(_NEWTON_STEPS):
            residual_u, residual_v = (
                actual - target for actual, target in zip(self._distort(a, b), (u, v))
            )
            error = torch.hypot(residual_u, residual_v)
            if _converged(error, previous, tolerance):
                break
            (step_a, step_b), previous = self._newton_step(a, b, residual_u, residual_v), error
            a, b = a - step_a, b - step_b
        return a, b, torch.ones_like(a), (error <= tolerance) & self._in_field(a, b)

    def _newton_step(
        self, a: Tensor, b: Tensor, residual_u: Tensor, residual_v: Tensor
    ) -> tuple[Tensor, Tensor]:
        square = a * a + b * b
        scale, half_slope = self._scale(square, with_slope=True)
        slope = 2 * half_slope
        uu = scale + slope * a * a + 2 * self.p1 * b + 6 * self.p2 * a
        vv = scale + slope * b * b + 6 * self.p1 * b + 2 * self.p2 * a
        uv = slope * a * b + 2 * (self.p1 * a + self.p2 * b)
        determinant = uu * vv - uv * uv
        return (vv * residual_u - uv * residual_v) / determinant, (
            uu * residual_v - uv * residual_u
        ) / determinant


class Equidistant(Lens):
    """A fisheye that puts angle θ at θ (1 + k1 θ² + k2 θ⁴ + k3 θ⁶ + k4 θ⁸), past 90° too."""

    def __init__(self, coefficients: Sequence[float], max_angle: float) -> None:
        if any(coefficients[4:]):
            raise ValueError(
                f"a fisheye's distortion is k1 k2 k3 k4; got {len(coefficients)} coefficients"
            )
        self.coefficients = (1.0, *coefficients[:4])
        self.derivative = [(2 * power + 1) * each for power, each in enumerate(self.coefficients)]
        self.field = min(
            max_angle, math.pi, *map(math.sqrt, _positive_roots(Polynomial(self.derivative)))
        )

    def _radius(self, angle: Tensor) -> Tensor:
        return angle * _horner(self.coefficients, angle * angle)

    def project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        on_axis = (x == 0) & (y == 0)
        radius = torch.hypot(torch.where(on_axis, 1, x), y)
        angle = torch.atan2(radius, z)
        scale = torch.where(on_axis, 1 / torch.where(z > 0, z, 1), self._radius(angle) / radius)
        return x * scale, y * scale, torch.where(on_axis, z > 0, angle < self.field)

    def unproject(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        radius = (u * u + v * v).clamp(min=1e-30).sqrt()
        angle, previous = self._initial_angle(radius), None
        for _ in range(_NEWTON_STEPS):
            residual = self._radius(angle) - radius
            if _converged(residual.abs(), previous, _tolerance(radius)):
                break
            step, previous = residual / _horner(self.derivative, angle * angle), residual.abs()
            angle = (angle - step).clamp(0, self.field)
        scale = angle.sin() / radius
        valid = (residual.abs() <= _tolerance(radius)) & (angle < self.field)
        return u * scale, v * scale, angle.cos(), valid


LENSES: dict[str, type[Brown] | type[Equidistant]] = {"pinhole": Brown, "fisheye": Equidistant}
