"""Audit a transformer of your own: here LEACE (Belrose et al., 2023), which erases the hospital linearly.

    pip install concept-erasure
    python examples/leace_audit.py [FEATURES LABELS]

Without arguments it uses a synthetic cohort. The page is written to leace_audit.html.
"""

import sys
from typing import Self

import numpy as np
import torch
from concept_erasure import LeaceEraser

import biasselect


class Leace:
    def fit(self, X: np.ndarray, y: np.ndarray, sites: np.ndarray) -> Self:
        hospitals = sites[:, None] == np.unique(sites)
        self.eraser = LeaceEraser.fit(torch.tensor(X), torch.tensor(hospitals, dtype=torch.float64))
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.eraser(torch.tensor(X)).numpy()


if __name__ == "__main__":
    cohort = biasselect.load_cohort(*sys.argv[1:]) if sys.argv[1:] else biasselect.make_cohort(confounding=0.6)
    result = biasselect.audit(cohort.X, cohort.y, cohort.sites, cohort.groups, transformers={"LEACE": Leace()})
    result.save("leace_audit.html")
    print(result)
