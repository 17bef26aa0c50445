"""The bottleneck paper's experiments, and its open one on sets of known dimension.

python -m benchmarks.bottleneck trefoil | known | mnist --data FOLDER
"""

import argparse
import logging
from pathlib import Path

import numpy as np

from latentwatch_training import train

KINDS = ("linear", "sines", "network")


def trefoil(rows, noise, random):
    t = random.uniform(0, 2 * np.pi, rows)
    knot = np.c_[np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -np.sin(3 * t)]
    return random.normal(knot, noise)


def known_dimension(rows, dimension, sensors, kind, noise, random):
    """Hidden causes, seen through sensors of unit spread."""
    causes = random.uniform(-1.7, 1.7, (rows, dimension)) / dimension**0.5
    if kind == "network":
        hidden = np.tanh(causes @ random.normal(size=(dimension, 32)) + random.normal(0, 0.5, 32))
        seen = hidden @ random.normal(size=(32, sensors))
    else:
        seen = causes @ random.normal(size=(dimension, sensors))
        seen = np.sin(seen + random.uniform(0, 2 * np.pi, sensors)) if kind == "sines" else seen
    return random.normal(seen / seen.std(axis=0), noise)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_trefoil(seeds, _):
    row("Noise", "Chosen size, by seed", "Mean AUC of sizes 1, 2, 3")
    for noise in (0, 0.02, 0.05, 0.1):
        models = [
            train(
                trefoil(4000, noise, np.random.default_rng(seed)), bottleneck=(1, 2, 3), seed=seed
            )
            for seed in seeds
        ]
        aucs = np.mean([[point.auc for point in model.manifest.sweep] for model in models], axis=0)
        sizes = ", ".join(str(model.manifest.bottleneck) for model in models)
        row(noise, sizes, ", ".join(f"{auc:.4f}" for auc in aucs))


def run_known(seeds, _):
    row("Dimension", "Chosen size (sensors, map, noise), by seed")
    right = 0
    for dimension in range(1, 7):
        results = []
        for seed in seeds:
            random = np.random.default_rng([seed, dimension])
            sensors, kind = random.integers(10, 51), KINDS[(seed + dimension) % len(KINDS)]
            noise = random.choice([0.01, 0.05, 0.1])
            data = known_dimension(4000, dimension, sensors, kind, noise, random)
            size = train(data, seed=seed).manifest.bottleneck
            right += size == dimension
            results.append(f"**{size}** ({sensors}, {kind}, {noise})")
        row(dimension, ", ".join(results))
    print(f"\nThe true size in {right} of {6 * len(seeds)} runs.")


def run_mnist(seeds, data):
    sizes, wider = (1, 2, 4, 7, 12, 16), (32, 64, 122, 256)
    ones = np.load(data / "mnist" / "ones.npz")["X"]
    row("Model", "Seed", "Chosen", *sizes, *wider)
    for network, swept in (("autoencoder", sizes), ("pca", sizes + wider)):
        for seed in seeds:
            images = np.random.default_rng(seed).permutation(ones)[:7000]
            options = {"shape": (28, 28), "bottleneck": swept, "seed": seed, "steps": 300}
            manifest = train(images, network=network, **options).manifest
            row(network, seed, manifest.bottleneck, *(f"{p.auc:.4f}" for p in manifest.sweep))


def main():
    experiments = {"trefoil": run_trefoil, "known": run_known, "mnist": run_mnist}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--data", type=Path, help="the folder that holds mnist/ones.npz")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    experiments[options.experiment](options.seeds, options.data)


if __name__ == "__main__":
    main()
