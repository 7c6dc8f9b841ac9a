"""The dataset, the sampler and the collation behind every loader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, DistributedSampler

Array = NDArray[Any]
Batch = tuple[Tensor, Tensor, Tensor]  # inputs, ranks, row numbers
TRAINING_TILES = 2048


@dataclass
class Samples(Dataset[tuple[Array, int, int]]):
    """`samples[row]` is the input as it is; `samples[row, seed]` is a variation of it, for training."""

    inputs: Sequence[Array] | Array
    ranks: Array
    vary: Callable[[Array, int], Array] | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Array, int, int]:
        row, seed = key if isinstance(key, tuple) else (key, None)
        item = self.inputs[row]
        return (self.vary(item, seed) if self.vary and seed is not None else item), self.ranks[row], row


def pick_view(views: Array, seed: int) -> Array:
    """One of an image's precomputed feature vectors."""
    return views[seed % len(views)]


def pick_tiles(bag: Array, seed: int) -> Array:
    """A random part of a large bag, which bounds a training batch's memory."""
    return bag if len(bag) <= TRAINING_TILES else np.random.default_rng(seed).choice(bag, TRAINING_TILES, replace=False)


def stack(inputs: Sequence[Array]) -> Tensor:
    """Images or vectors as one tensor. Bags of tiles, (tiles, d) each, are padded with NaN."""
    if inputs[0].ndim == 2:
        return pad_sequence([torch.tensor(bag) for bag in inputs], batch_first=True, padding_value=torch.nan)
    return torch.from_numpy(np.stack(inputs))


def collate(samples: list[tuple[Array, int, int]]) -> Batch:
    inputs, ranks, rows = zip(*samples, strict=True)
    return stack(inputs), torch.tensor(ranks), torch.tensor(rows)


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """Yields (row, augmentation seed).

    Every process draws the same epoch and takes its share, so no two workers, ranks or epochs repeat a seed,
    and the number of workers changes nothing. With `balanced`, each grade is drawn equally often.
    """

    def __init__(self, samples: Samples, balanced: bool, processes: int, rank: int, seed: int) -> None:
        super().__init__(samples, num_replicas=processes, rank=rank, seed=seed)
        self._ranks, self._balanced = samples.ranks, balanced

    def __iter__(self) -> Iterator[tuple[int, int]]:
        rng = np.random.default_rng([self.seed, self.epoch])
        if self._balanced:
            weights = 1 / np.bincount(self._ranks)[self._ranks]
            rows = rng.choice(len(weights), len(weights), p=weights / weights.sum())
        else:
            rows = rng.permutation(len(self._ranks))
        rows = np.resize(rows, self.total_size)  # every process must take the same number of steps
        seeds, share = rng.integers(2**62, size=self.total_size), slice(self.rank, None, self.num_replicas)
        return zip(rows[share].tolist(), seeds[share].tolist(), strict=True)
