"""What the selector and the projector share: checked input, scaling, and saving."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from biasselect.inputs import Rows, as_rows, scaling
from dior.io.atomic import write_text


class SiteAwareEstimator(BaseEstimator):
    """An estimator whose `fit` takes each slide's hospital (`sites`) and patient (`groups`)."""

    __metadata_request__fit = {"sites": True, "groups": True}  # noqa: RUF012

    encoder_: str | None
    weights_: str | None

    def _checked(self, X: ArrayLike, y: Any, sites: Any, groups: Any) -> Rows:
        rows = as_rows(X, y, sites, groups)
        validate_data(self, X, skip_check_array=True)
        self.encoder_ = self.weights_ = None
        return rows

    def _standardised(self, rows: Rows, training: np.ndarray | slice = slice(None)) -> Rows:
        self.mean_, self.scale_ = scaling(rows.X[training])
        return rows._replace(X=(rows.X - self.mean_) / self.scale_)

    def save(self, path: str | Path) -> None:
        """Write a versioned JSON file that `biasselect.load` and `biasselect apply` read."""
        from biasselect.saving import as_json

        check_is_fitted(self)
        write_text(path, as_json(self))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
