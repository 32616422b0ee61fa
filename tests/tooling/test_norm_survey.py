"""The survey of transformers' norm classes."""

import sys

import norm_survey
from runs import read_runs


def tables_for(models, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [norm_survey.__file__, "--models", models])
    norm_survey.main()
    (run,) = read_runs(capsys.readouterr().out)
    return run.tables["norm_survey/classes"], run.tables["norm_survey/reasons"]


def test_it_counts_the_classes_that_convert(monkeypatch, capsys):
    classes, reasons = tables_for("mamba2", monkeypatch, capsys)
    assert classes[-1] == ["all norms", "2 / 2 (100.0%)", "0"]
    assert reasons[1:] == []


def test_it_names_the_others_with_the_reason(monkeypatch, capsys):
    classes, reasons = tables_for("gemma3n", monkeypatch, capsys)
    assert classes[-1] == ["all norms", "1 / 2 (50.0%)", "0"]
    assert reasons[1][1].startswith("it has a forward of its own")
    assert reasons[1][2] == "Gemma3nAudioCumulativeGroupNorm"


def test_blocks_that_are_named_for_a_norm_are_not_counted():
    assert list(norm_survey.norm_classes("roberta_prelayernorm")) == []
