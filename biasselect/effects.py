"""Features as the sum of a label's effect, a hospital's effect and a remainder."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import chdtrc

from biasselect.inputs import Rows

SITE_PRIOR = 3.0  # a hospital's effect is shrunk as if it had this many more slides, all of them typical
SIGNIFICANCE, FEWEST = 0.01, 4


class Effects(NamedTuple):
    """Centred label effects (classes, d), hospital effects (sites, d), hospital shares, and residuals (n, d)."""

    labels: np.ndarray
    sites: np.ndarray
    shares: np.ndarray
    residuals: np.ndarray


def fit_effects(rows: Rows) -> Effects:
    """Least squares for x = label effect + hospital effect, so that neither is credited with the other's share.

    The ridge on hospitals keeps tiny ones from looking distinct, and decides for the label where the two coincide.
    """
    n, n_classes, shares = len(rows.X), rows.labels.max() + 1, np.bincount(rows.sites) / len(rows.X)
    cells = np.tile(np.arange(n), 2), np.concatenate([rows.labels, n_classes + rows.sites])
    design = scipy.sparse.csr_array((np.ones(2 * n), cells))
    ridge = np.repeat([0, SITE_PRIOR], [n_classes, len(shares)])
    effects = np.linalg.solve((design.T @ design).toarray() + np.diag(ridge), design.T @ rows.X)
    labels, sites = effects[:n_classes], effects[n_classes:]
    return Effects(labels - labels.mean(axis=0), sites - shares @ sites, shares, rows.X - design @ effects)


def shortlist(effects: Effects, label_counts: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` features whose label effects are largest beside their spread within a label, best first.

    Those whose effects chance could explain are left out, unless they are among the best few.
    """
    variances = effects.residuals.var(axis=0) + 1e-9
    spread = variances + effects.shares @ effects.sites**2
    best = np.argsort(-effects.labels.var(axis=0) / spread, kind="stable")[:count]
    between = label_counts @ (effects.labels - np.average(effects.labels, axis=0, weights=label_counts)) ** 2
    significant = chdtrc(len(label_counts) - 1, between / variances)[best] < SIGNIFICANCE
    return best[significant | (np.arange(len(best)) < FEWEST)]


class SiteSignal:
    """A smooth estimate of how often a linear classifier names the hospital, beyond what the label gives away.

    With π the hospitals' shares and D the Mahalanobis distance between two hospitals' effects on a subset,

        accuracy = Σ_s π_s · π_s / Σ_t π_t exp(−D²_st / 4)

    which runs from chance to 1. It uses every slide and has no thresholds, so a search finds little noise to fit.
    """

    def __init__(self, effects: Effects, features: np.ndarray) -> None:
        self.width, residuals = len(features), effects.residuals[:, features]
        self._means, self._shares = effects.sites[:, features], effects.shares
        self._covariance = residuals.T @ residuals / len(residuals) + 1e-3 * np.eye(len(features))

    def _confusion(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        precision = np.linalg.inv(self._covariance[np.ix_(chosen, chosen)])
        products = self._means[:, chosen] @ precision @ self._means[:, chosen].T
        norms = products.diagonal()
        return self._shares * np.exp((2 * products - norms[:, None] - norms) / 4), precision

    def accuracy(self, chosen: np.ndarray) -> float:
        return float((self._shares**2 / self._confusion(chosen)[0].sum(axis=1)).sum())

    def gradient(self, chosen: np.ndarray) -> np.ndarray:
        """What each feature adds to the accuracy, to first order, given the other chosen features."""
        confusion, precision = self._confusion(chosen)
        slopes = (self._shares**2 / confusion.sum(axis=1) ** 2)[:, None] * confusion / 4
        slopes = slopes + slopes.T
        across, discriminants = self._covariance[chosen], self._means[:, chosen] @ precision
        # A feature adds (difference of conditional means)² / conditional variance to each D².
        means = self._means - discriminants @ across
        variances = self._covariance.diagonal() - (precision @ across * across).sum(axis=0)
        means[:, chosen], variances[chosen] = discriminants, precision.diagonal()
        return ((np.diag(slopes.sum(axis=1)) - slopes) @ means * means).sum(axis=0) / variances
