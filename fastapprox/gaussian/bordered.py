"""The factor of [[S, B], [Bᵀ, D]] + V Vᵀ, from that of the sparse S = L Lᵀ.

The border B and the thin V have few columns, so all else follows from Y = L⁻¹ [B, V] by small dense
algebra. The inverse Σ is S⁻¹ plus a term of low rank.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.cholesky import Cholesky
from fastapprox.gaussian.conditional import DenseGiven
from fastapprox.kernels.runtime.jit import frozen


class Bordered(NamedTuple):
    """The root R of Σ. With y = L⁻¹ v and p = Yᵀ y, Rᵀ v is y - Y shrink p, and then the border's.

    Its methods overwrite their argument, which has a row for each place of the pattern.

    Attributes
    ----------
    cholesky : Cholesky
    solved : ndarray
        Y = L⁻¹ [0, B, V]. The spare column is where the diagonal lies in a panel.
    shrink : ndarray
    mixing : ndarray
        Σ = S⁻¹ + T diag(signs) Tᵀ, where T is L⁻ᵀ Y mixing, above `corner`.
    corner : ndarray
    signs : ndarray
    log_det : float
    """

    cholesky: Cholesky
    solved: Array
    shrink: Array
    mixing: Array
    corner: Array
    signs: Array
    log_det: float

    @classmethod
    def of(cls, cholesky: Cholesky, values: Array, thin: Array, held: Array) -> "Bordered":
        """With the border's columns at ``held`` left out; may raise LinAlgError."""
        pattern = cholesky.pattern
        size = pattern.size
        _, panel, corner = pattern.parts(values)
        solved = np.concatenate([panel, thin[:size]], axis=1)
        solved[:, 0] = 0
        cholesky.forward_border(solved)
        products = solved.T @ solved
        if not np.isfinite(products).all():
            raise np.linalg.LinAlgError("the matrix is not finite")
        width = len(products)
        b = slice(1, pattern.border + 1)
        v = slice(pattern.border + 1, None)

        # Eliminating S + V Vᵀ before the border only ever adds to what is left of D.
        lengths, turn = np.linalg.eigh(products[v, v])
        roots = np.sqrt(1 + np.maximum(lengths, 0))
        shrink, mixing = np.zeros((2, width, width))
        shrink[v, v] = turn / (roots * (1 + roots)) @ turn.T
        mixing[v, v] = turn / roots
        excess = (thin[size:] - products[b, v]) @ mixing[v, v]
        log_det = cholesky.log_det + 2 * float(np.log(roots).sum())

        rest = np.zeros((pattern.border, width))
        if pattern.border:
            border = DenseGiven.of(corner - products[b, b] + excess @ excess.T, held)
            rest[:, b] = border.root
            log_det += border.log_det
        mixing[b, b] = -rest[:, b]
        mixing[v, b] = -mixing[v, v] @ excess.T @ rest[:, b]
        signs = np.zeros(width)
        signs[b] = 1
        signs[v] = -1
        return cls(cholesky, solved, shrink, mixing, rest, frozen(signs), log_det)

    def _parts(self, placed: Array) -> tuple[Array, Array, slice]:
        """The rows of S and of the border, and the border's columns in Y."""
        size = len(self.solved)
        return placed[:size], placed[size:], slice(1, len(self.corner) + 1)

    def color(self, placed: Array) -> Array:
        """R E."""
        top, bottom, b = self._parts(placed)
        shrunk = self.shrink @ (self.solved.T @ top)
        top += self.solved @ (self.mixing[:, b] @ bottom - shrunk)
        self.cholesky.backward(top)
        bottom[:] = self.corner[:, b] @ bottom
        return placed

    def color_transpose(self, placed: Array) -> Array:
        """Rᵀ V."""
        top, bottom, b = self._parts(placed)
        self.cholesky.forward(top)
        products = self.solved.T @ top
        top -= self.solved @ (self.shrink @ products)
        bottom[:] = self.corner[:, b].T @ bottom + self.mixing[:, b].T @ products
        return placed

    def solve(self, placed: Array) -> Array:
        """Σ V."""
        top, bottom, _ = self._parts(placed)
        self.cholesky.forward(top)
        products = self.mixing.T.dot(self.solved.T.dot(top)) + self.corner.T.dot(bottom)
        products *= self.signs[:, None]
        top += self.solved.dot(self.mixing.dot(products))
        self.cholesky.backward(top)
        bottom[:] = self.corner.dot(products)
        return placed

    def table(self) -> Array:
        """T at each place, with the diagonal of S⁻¹ in its spare column."""
        table = np.empty((len(self.solved) + len(self.corner), len(self.signs)))
        top, bottom, _ = self._parts(table)
        self.cholesky.backward(np.matmul(self.solved, self.mixing, out=top))
        top[:, 0] = self.cholesky.inverse.diagonal
        bottom[:] = self.corner
        return frozen(table)
