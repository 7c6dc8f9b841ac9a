"""The default protocol's problem: smooth objectives on a shortlist of features, and a start learnt from them."""

import numpy as np

from biasselect.compiled import map_threads
from biasselect.effects import SiteSignal, fit_effects, shortlist
from biasselect.inputs import Rows
from biasselect.objectives import score_masks
from biasselect.soft_vote import SoftVote
from biasselect.splits import Split
from biasselect.variation import POPULATION

SHORTLIST = (64, 128)  # a third of the features, within these bounds
SITE_PENALTIES = (0.35, 0.6, 1.0)
SIZE_SHARES = (0.25, 0.5, 0.75, 1.0)
STEPS = 80
DEPARTURE_COST = 0.01


class CrossHospital:
    """Scores masks over the shortlist `features`, and learns the masks to `start` from.

    Any search fits the noise in its scores, so two things hold this one back. Only the shortlist is searched, and
    F1 is lowered by DEPARTURE_COST for each feature in which a mask differs from the nearest learnt one.
    """

    def __init__(
        self, rows: Rows, split: Split, max_features: int, rng: np.random.Generator, n_jobs: int | None
    ) -> None:
        effects, self._width, self._n_jobs = fit_effects(rows.take(split[0])), rows.X.shape[1], n_jobs
        self.features = shortlist(effects, max(2 * max_features, int(np.clip(self._width // 3, *SHORTLIST))))
        self._vote, self._site = SoftVote(rows, split, self.features, rng), SiteSignal(effects, self.features)
        self._any_site = SiteSignal(effects, rng.permutation(self._width)[: 4 * len(self.features)])
        self.start = self._learn_start(min(max_features, len(self.features)), rng)

    def evaluate(self, masks: np.ndarray) -> np.ndarray:
        """Scores (n, 3): soft cross-hospital F1, share of all features kept, and estimated site accuracy."""
        return score_masks(self._score, masks, len(self.features), self._n_jobs)

    def random_site_accuracy(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The third objective for random subsets of all features: what having few features gives by itself."""
        return self._any_site.typical(sizes, rng)

    def _score(self, masks: np.ndarray) -> np.ndarray:
        subsets = map(np.flatnonzero, masks)
        f1, site = np.array([(self._vote.f1(chosen), self._site.accuracy(chosen)) for chosen in subsets]).T
        departures = (masks[:, None] != self.start).sum(axis=2).min(axis=1)
        return np.column_stack([(f1 - DEPARTURE_COST * departures).clip(0), masks.sum(axis=1) / self._width, site])

    def _learn_start(self, max_features: int, rng: np.random.Generator) -> np.ndarray:
        """Subsets learnt for several sizes and site penalties, then the leading parts of each."""
        sizes = sorted({max(1, round(share * max_features)) for share in SIZE_SHARES})
        settings = [(size, penalty) for size in sizes for penalty in SITE_PENALTIES]
        jobs = zip(settings, rng.spawn(len(settings)), strict=True)
        learnt = map_threads(lambda job: self._learn(*job[0], job[1]), jobs, self._n_jobs)
        masks = np.zeros((POPULATION, len(self.features)), bool)
        for row, mask in enumerate(masks):
            cut, ranking = row // len(learnt), learnt[row % len(learnt)]
            mask[ranking[: max(1, round(len(ranking) * (1 - cut / 8)))]] = True
        return masks

    def _learn(self, size: int, penalty: float, rng: np.random.Generator) -> np.ndarray:
        """`size` features, best first: each one's chance of being in climbs the vote − penalty · site accuracy.

        Each step draws a subset by those chances, so a feature must help in the company of many different others.
        """
        width = len(self.features)
        chances, total, variance = np.full(width, size / width), np.zeros(width), 0.0
        for step in range(STEPS):
            order = rng.permutation(width)
            reach = chances[order].cumsum()
            chosen = np.unique(order[np.searchsorted(reach, (np.arange(size) + rng.random()) / size * reach[-1])])
            gradient = self._vote.gradient(chosen, rng) - penalty * self._site.gradient(chosen)
            variance = 0.9 * variance + 0.1 * gradient.var() if step else gradient.var()
            chances = _with_sum(chances + 0.1 * gradient / (np.sqrt(variance) + 1e-12), size)
            total += step * chances
        return np.argsort(-total, kind="stable")[:size]


def _with_sum(values: np.ndarray, total: int) -> np.ndarray:
    """The nearest point to `values` that lies between 0 and 1 and has the given sum."""
    shifts = np.sort(np.concatenate([values, values - 1]))[::-1]
    return np.clip(values - np.interp(total, np.clip(values - shifts[:, None], 0, 1).sum(axis=1), shifts), 0, 1)
