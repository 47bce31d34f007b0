"""What the real Hub does on a bad day, and what it refuses."""

import time

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import maekit
from maekit import MaekitError
from maekit.data.sources.arrow import _load
from maekit.models.load import load_model
from maekit.report.card import as_markdown_text


@pytest.mark.parametrize(
    ("file", "fault", "message"),
    [
        ("decoder.safetensors", 503, "Could not fetch decoder.safetensors"),
        ("README.md", 503, "Could not fetch README.md"),
        ("model.safetensors", "cut", "Could not fetch model.safetensors"),
        ("config.json", 403, "is gated"),
    ],
)
def test_a_model_is_read_whole_at_one_commit_or_not_at_all(trained, hub, monkeypatch, file, fault, message):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    repository = f"me/without-{file.partition('.')[0]}"
    maekit.publish(model=trained("mae"), repo=repository, license="mit")
    assert hub.repositories[repository]["files"]["model.safetensors"] in hub.large_files.values()
    hub.download_faults[file] = fault
    with pytest.raises(MaekitError, match=message):
        load_model(repository)
    hub.download_faults, hub.revisions = {}, []
    model = load_model(repository)
    assert model.decoder and model.spec.license == "mit"
    assert len(set(hub.revisions[2:])) == 1 and "main" not in hub.revisions[2:]  # the config settles the commit


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(("licence", "message"), [("apache2", "Did you mean apache-2.0"), ("other", "--license_link")])
def test_a_licence_that_the_hub_would_refuse_makes_no_repository(trained, hub, dry_run, licence, message):
    with pytest.raises(MaekitError, match=message):
        maekit.publish(model=trained("mae"), repo="me/x", license=licence, dry_run=dry_run)
    assert not hub.repositories


def test_a_licence_of_ones_own_has_a_name_and_a_link(trained, hub):
    maekit.publish(model=trained("mae"), repo="me/own", license="lab-1.0", license_link="https://example.org/terms")
    card = ModelCard(hub.repositories["me/own"]["files"]["README.md"].decode()).data
    assert (card.license, card.license_name, card.license_link) == ("other", "lab-1.0", "https://example.org/terms")
    assert load_model("me/own").spec.license == "lab-1.0"


@pytest.mark.parametrize("name", ["golden_retriever", "timm/vit_base.mae", "salt & pepper (1.5 mm)", "été, 50%"])
def test_ordinary_names_are_written_as_they_are(name):
    assert as_markdown_text(name) == name


@pytest.mark.parametrize(
    "name", ["*a* _b_ `c`", "<b>&amp;", "![a](b)", "# a\n- b", "1. a", "- a", "a\\", "    a", "---"]
)
def test_any_name_is_shown_as_it_is(name):
    *opening, line, _, _, _ = MarkdownIt().parse(f"0. {as_markdown_text(name)}")
    assert len(opening) == 3 and [(part.type, part.content) for part in line.children] == [("text", name)]


def test_a_data_set_with_subsets_names_them(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n")
    subsets = "".join(f"- config_name: {name}\n  data_files: a.csv\n" for name in ("day", "night"))
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{subsets}---\n")
    with pytest.raises(MaekitError, match="has the subsets 'day', 'night'. Name one, as me/data/SUBSET"):
        _load("me/data", lambda datasets: datasets.load_dataset(str(tmp_path)))
