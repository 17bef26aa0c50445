"""The terms that the `auto` score adds to the reconstruction error, inside the graph."""

import numpy as np
import torch
from torch import Tensor, nn

from latentwatch.batch import Floats
from latentwatch.model.manifest import Manifest
from latentwatch_training.data.splits import Splits

PROTOTYPES, CLUSTERINGS = 128, 3
ROWS_PER_PROTOTYPE = 3
CLUSTER_ROWS, CLUSTER_ROUNDS = 10_000, 15


def extra_terms(splits: Splits, manifest: Manifest) -> dict[str, nn.Module]:
    """The extra terms, by name. For a time series, the jump term replaces `nearest`."""
    if manifest.blend is None:
        return {}
    calibration = torch.from_numpy(splits.calibration)
    whitening = np.frombuffer(manifest.whitening, "<f4").reshape(len(manifest.sensors), -1)
    terms: dict[str, nn.Module] = {"hotelling": Hotelling(calibration, whitening.astype(float))}
    return terms if manifest.blend.jump else terms | {"nearest": Nearest(calibration)}


class Hotelling(nn.Module):
    """Hotelling's T-squared: the squared Mahalanobis distance from the mean."""

    def __init__(self, calibration: Tensor, whitening: Floats) -> None:
        super().__init__()
        weight = torch.from_numpy(whitening).T
        self.whiten = nn.Linear(*weight.shape)
        bias = -weight @ calibration.double().mean(0)
        self.whiten.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, scaled: Tensor) -> Tensor:
        whitened: Tensor = self.whiten(scaled)
        return (whitened * whitened).sum(-1)


class Nearest(nn.Module):
    """The squared distance to the nearest of a few typical rows, found by k-means.

    One clustering depends much on luck, so this is the mean over several.
    """

    def __init__(self, calibration: Tensor) -> None:
        super().__init__()
        self.prototypes = nn.Buffer(
            torch.stack([_cluster(calibration) for _ in range(CLUSTERINGS)])
        )

    def forward(self, scaled: Tensor) -> Tensor:
        distances = []
        for prototypes in self.prototypes:
            # The expanded square is fast but imprecise, so it only selects the prototype.
            ranking = torch.addmm(prototypes.square().sum(1), scaled, -2 * prototypes.T)
            offset = scaled - prototypes.index_select(0, ranking.argmin(1))
            distances.append((offset * offset).sum(-1))
        return torch.stack(distances).sum(0) / CLUSTERINGS


def _cluster(calibration: Tensor) -> Tensor:
    rows = calibration[torch.randperm(len(calibration))[:CLUSTER_ROWS]]
    prototypes = _kmeans_plus_plus(rows, min(PROTOTYPES, len(rows) // ROWS_PER_PROTOTYPE))
    for _ in range(CLUSTER_ROUNDS):
        assignments = torch.cdist(rows, prototypes).argmin(1)[:, None].expand_as(rows)
        prototypes = prototypes.scatter_reduce(0, assignments, rows, "mean", include_self=False)
    return prototypes


def _kmeans_plus_plus(rows: Tensor, count: int) -> Tensor:
    """k-means++: each start is drawn in proportion to its squared distance from the others."""
    chosen, distances = [rows[0]], torch.full((len(rows),), torch.inf)
    while len(chosen) < count:
        distances = torch.minimum(distances, (rows - chosen[-1]).square().sum(1))
        chosen.append(rows[int(torch.multinomial(distances + 1e-12, 1))])
    return torch.stack(chosen)
