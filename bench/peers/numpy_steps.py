"""What a careful NumPy user writes to turn a peer's mode into posterior sds."""

import itertools

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit, softmax


def predictor(X, w):
    return X @ w[1:] + w[0]


def pull_back(X, per_row):
    """The transpose of `predictor`."""
    return np.concatenate([per_row.sum(axis=0)[None], X.T @ per_row])


def moments(problem, w):
    """The mean and the variance of y in each row."""
    eta = predictor(problem.X, w)
    if problem.family == "Poisson":
        return (np.exp(eta),) * 2
    mean = expit(eta)
    return mean, mean * (1 - mean)


def class_probabilities(problem, w):
    """For each class after the first."""
    eta = predictor(problem.X, w.reshape(-1, problem.X.shape[1] + 1).T)
    return softmax(np.pad(eta, ((0, 0), (1, 0))), axis=1)[:, 1:]


def prior_precision(problem, blocks=1):
    """Softmax contrasts have covariance (I + 11ᵀ) / 2, which is 1 for two classes."""
    slopes = np.diag(np.r_[0.0, np.ones(problem.X.shape[1])])
    return np.kron(2 * (np.eye(blocks) - 1 / (blocks + 1)), slopes)


def gram(X, weights):
    """[1 X]ᵀ diag(weights) [1 X]. Dense rows go to BLAS's syrk in blocks that stay in cache."""
    n, d = X.shape
    G = np.zeros((d + 1, d + 1))
    if sparse.issparse(X):
        scaled = X.data * np.repeat(weights, np.diff(X.indptr))
        G[1:, 1:] = (X.T @ sparse.csr_matrix((scaled, X.indices, X.indptr), X.shape)).toarray()
    else:
        step, roots = max(2**16 // d, 4 * d), np.sqrt(weights)[:, None]
        buffer = np.empty((min(step, n), d))
        for start in range(0, n, step):
            rows = slice(start, start + step)
            Z = np.multiply(X[rows], roots[rows], out=buffer[: n - start])
            G[1:, 1:] += Z.T @ Z
    G[0] = G[:, 0] = pull_back(X, weights)
    return G


def hessian(problem, w):
    if problem.family != "Softmax":
        H = gram(problem.X, moments(problem, w)[1])
        slopes = np.arange(1, len(H))
        H[slopes, slopes] += 1
        return H
    P = class_probabilities(problem, w).T
    blocks = [[None] * len(P) for _ in P]
    for j, k in itertools.combinations_with_replacement(range(len(P)), 2):
        block = gram(problem.X, P[j] * (1 - P[j] if j == k else P[k]))
        blocks[j][k] = blocks[k][j] = block if j == k else -block
    return np.block(blocks) + prior_precision(problem, len(P))


def sds(problem, w):
    n, d = problem.X.shape
    if d > n:
        return _woodbury_sds(problem.X, moments(problem, w)[1])
    # The transpose is in Fortran order, so LAPACK works in place.
    U = linalg.cholesky(hessian(problem, w).T, overwrite_a=True, check_finite=False)
    inverse, _ = linalg.lapack.dtrtri(U, overwrite_c=True)
    return np.sqrt(np.einsum("ij,ij->i", inverse, inverse))


def _woodbury_sds(X, weights):
    """With the intercept eliminated, the slopes have covariance I - Zᵀ (I + Z Zᵀ)⁻¹ Z."""
    centre = X.T @ weights / weights.sum()
    Z = np.asarray(X - centre)
    Z *= np.sqrt(weights)[:, None]
    K = linalg.blas.dsyrk(1.0, Z.T, trans=1, lower=True) + np.eye(len(Z))
    L = linalg.cholesky(K, lower=True, check_finite=False)
    # A triangular product in place is faster than a triangular solve.
    inverse, _ = linalg.lapack.dtrtri(L, lower=True)
    V = linalg.blas.dtrmm(1.0, inverse, Z.T, side=1, lower=True, trans_a=True, overwrite_b=True)
    intercept = 1 / weights.sum() + centre @ centre - np.sum((centre @ V) ** 2)
    return np.sqrt(np.r_[intercept, 1 - np.einsum("ij,ij->i", V, V)])
