import json

import numpy as np
import pyarrow.parquet as parquet
import pytest
import sklearn.metrics
import torch
from PIL import Image
from processes import on_ranks
from samples import COLOURS, colour_folders, encoded, labels_of, noisy, read_csv, timm_outputs, train, write_files

import maekit
from maekit import MaekitError
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.sources.labels import match_classes
from maekit.inference.histograms import ScoreHistograms
from maekit.models.folder import save_model
from maekit.models.spec import Model, ModelSpec, build, unnamed_classes


@pytest.fixture(scope="module")
def muddled(tmp_path_factory):
    """Eleven images, some of them filed under the wrong colour."""
    names = list(COLOURS)
    files = {
        f"{names[n % 3 if n < 7 else 0]}/{n}.png": encoded(noisy(COLOURS[names[n % 3]], n), "PNG") for n in range(11)
    }
    return write_files(tmp_path_factory.mktemp("muddled"), files)


def test_metrics_match_scikit_learn_on_timms_own_outputs(trained, muddled, capsys):
    files = sorted(muddled.glob("*/*"))
    scores = timm_outputs(trained("vit"), files).softmax(dim=1).numpy()
    true, predicted = [list(COLOURS).index(file.parent.name) for file in files], scores.argmax(axis=1)
    maekit.evaluate.main(["--model", str(trained("vit").path), "--data", str(muddled), "--json", "--precision", "fp32"])
    ours = json.loads(capsys.readouterr().out)
    assert ours["count"] == 11 and "top5" not in ours
    assert ours["top1"] == pytest.approx(100 * sklearn.metrics.accuracy_score(true, predicted)) != 100
    assert ours["balanced_accuracy"] == pytest.approx(100 * sklearn.metrics.balanced_accuracy_score(true, predicted))
    assert ours["loss"] == pytest.approx(sklearn.metrics.log_loss(true, scores), abs=0.01)
    assert ours["confusion"] == sklearn.metrics.confusion_matrix(true, predicted).tolist()
    expected = sklearn.metrics.precision_recall_fscore_support(true, predicted)[:2]
    assert np.allclose([[row[name] / 100 for row in ours["per_class"]] for name in ("precision", "recall")], expected)


def evaluate(**flags):
    return maekit.evaluate(**flags).to_json()


def test_eleven_images_count_once_on_any_number_of_processes(trained, muddled):
    flags = {"model": trained("vit").path, "data": muddled, "batch_size": 4, "threads": 1}
    results = [result for count in (1, 2, 3, 4) for result in on_ranks(count, evaluate, **flags)]
    assert results[0]["count"] == 11
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(("classes", "tolerance"), [(5, 0.01), (20_000, 0.3)])
def test_multi_label_measures_from_histograms_match_scikit_learn(classes, tolerance):
    generator = torch.Generator().manual_seed(0)
    targets = torch.zeros(300, classes, dtype=torch.bool)
    targets[:, :5] = torch.rand(300, 5, generator=generator) < 0.2
    logits = 3 * torch.randn(300, classes, generator=generator) + 4 * targets - 3
    histograms = ScoreHistograms(classes, torch.device("cpu"))
    for rows in torch.arange(300).split(64):
        histograms.add(logits[rows], targets[rows])
    *counts, rankings = histograms.totals(0.9)
    precision = np.mean([ranking.average_precision for ranking in rankings if ranking])
    assert np.array_equal(counts, [mask.sum(0) for mask in (targets, logits > 0, targets & (logits > 0))])
    assert precision == pytest.approx(
        100 * sklearn.metrics.average_precision_score(targets[:, :5], logits[:, :5]), abs=tolerance
    )
    assert histograms.counts.nbytes <= 2**26


def test_imagenet_labels_may_be_names_indices_or_synsets(tmp_path):
    spec = ModelSpec("test_resnet", Preprocessing((16, 16)), classes=unnamed_classes(1000))
    network = build(spec)
    network.fc.bias.data[:3] = torch.tensor([80.0, 99.0, 60.0])
    save_model(Model(spec, network), tmp_path / "model")
    labels = ["1", "n01443537", "goldfish", '"goldfish, Carassius auratus"', "0"]
    write_files(tmp_path, {f"{n}.png": encoded(noisy((9, 9, 9), n), "PNG") for n in range(5)})
    (tmp_path / "t.csv").write_text(
        "file_name,label\n" + "".join(f"{n}.png,{label}\n" for n, label in enumerate(labels))
    )
    metrics = maekit.evaluate(model=tmp_path / "model", data=tmp_path / "t.csv")
    assert (metrics.top1, metrics.top5) == (80, 100)
    assert match_classes(["crane", "0"], ["crane", "crane"], {}) == {"0": 0}


@pytest.mark.parametrize("name", ["vit", "swin", "deit"])
def test_predictions_are_timms_on_a_photo_that_is_not_square(trained, tmp_path, name):
    noisy((150, 120, 90), 0, (333, 210)).save(photo := tmp_path / "photo.jpg")
    rows = read_csv(maekit.predict(model=trained(name), data=photo, out=tmp_path / "p.csv", top_k=9, precision="fp32"))
    expected = dict(zip(COLOURS, timm_outputs(trained(name), [photo])[0].softmax(dim=0).tolist(), strict=True))
    assert [row["label"] for row in rows] == sorted(expected, key=expected.get, reverse=True)
    assert {row["label"]: float(row["score"]) for row in rows} == pytest.approx(expected, abs=0.01)
    assert rows[0]["path"] == str(photo)


def test_users_text_stays_text_in_csv_html_and_the_card(tmp_path):
    names = ["=1+1", "<script>alert(1)", 'a,"b', "[x](y)"]
    images = colour_folders(tmp_path / "images", 5, dict.fromkeys(names, (99, 99, 99)))
    run = train("classify", images, tmp_path / "run", val=images, steps=2)
    rows = read_csv(maekit.predict(model=run, data=images, out=images / "p.csv", top_k=4))
    assert {row["label"] for row in rows} == {"'=1+1", *names[1:]}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert set(labels_of(images / "p.csv", label_separator="|")["=1+1/00.jpg"]) == set(names)

    maekit.publish(model=run, repo="me/x", dry_run=True, out=tmp_path / "upload")
    page, card = run.report.read_text(), (tmp_path / "upload" / "README.md").read_text()
    assert "<script" not in page + card and "&lt;script&gt;alert(1)" in page
    assert "&#60;script&#62;" in card and "[x](y)" not in card
    assert "http" not in page.replace("http-equiv", "").split("base64")[0] and 'src="data:' in page


def test_predict_never_overwrites_a_label_table(trained, colours, tmp_path):
    (tmp_path / "labels.csv").write_text("file_name,label\n")
    with pytest.raises(MaekitError, match="other than predictions"):
        maekit.predict(model=trained("vit"), data=colours, out=tmp_path / "labels.csv")


@pytest.mark.parametrize(("name", "tokens"), [("mae", (16, 32)), ("simmim", (16, 32)), ("deit", (16, 32))])
def test_embeddings_are_timms_and_the_same_twice(trained, muddled, tmp_path, name, tokens):
    def embed(**flags):
        out = maekit.embed(
            model=trained(name), data=muddled, out=tmp_path / "e.parquet", batch_size=4, precision="fp32", **flags
        )
        return parquet.read_table(out).to_pydict()

    table = embed()
    assert table == embed() and list(table) == ["path", "embedding"]
    files = [muddled / path for path in table["path"]]
    expected = timm_outputs(
        trained(name), files, lambda model, x: model.forward_head(model.forward_features(x), pre_logits=True)
    )
    torch.testing.assert_close(torch.tensor(table["embedding"]), expected, atol=0.03, rtol=0)
    patches = torch.tensor(embed(pool="none")["embedding"])
    assert patches.shape == (11, *tokens)
    torch.testing.assert_close(patches.mean(dim=1), torch.tensor(embed(pool="mean")["embedding"]))


@pytest.mark.parametrize("name", ["mae", "simmim"])
def test_probe_and_reconstruct_run_on_encoders(trained, colours, tmp_path, name):
    result = maekit.probe(model=trained(name), data=colours, pool="mean")
    assert (result.count, result.linear_top1, result.knn_top1) == (48, 100, 100)
    picture = np.array(
        Image.open(maekit.reconstruct(model=trained(name), data=colours, out=tmp_path / "r.png", count=1))
    )
    original, masked, _ = (picture[:, 100 * n : 100 * n + 96] for n in range(3))
    assert np.abs(original.mean((0, 1)) - COLOURS["blue"]).max() < 12
    assert 0.5 <= (masked == 128).all(axis=2).mean() < 0.7
