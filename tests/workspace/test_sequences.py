"""Seeded sequences of arrivals, rewrites, removals, commands and crashes. LRPIPE_FUZZ adds seeds."""

import contextlib
import itertools
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from drops import rows
from helpers import retrain, run, write

import lrpipe
from lrpipe.compute import storage
from lrpipe.workspace import admin
from lrpipe.workspace.folder import Workspace

STEPS = 22


class Crash(BaseException):
    """Like a kill, it passes every handler of errors."""


class Feed:
    """A data folder and its workspace. No row is ever made twice, and `known` has the rows of every content."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count(1000 * seed)
        self.files = {}
        self.known = {}
        self.arrive()
        self.arrive()
        run(target="y", test_size=0, window=self.random.choice([None, None, 3]))
        self.remember()

    def fresh(self):
        frame = rows(next(self.numbers), self.random.randint(60, 300), self.random.choice([0] * 6 + [2.5, 5]))
        return frame.assign(a=0.0) if self.random.random() < 0.1 and self.known else frame

    def save(self, frame, name=None):
        name = name or f"f{next(self.numbers)}.{self.random.choice(['csv', 'parquet', 'csv.gz'])}"
        self.files[name] = frame
        write(frame, f"data/{name}")

    def some(self, count=1):
        return self.random.sample(sorted(self.files), min(count, len(self.files)))

    def arrive(self):
        self.save(self.fresh())

    def rewrite(self):
        for name in self.some():
            self.save(self.fresh(), name)

    def grow(self):
        for name in self.some():
            self.save(pd.concat([self.files[name], self.fresh()]), self.random.choice([name, None]))

    def repeat(self):
        for name in self.some():
            self.save(self.files[name].sample(frac=self.random.choice([1, 1, 0.7]), random_state=1))

    def compact(self):
        if names := self.some(2):
            self.save(pd.concat(map(self.files.get, names)).drop_duplicates())
            self.remove(names)

    def remove(self, names=None):
        for name in names or self.some():
            del self.files[name]
            os.remove(f"data/{name}")

    def status(self):
        return admin.status(Workspace("ws"))

    def accept(self):
        # To accept a drop that shares some of its rows is to say that they only look alike.
        overlapping = self.would_overlap
        if names := [
            d["name"] for d in self.status()["drops"] if d["state"] != "accepted" and not overlapping(d["name"])
        ]:
            retrain(accept=self.random.choice(names))

    def would_overlap(self, name):
        manifest = Workspace("ws").read()
        learned = [set(self.known[drop.content].y) for drop in manifest.learned if drop.name != name]
        own = [set(self.known[drop.content].y) for drop in manifest.drops if drop.name == name]
        return any(ours & theirs and not (ours <= theirs or theirs <= ours) for ours in own for theirs in learned)

    def forget(self):
        retrain(forget=self.random.choice(self.status()["drops"])["name"])

    def rollback(self):
        admin.rollback(Workspace("ws"), self.random.choice(self.status()["versions"])["version"])

    def prune(self):
        admin.prune(Workspace("ws"), self.random.randint(1, 4))

    def remember(self):
        for name, seen in Workspace("ws").read().files.items():
            if name in self.files:
                self.known.setdefault(seen.content, self.files[name])

    @contextlib.contextmanager
    def crashing(self):
        """From some write or deletion on, none succeeds."""
        left = itertools.count(self.random.randint(-25, 0))

        def failing(call):
            def attempt(*arguments, **options):
                if next(left) >= 0:
                    raise Crash
                return call(*arguments, **options)

            return attempt

        with contextlib.ExitStack() as stack:
            for name in ("write", "remove", "replacing"):
                stack.enter_context(mock.patch.object(storage.Local, name, failing(getattr(storage.Local, name))))
            with contextlib.suppress(Crash):
                yield

    def step(self):
        changes = [self.arrive] * 3 + [self.rewrite, self.grow, self.grow, self.repeat, self.compact, self.remove]
        commands = [self.accept, self.accept, self.forget, self.rollback, self.rollback, self.prune]
        action = self.random.choice(changes + commands)
        print(action.__name__, [(d["name"], d["state"]) for d in self.status()["drops"]], list(self.files))
        if action in changes:
            action()
            action = retrain
        if self.random.random() < 0.2:
            with self.crashing():
                self.attempt(action)
            self.remember()
            self.check()
            action = retrain
        self.attempt(action)
        self.remember()
        self.check()

    def attempt(self, action):
        try:
            action()
        except lrpipe.InputError as error:
            assert "no drop to learn from" in str(error) or "no longer has the files" in str(error)

    def check(self):
        workspace = Workspace("ws")
        manifest = workspace.read()
        live = workspace.record(workspace.live(manifest)).drops
        listed = [drop for drop in self.status()["drops"] if drop["live"]]
        assert len(listed) == len(live)
        learned = pd.concat(self.known[drop.content] for drop in live)
        assert not learned.duplicated().any()
        assert not pd.concat([rows(0, 0), *(self.known[drop.content] for drop in manifest.accepted)]).duplicated().any()
        matrix = np.column_stack([np.ones(len(learned)), learned.a, learned.b])
        expected = matrix @ np.linalg.lstsq(matrix, learned.y)[0]
        np.testing.assert_allclose(lrpipe.load("ws").predict(learned), expected, atol=1e-7)
        assert admin.verify(workspace)["versions"] == len(manifest.versions)


@pytest.mark.parametrize("seed", range(4 + int(os.environ.get("LRPIPE_FUZZ", "0")) // 10))
def test_the_live_model_is_always_the_fit_to_its_drops(seed, monkeypatch):
    monkeypatch.setattr("lrpipe.workspace.training.draw_curves", lambda *arguments: None)
    feed = Feed(seed)
    for _ in range(STEPS):
        feed.step()
    assert not list(Path("ws").rglob("*.tmp"))
