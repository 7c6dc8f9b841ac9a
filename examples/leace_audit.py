"""Audit a transformer of your own: here LEACE (Belrose et al., 2023), which erases the hospital linearly.

    python examples/leace_audit.py [FEATURES LABELS]

Without arguments it uses a synthetic cohort. The page is written to leace_audit.html.
"""

import sys
from typing import Self

import numpy as np
import scipy.linalg

import biasselect


class Leace:
    """x − W⁺PW(x − mean), where W whitens and P projects onto the whitened differences between hospitals' means."""

    def fit(self, X: np.ndarray, y: np.ndarray, sites: np.ndarray) -> Self:
        self.mean = X.mean(axis=0)
        _, spread, axes = np.linalg.svd(X - self.mean, full_matrices=False)
        real = spread > 1e-8 * spread[0]
        whiten, restore = axes[real].T / spread[real], axes[real] * spread[real, None]
        hospitals = np.array([X[sites == site].mean(axis=0) for site in np.unique(sites)]) - self.mean
        basis = scipy.linalg.orth((hospitals @ whiten).T, rcond=1e-8)
        self.erased = whiten @ basis @ basis.T @ restore
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return X - (X - self.mean) @ self.erased


if __name__ == "__main__":
    cohort = biasselect.load_cohort(*sys.argv[1:]) if sys.argv[1:] else biasselect.make_cohort(confounding=0.6)
    result = biasselect.audit(cohort.X, cohort.y, cohort.sites, cohort.groups, transformers={"LEACE": Leace()})
    result.save("leace_audit.html")
    print(result)
