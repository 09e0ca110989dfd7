import pickle
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import BIN, assert_same, cli, started, table, wait_for
from scipy.special import expit
from sklearn import metrics

import lrpipe
from lrpipe.online.convert import learner_from
from lrpipe.online.learner import Learner
from lrpipe.online.stream import Stream
from lrpipe.options.parsing import make_settings


def learn(model, frame):
    errors = []
    for row in frame.to_dict("records"):
        y = row.pop("y")
        errors.append(model.predict_one(row) - y)
        model.learn_one(row, y)
    return np.array(errors)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def stream(content, learner=None, pieces=1):
    feed, lines = Stream(learner or Learner(make_settings({"target": "y"}))).feed, content.encode().splitlines(True)
    step = -(-len(lines) // pieces)
    output = b"".join(part for i in range(0, len(lines), step) for part in feed(b"".join(lines[i : i + step])))
    return [float(line or "nan") for line in output.decode().splitlines()]


def test_unscaled_features_and_categories_are_learned_quickly():
    model, frame = lrpipe.OnlineRegressor(), table(3000).eval("stamp = 1.7e12 + index * 4")
    errors = learn(model, frame)
    assert rms(errors[50:300]) < 1.2
    assert rms(errors[1000:]) < 1.03
    c = model.coefficients
    assert (c["a"], c["b"], c["g[north]"] - c["g[east]"]) == pytest.approx((2, -0.03, 4), rel=0.03)


def test_a_scale_that_grows_a_thousandfold_leaves_coefficients_in_their_units():
    model, frame = lrpipe.OnlineRegressor(), table(4000)[["a", "b"]]
    frame.loc[2000:, "a"] *= 1000
    learn(model, frame.eval("y = 5 + 2 * a - 0.03 * b + sin(index) / 10"))
    assert model.coefficients == pytest.approx({"Intercept": 5, "a": 2, "b": -0.03}, rel=0.01)


def test_drift_is_followed():
    model, frame = lrpipe.OnlineRegressor(), table(6000)
    frame.loc[5000:, "y"] -= 5 * frame.a
    assert rms(learn(model, frame)[5200:]) < 1.15
    assert model.coefficients["a"] == pytest.approx(-3, abs=0.1)


def test_new_features_levels_and_gaps():
    model, later = lrpipe.OnlineRegressor(), table(3000, 1).replace("east", "west").eval("c = 50 + 10 * sin(index)")
    learn(model, table(1000))
    later["y"] += 0.5 * (later.c - 50)
    later.loc[::10, "b"] = np.nan
    assert rms(learn(model, later)[1000:][later.b.notna()[1000:]]) < 1.15
    assert model.coefficients["c"] == pytest.approx(0.5, abs=0.04)
    model.save("state.json")
    one_by_one = [model.predict_one(row) for row in later[:30].drop(columns="y").to_dict("records")]
    np.testing.assert_allclose(lrpipe.load("state.json").predict(later[:30]), one_by_one, rtol=1e-9)


def test_thousands_of_levels():
    random = np.random.default_rng(0)
    user = random.integers(0, 1500, 60_000)
    frame = table(60_000).assign(user=[f"u{i}" for i in user])
    frame["y"] += 3 * random.standard_normal(1500)[user]
    learner = Learner(make_settings({"target": "y", "categorical": "user"}))
    assert rms((stream(frame.to_csv(index=False), learner) - frame.y)[-5000:]) < 1.1


def test_saving_and_loading_changes_no_bit():
    first, second = table(500), table(500, 1).replace("east", "west").assign(new=np.arange(500.0))
    whole, halted = lrpipe.OnlineRegressor(), lrpipe.OnlineRegressor()
    learn(whole, first), learn(halted, first), halted.save("state.json")
    resumed = lrpipe.OnlineRegressor.load("state.json")
    pickled, expected = pickle.loads(pickle.dumps(halted)), learn(whole, second)
    np.testing.assert_array_equal([learn(resumed, second), learn(pickled, second)], [expected] * 2)
    whole.save("whole.json"), resumed.save("state.json")
    assert Path("state.json").read_bytes() == Path("whole.json").read_bytes()


def test_csv_json_and_python_agree_however_the_stream_is_cut():
    frame = table(400)
    frame.loc[7::9, "a"] = np.nan
    expected = learn(lrpipe.OnlineRegressor(), frame) + frame.y
    text, lines = frame.to_csv(index=False), frame.to_json(orient="records", lines=True)
    assert stream(text) == stream(text, pieces=401) == stream(lines) == stream(lines, pieces=7)
    np.testing.assert_allclose(stream(text), expected, atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ a + b + g", "y ~ a * g + log(b)"])
def test_starts_from_a_trained_model(formula):
    frame = table()
    frame.loc[::10, "a"] = np.nan
    trained, new = lrpipe.fit(frame, formula=formula), table(1500, 1).eval("y = y + 6")
    model, rows = lrpipe.OnlineRegressor(start=trained), frame[:12].drop(columns="y")
    rows = rows if "*" in formula else rows.replace("south", "west")
    assert [model.predict_one(row) for row in rows.to_dict("records")] == pytest.approx(trained.predict(rows))
    assert stream(rows.to_csv(index=False), learner_from(trained.fitted, None)) == pytest.approx(trained.predict(rows))
    assert rms(learn(model, new)[700:]) < 1.1 * trained.evaluate(table(1500, 1)).rmse


def test_the_command_reports_bad_lines_and_goes_on():
    lines = table(200).to_csv(index=False).splitlines()
    bad = ["oops,1,east,2", "1,2", '1,2,"east,3', "1,inf,east,2"]
    done = cli(
        "online", "state.json", "--target", "y", stdin="\n".join([*lines[:100], *bad, "3,500,east,", *lines[100:]])
    )
    answers = done.stdout.splitlines()
    assert (len(answers), answers[99:103]) == (205, [""] * 4)
    assert float(answers[103]) == pytest.approx(-4, abs=0.6)
    assert all(f"line {number}" in done.stderr for number in range(101, 105))
    cli("online", "clean.json", "--target", "y", stdin="\n".join(lines))
    assert Path("state.json").read_bytes() == Path("clean.json").read_bytes()
    assert "use a new state" in cli("online", "state.json", "--target", "a", stdin="", status=2).stderr
    assert 'mean "y"' in cli("online", "new.json", "--target", "yy", stdin=lines[0] + "\n", status=2).stderr


@pytest.mark.parametrize("stop", ["SIGTERM", "interval"])
def test_a_slow_pipe_gets_each_answer_and_the_state_is_saved(stop):
    frame, options = table(20), ["--save-every", 0 if stop == "interval" else 1000]
    header, *lines = frame.to_csv(index=False).splitlines(True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with started(BIN / "lrpipe", "online", "state.json", "--target", "y", *options, **pipes) as process:
        process.stdin.write(header)
        answers = [(process.stdin.write(line), float(process.stdout.readline()))[1] for line in lines]
        assert "Another stream" in cli("online", "state.json", stdin="", status=2).stderr
        if stop == "SIGTERM":
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
        wait_for(lambda: Path("state.json").exists() and lrpipe.load("state.json").fitted.rows == 20)
    model = lrpipe.OnlineRegressor()
    np.testing.assert_allclose(answers, learn(model, frame) + frame.y, atol=1e-12)
    assert_same(lrpipe.load("state.json"), model)


def test_a_trained_models_filter_decides_what_is_learned():
    learner = learner_from(lrpipe.fit(table(), target="y", where="g != 'east'").fitted, None)
    before, frame = learner.rows, table(seed=1)
    assert not np.isnan(stream(frame.to_csv(index=False), learner)).any()
    assert learner.rows - before == (frame.g != "east").sum()


@pytest.mark.parametrize("rows", ['x,y\n1,900\n2,"1,352"\n3,"2,704"\n', "x;y\n1;900\n2;1.352\n3;2.704\n"])
def test_an_ambiguous_number_stops_the_stream_and_keeps_what_was_learned(rows):
    stopped = cli("online", "state.json", "--target", "y", stdin=rows, status=2)
    assert "line 3" in stopped.stderr and "--decimal" in stopped.stderr
    assert lrpipe.load("state.json").fitted.rows == len(stopped.stdout.splitlines()) == 1
    cli("online", "state.json", "--decimal", "," if ";" in rows else ".", stdin=rows)
    assert lrpipe.load("state.json").fitted.rows == 4


def test_a_state_reads_later_cells_with_the_decimal_mark_that_its_stream_showed():
    rows = "".join(f"{2 * x},0;{x // 1000}.{x % 1000:03},0\n" for x in range(1000, 9000, 50))
    cli("online", "state", "--target", "y", stdin="y;x\n" + rows)
    Path("new.csv").write_text("x\n2.500\n")
    cli("predict", "state", "new.csv", "--out", "predicted.csv")
    assert float(Path("predicted.csv").read_text().split()[-1]) == pytest.approx(5000, rel=1e-3)
    assert float(cli("online", "state", stdin="y;x\n;2.500\n").stdout) == pytest.approx(5000, rel=1e-3)


def outcomes(family, rows, slope=1.0, seed=0):
    """With the true mean. `b` is unscaled."""
    random = np.random.default_rng(seed)
    frame = table(rows, seed)
    predictor = (
        slope * (frame.a - frame.a.mean()) / frame.a.std() - (frame.g == "north") + 0.001 * (frame.b - frame.b.mean())
    )
    mean = {"binomial": expit(predictor), "rare": expit(predictor - 4), "poisson": np.exp(predictor + 4)}[family]
    return frame.assign(y=random.poisson(mean) if family == "poisson" else random.binomial(1, mean)), mean.to_numpy()


def deviance(family, y, predicted):
    return metrics.mean_poisson_deviance(y, predicted) if family == "poisson" else metrics.log_loss(y, predicted)


@pytest.mark.parametrize("family", ["binomial", "rare", "poisson"])
def test_a_family_comes_close_to_the_true_mean_and_follows_a_change(family):
    (first, mean), (second, later) = outcomes(family, 5000), outcomes(family, 30_000, -1.0, 1)
    name = "poisson" if family == "poisson" else "binomial"
    content = first.to_csv(index=False) + second.to_csv(index=False, header=False)
    predicted = np.array(stream(content, Learner(make_settings({"target": "y", "family": name}))))
    assert deviance(family, first.y[500:], predicted[500:5000]) < 1.03 * deviance(family, first.y[500:], mean[500:])
    assert deviance(family, second.y[-5000:], predicted[-5000:]) < 1.03 * deviance(
        family, second.y[-5000:], later[-5000:]
    )


def test_a_logistic_state_is_resumed_refuses_other_targets_and_is_a_model():
    frame = outcomes("binomial", 400)[0]
    frame.loc[7, "y"] = 2
    done = cli("online", "state.json", "--target", "y", "--family", "binomial", stdin=frame.to_csv(index=False))
    assert 'line 9, column "y": 2 is not from 0 to 1' in done.stderr
    regressor = lrpipe.OnlineRegressor.load("state.json")
    expected = [regressor.predict_one(row) for row in frame.drop(columns="y").to_dict("records")]
    np.testing.assert_allclose(lrpipe.load("state.json").predict(frame), expected)
    assert 0 < min(expected) < 0.2 < 0.8 < max(expected) < 1
    with pytest.raises(lrpipe.InputError, match="2 is not from 0 to 1"):
        regressor.learn_one({"a": 1.0}, 2)


def test_a_stream_goes_on_from_a_model_with_an_offset_or_two_labels():
    frame = outcomes("poisson", 600)[0].assign(n=np.resize([1, 2, 5], 600)).eval("y = y * n")
    counts = lrpipe.fit(frame, formula="y ~ a + g + offset(log(n))", family="poisson")
    labelled = outcomes("binomial", 600)[0].replace({"y": {0: "kept", 1: "lost"}})
    for model, rows in ((counts, frame), (lrpipe.fit(labelled, target="y", family="binomial"), labelled)):
        regressor = lrpipe.OnlineRegressor(start=model)
        examples = rows.drop(columns="y").to_dict("records")
        assert regressor.predict_one(examples[1]) == pytest.approx(model.predict(rows)[1])
        for example, y in zip(examples[:100], rows.y):
            regressor.learn_one(example, y)
        assert regressor.predict_one(examples[1]) == pytest.approx(model.predict(rows)[1], rel=0.25)


@pytest.mark.parametrize("options", [{"family": "gamma"}, {"loss": "huber"}])
def test_other_families_and_losses_are_refused_by_name(options):
    with pytest.raises(lrpipe.InputError, match=f"does not go with {next(iter(options))}"):
        lrpipe.OnlineRegressor(start=lrpipe.fit(table().eval("y = abs(y)"), target="y", **options))


def test_a_burst_of_counts_does_not_linger():
    counts = np.random.default_rng(0).poisson(np.where(np.arange(3000) // 20 == 10, 50, 1))
    regressor = lrpipe.OnlineRegressor(half_life=1e9, family="poisson")
    for count in counts:
        regressor.learn_one({}, count)
    assert 0.9 < regressor.predict_one({}) < 1.05 * counts.mean()
