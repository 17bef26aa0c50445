"""The `auto` score's terms that lie inside the graph.

A *deviation* is how far one input is from what the others predict for it, in units of its usual
distance. They come in sets, whose inputs are:

- `relation`: the network's residuals;
- `linear`: the readings;
- `forecast`: the readings, with their fast averages as further predictors;
- `trend`: the fast and slow averages, and the roughness;
- `jump`: each reading on its own, less the median of the three before it.
"""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from latentwatch.batch import Singles
from latentwatch.model.recent_past import STILL

PROTOTYPES, CLUSTERINGS = 128, 3
ROWS_PER_PROTOTYPE = 3
CLUSTER_ROWS, CLUSTER_ROUNDS = 10_000, 15
BREADTH_SCALE = 2.0  # deviations beyond this add ever less to the breadth

Terms = dict[str, Tensor]


def linear(weight: Singles, bias: ArrayLike) -> nn.Linear:
    """`weight` is (inputs, outputs)."""
    layer = nn.Linear(*weight.shape)
    biases = torch.zeros(weight.shape[1]) + torch.tensor(bias)
    layer.load_state_dict({"weight": torch.from_numpy(weight).T, "bias": biases})
    return layer


def summary(deviations: Terms, limits: Terms) -> Terms:
    """Each set's *total* of squares, *worst* against its limit, or *breadth*: how many are off."""
    squares = {name: own * own for name, own in deviations.items()}

    def worst(name: str) -> Tensor:
        return (squares[name] * limits[name] ** -2).amax(-1)

    def breadth(name: str) -> Tensor:
        return (1 + squares[name] * BREADTH_SCALE**-2).log().sum(-1)

    terms = {"relation_total": squares["relation"].sum(-1)}
    terms |= {"relation_worst": worst("relation"), "linear_worst": worst("linear")}
    if "trend" not in squares:
        return terms
    return terms | {
        "trend_worst": torch.maximum(worst("trend"), terms["relation_worst"]),
        "trend_breadth": breadth("trend") + breadth("relation"),
        "forecast_worst": worst("forecast"),
        "forecast_breadth": breadth("forecast"),
        "jump_total": squares["jump"].sum(-1),
    }


def trend_inputs(fast: Tensor, slow: Tensor, roughness: Tensor) -> Tensor:
    return torch.cat([fast, slow, (1 + roughness * (1 / STILL)).log()], -1)


class Deviations(nn.Module):
    """One set. Each argument is a list with a layer for each of the inputs that it takes."""

    def __init__(self, maps: list[nn.Linear], widening: list[nn.Linear], limits: Singles) -> None:
        super().__init__()
        self.maps, self.widening = nn.ModuleList(maps), nn.ModuleList(widening)
        self.limits = nn.Buffer(torch.from_numpy(limits))

    def forward(self, inputs: list[Tensor], uncertainties: list[Tensor]) -> Tensor:
        """An uncertain reading widens the usual distance of the deviations that it moves."""
        return _apply(self.maps, inputs) * _apply(self.widening, uncertainties).rsqrt()


def _apply(layers: nn.ModuleList, inputs: list[Tensor]) -> Tensor:
    """The inputs are not joined, since one that is left out has only one row."""
    first, *others = (layer(x) for layer, x in zip(layers, inputs, strict=True))
    total: Tensor = sum(others, first)
    return total


class AutoTerms(nn.Module):
    """With `nearest` for rows that have no order, and else with the forecast and the trend."""

    def __init__(self, sets: dict[str, Deviations], nearest: "Nearest | None" = None) -> None:
        super().__init__()
        self.sets, self.nearest = nn.ModuleDict(sets), nearest
        past = ["past_uncertainty", "fast", "slow", "roughness", "median"]
        self.inputs = ["uncertainty", *([] if nearest else past)]

    def forward(self, scaled: Tensor, residual: Tensor, now: Tensor, *others: Tensor) -> Terms:
        given = {"relation": ([residual], [now]), "linear": ([scaled], [now])}
        if others:
            before, fast, slow, roughness, median = others
            given["jump"] = [scaled - median], [now + before]
            given["forecast"] = [scaled, fast], [now, before]
            given["trend"] = [trend_inputs(fast, slow, roughness)], [before]
        deviations = {name: own(*given[name]) for name, own in self.sets.items()}
        terms = summary(deviations, {x: own.get_buffer("limits") for x, own in self.sets.items()})
        if self.nearest:
            return terms | {"nearest": self.nearest(scaled, now)}
        return terms | {"relation": deviations["relation"]}


class Nearest(nn.Module):
    """The squared distance to the nearest of a few typical rows, found by k-means.

    One clustering depends much on luck, so this is the mean over several.
    """

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.prototypes = nn.Buffer(torch.stack([_cluster(rows) for _ in range(CLUSTERINGS)]))

    def forward(self, scaled: Tensor, uncertainty: Tensor) -> Tensor:
        distances = []
        for prototypes in self.prototypes:
            # The expanded square is fast but imprecise, so it only selects the prototype.
            ranking = torch.addmm(prototypes.square().sum(1), scaled, -2 * prototypes.T)
            offset = scaled - prototypes.index_select(0, ranking.argmin(1))
            distances.append((offset * offset - uncertainty).relu().sum(-1))
        return torch.stack(distances).sum(0) / CLUSTERINGS


def _cluster(rows: Tensor) -> Tensor:
    rows = rows[torch.randperm(len(rows))[:CLUSTER_ROWS]]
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
