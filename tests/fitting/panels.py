"""Seeded panels of workers, firms and years. `python panels.py FOLDER` writes them for `fixest.R`."""

import sys

import numpy as np
import pandas as pd

KINDS = ("unbalanced", "nested", "disconnected", "chain")


def panel(kind, workers=300, seed=0):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    spells = random.integers(1, 9, workers)
    worker = np.repeat(np.arange(workers), spells)
    rows = len(worker)
    firms = workers // 6
    home = worker * firms // workers
    firm = {
        "unbalanced": np.minimum(random.zipf(1.4, rows), 3 * firms),
        "nested": home,
        "disconnected": home // 10 * 10 + random.integers(0, 10, rows),
        "chain": home + (random.random(rows) < 0.3),
    }[kind]
    year = 2010 + random.integers(0, 8, rows)
    ability, pay = random.normal(size=workers)[worker], random.normal(size=firm.max() + 1)[firm]
    x = random.normal(size=rows) + ability + pay / 2
    z = random.uniform(100, 200, rows) + 5 * (year - 2010)
    g = random.choice(list("abc"), rows)
    y = 2 * x - 0.05 * z + (g == "b") + ability + pay + year % 3 + random.normal(size=rows) * (1 + np.abs(x) / 2)
    columns = {"worker": worker, "firm": [f"firm {each}" for each in firm], "year": year, "region": firm % 17}
    return pd.DataFrame(columns | {"x": x, "z": z, "g": g, "y": y, "w": random.uniform(0.5, 3, rows)})


if __name__ == "__main__":
    for kind in KINDS:
        panel(kind).to_csv(f"{sys.argv[1]}/{kind}.csv", index=False)
