"""Tabular and text pipelines beside ONNX Runtime, at one thread: ``python -m bench.pipelines``.

Each is trained on seeded, generated data and exported with its converter's defaults.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import onnx
import onnxmltools
import onnxruntime
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType as BoosterInput
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import manylane as ml

SAMPLES = 4000
Feed = dict[str, np.ndarray]


def one_hot(rng: np.random.Generator) -> tuple[onnx.ModelProto, Feed]:
    """Five columns of categories and eight of numbers with gaps, into a logistic regression."""
    codes = np.stack([rng.integers(0, n, SAMPLES) for n in (3, 12, 50, 200, 1000)], 1)
    categories = np.char.add("kind ", codes.astype(str)).astype(object)
    numbers = rng.normal(size=(SAMPLES, 8)).astype(np.float32)
    labels = (numbers[:, 0] + codes[:, 1] % 3 + rng.normal(size=SAMPLES) > 1).astype(int)
    numbers[rng.random(numbers.shape) < 0.05] = np.nan
    columns = ColumnTransformer(
        [
            ("categories", OneHotEncoder(handle_unknown="ignore"), list(range(5))),
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), list(range(5, 13))),
        ]
    )
    pipeline = make_pipeline(columns, LogisticRegression(max_iter=300))
    pipeline.fit(np.hstack([categories, numbers]), labels)
    inputs = [("categories", StringTensorType([None, 5])), ("numbers", FloatTensorType([None, 8]))]
    model = convert_sklearn(pipeline, initial_types=inputs)
    return model, {"categories": categories, "numbers": numbers}


def tf_idf(rng: np.random.Generator) -> tuple[onnx.ModelProto, Feed]:
    """Texts of 20 to 80 words, as 20,000 words and pairs of words, into a logistic regression."""
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(30_000)])
    shares = 1 / np.arange(1, len(words) + 1)
    drawn = rng.choice(words, (SAMPLES, 80), p=shares / shares.sum())
    texts = [" ".join(row[: rng.integers(20, 81)]).capitalize() + "." for row in drawn]
    pipeline = make_pipeline(
        TfidfVectorizer(max_features=20_000, ngram_range=(1, 2)), LogisticRegression()
    )
    pipeline.fit(texts, rng.integers(0, 4, SAMPLES))
    model = convert_sklearn(
        pipeline,
        initial_types=[("text", StringTensorType([None, 1]))],
        options={TfidfVectorizer: {"locale": "C"}},  # ONNX Runtime's default may not be installed
    )
    return model, {"text": np.array(texts, object)[:, None]}


def lightgbm(rng: np.random.Generator) -> tuple[onnx.ModelProto, Feed]:
    """A hundred trees of 31 leaves over 30 numbers."""
    x = rng.normal(size=(SAMPLES, 30)).astype(np.float32)
    labels = (np.sin(x) @ rng.normal(size=30) + x[:, 0] * x[:, 1] > 0).astype(int)
    booster = LGBMClassifier(random_state=0, n_jobs=1, verbose=-1).fit(x, labels)
    model = onnxmltools.convert_lightgbm(booster, initial_types=[("x", BoosterInput([None, 30]))])
    return model, {"x": x}


PIPELINES = {"one_hot": one_hot, "tf_idf": tf_idf, "lightgbm": lightgbm}


def check(ours: list, theirs: list) -> None:
    """Both give labels, and for each row a map from class to probability."""
    np.testing.assert_array_equal(ours[0], theirs[0])
    for mine, other in zip(ours[1], theirs[1], strict=True):
        assert mine.keys() == other.keys()
        np.testing.assert_allclose(list(mine.values()), list(other.values()), atol=1e-5)


def least_times(runs: list[Callable[[], object]], seconds: float) -> list[float]:
    """Each run's least time in microseconds. They take turns, so that noise is shared."""
    least, end = [np.inf] * len(runs), time.monotonic() + seconds
    while time.monotonic() < end:
        for index, run in enumerate(runs):
            for _ in range(10):
                start = time.perf_counter()
                run()
                least[index] = min(least[index], (time.perf_counter() - start) * 1e6)
    return least


def compare(name: str, model: onnx.ModelProto, data: Feed, seconds: float) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(model)
        for rows in (1, 256):
            feed = {key: array[:rows] for key, array in data.items()}
            runs = [lambda feed=feed: net.run(feed), lambda feed=feed: session.run(None, feed)]
            check(*(run() for run in runs))
            ours, theirs = least_times(runs, seconds)
            print(f"{name:10}{rows:5}{ours:14.1f}{theirs:18.1f}{ours / theirs:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PIPELINES, nargs="+", default=list(PIPELINES))
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each line")
    arguments = parser.parse_args()
    print(f"{'pipeline':10}{'rows':>5}{'Manylane, us':>14}{'ONNX Runtime, us':>18}{'ratio':>7}")
    for name in arguments.only:
        compare(name, *PIPELINES[name](np.random.default_rng(0)), arguments.seconds)


if __name__ == "__main__":
    main()
