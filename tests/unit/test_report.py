import csv
import json
import subprocess
import sys

import pytest

from decentsgd.formatting import size_text
from decentsgd.plotting import pyplot
from decentsgd.reporting import curves
from decentsgd.reporting.command import main
from decentsgd.reporting.groups import groups_of
from decentsgd.reporting.runs import read_run
from decentsgd.reporting.view import View
from launching import ROOT

OPTIONS = {"algorithm": "mix", "schedule": "matcha", "budget": 0.5, "graph": "graph0", "lr": 0.1, "epochs": 3}


def line(epoch, accuracy, sent=1_500_000):
    record = {"epoch": epoch, "ranks": 8, "test_acc": accuracy, "local_test_acc": accuracy - 5}
    cumulative = {
        "compute_s": 7 * epoch,
        "comm_s": 2.5 * epoch,
        "elapsed_s": 10 * epoch,
        "bytes_sent": sent * epoch,
    }
    return json.dumps(record | cumulative) + "\n"


def write_run(folder, accuracies=(70, 85.27, 84), sent=1_500_000, method="MATCHA, overlapped", **options):
    folder.mkdir(parents=True)
    config = {"format_version": 1, "method": method, "options": OPTIONS | {"out": str(folder)} | options}
    (folder / "config.json").write_text(json.dumps(config))
    lines = [line(epoch, accuracy, sent) for epoch, accuracy in enumerate(accuracies, start=1)]
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture
def report(capsys):
    """Run the command, and return its table as a dict for each row."""

    def report(*arguments):
        assert main(list(map(str, arguments))) == 0
        printed = capsys.readouterr()
        report.warnings = printed.err
        rows = [text.split("|")[1:-1] for text in printed.out.splitlines() if text.startswith("|")]
        header, _, *rows = ([cell.strip() for cell in row] for row in rows)
        return [dict(zip(header, row, strict=True)) for row in rows]

    return report


@pytest.fixture
def refusal(capsys):
    def refusal(*arguments):
        assert main(list(map(str, arguments))) == 2
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return refusal


def test_the_figures_of_a_run(report, tmp_path):
    assert report(write_run(tmp_path / "a"), "--target", 80) == [
        {
            "run": "a",
            "setup": "MATCHA, graph0, budget 0.5",
            "ranks": "8",
            "epochs": "3",
            "test %": "84.00",
            "own %": "79.00",
            "to 80 %": "20.0 s",
            "time": "30.0 s",
            "sent": "4.5 MB",
            "waiting": "25.0 %",
        }
    ]


def test_the_default_target_is_what_every_run_reached(report, tmp_path):
    runs = write_run(tmp_path / "a"), write_run(tmp_path / "b", [85.2, 88, 90])
    assert [row["to 85.2 %"] for row in report(*runs)] == ["20.0 s", "10.0 s"]
    assert [row["to 83 % own"] for row in report(*runs, "--own", "--target", 83)] == ["not reached", "20.0 s"]


def test_runs_are_told_apart_by_path_and_by_the_options_that_differ(report, tmp_path):
    baseline = dict.fromkeys(["schedule", "budget", "graph", "wire", "overlap"]) | {"algorithm": "allreduce"}
    rows = report(
        write_run(tmp_path / "x/run", overlap=True, wire="fp32", algorithm_option={"gamma": 0.2}),
        write_run(tmp_path / "y/run", lr=0.2, method=None, **baseline),
    )
    assert [(row["run"], row["setup"]) for row in rows] == [
        ("x/run", "MATCHA, graph0, budget 0.5, lr=0.1, overlap, gamma=0.2"),
        ("y/run", "allreduce, lr=0.2"),
    ]


def test_a_run_cut_off_at_any_byte_shows_its_whole_epochs(tmp_path):
    metrics = write_run(tmp_path / "a", [70, 80]) / "metrics.jsonl"
    content = metrics.read_bytes()
    for length in range(len(content) + 1):
        metrics.write_bytes(content[:length])
        run = read_run(tmp_path / "a")
        assert (len(run.epochs), run.damaged_lines) == (content[:length].count(b"}"), {})


def test_unfinished_runs_say_how_far_they_are(report, tmp_path):
    (write_run(tmp_path / "b") / "metrics.jsonl").unlink()
    rows = report(write_run(tmp_path / "a", [70]), tmp_path / "b", "--plot", tmp_path / "curves.png")
    assert [(row["epochs"], row["test %"]) for row in rows] == [("1 of 3", "70.00"), ("0 of 3", "-")]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_damaged_lines_are_skipped_with_a_warning_and_repeated_epochs_replace_earlier_ones(report, tmp_path):
    metrics = write_run(tmp_path / "a", [70, 99, 99]) / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes() + b'\0\xff{"epo\n' + line(2, 75).encode())
    (row,) = report(tmp_path / "a", "--target", 90)
    assert (row["epochs"], row["test %"], row["to 90 %"]) == ("2 of 3", "75.00", "not reached")
    assert f"1 unreadable line(s) of {metrics}, starting at line 4" in report.warnings


def test_values_that_a_line_lacks_are_dashes(report, tmp_path):
    (write_run(tmp_path / "a") / "metrics.jsonl").write_text(
        '{"epoch": 1, "test_acc": NaN, "bytes_sent": null}\n'
    )
    (row,) = report(tmp_path / "a", "--plot", tmp_path / "curves.svg")
    assert list(row.values())[2:] == ["-", "1 of 3", *["-"] * 6]


@pytest.mark.parametrize(
    ("count", "shown"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (12_340_000_000, "12.3 GB")]
)
def test_bytes_are_shown_in_decimal_units(count, shown):
    assert size_text(count) == shown


@pytest.mark.parametrize(("sent", "scale"), [(1_000_000, "linear"), (1000, "log"), (0, "linear")])
def test_the_curves_run_against_epochs_seconds_and_bytes(sent, scale, tmp_path):
    runs = [read_run(write_run(tmp_path / "a")), read_run(write_run(tmp_path / "b", sent=sent))]
    figure = curves.draw(groups_of(runs), View("local_test_acc", True, None, ()), "auto", "both")
    assert {panel.get_xlabel(): list(panel.lines[0].get_xdata()) for panel in figure.axes} == {
        "epoch": [1, 2, 3],
        "training time (s)": [10, 20, 30],
        "sent by all ranks (MB)": [1.5, 3, 4.5],
    }
    assert list(figure.axes[0].lines[0].get_ydata()) == pytest.approx([65, 80.27, 79])
    assert figure.axes[2].get_xscale() == scale
    assert [text.get_text()[:2] for text in figure.legends[0].texts] == ["a:", "b:"]
    pyplot().close(figure)


def test_a_folder_that_is_no_run(refusal, tmp_path):
    write_run(tmp_path / "runs/a")
    assert refusal(tmp_path / "absent") == f"error: {tmp_path}/absent is not a run: there is no such folder"
    assert "it has no config.json" in refusal(tmp_path)
    assert "it is a file" in refusal(tmp_path / "runs/a/metrics.jsonl")


def test_an_option_that_most_runs_share_is_named_only_where_it_differs(report, tmp_path):
    settings = [(0.1, True), (0.1, True), (0.2, False)]
    runs = [write_run(tmp_path / str(i), lr=lr, overlap=overlap) for i, (lr, overlap) in enumerate(settings)]
    assert [row["setup"].removeprefix("MATCHA, graph0, budget 0.5, ") for row in report(*runs)] == [
        "overlap",
        "overlap",
        "lr=0.2",
    ]


def test_a_folder_of_runs_stands_for_them(report, tmp_path):
    runs = [write_run(tmp_path / name) for name in "ab"]
    (tmp_path / "saved-model").mkdir()
    (tmp_path / "saved-model/config.json").write_text('{"model_type": "bert"}')
    assert report(tmp_path) == report(*runs)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"format_ver', "config.json is damaged"),
        ('{"format_version": 2}', "format 2, and this decentsgd reads a run up to format 1; upgrade"),
        ('{"model_type": "bert"}', "is not a run"),
        ("[]", "is not a run"),
    ],
)
def test_a_bad_config(config, message, refusal, tmp_path):
    (tmp_path / "config.json").write_text(config)
    assert message in refusal(tmp_path)


def test_a_plot_or_a_target_that_cannot_be_had(refusal, tmp_path, monkeypatch):
    run = write_run(tmp_path / "a")
    assert "as in --target 85" in refusal(run, "--target", 0.85)
    assert "nothing to plot" in refusal(write_run(tmp_path / "b", []), "--plot", tmp_path / "curves.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(run, "--plot", tmp_path / "curves.png")


def test_the_command_loads_neither_torch_nor_mpi(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "decentsgd.report", write_run(tmp_path / "a")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    imported = {text.rpartition("|")[2].strip() for text in done.stderr.splitlines()}
    assert "84.00" in done.stdout and "json" in imported
    assert not imported & {"torch", "mpi4py.MPI", "matplotlib"}


def write_convex(folder, seed, period, **options):
    """Suboptimality falls tenfold every `period` steps."""
    write_run(folder, [], task="quadratic", seed=seed, steps=40, epochs=None, virtual=8, **options)
    lines = [
        {
            "epoch": t / 100,
            "step": t,
            "suboptimality": 10 ** (-t / period),
            "modelled_s": t / 2,
            "bytes_sent": t,
        }
        for t in range(1, 41)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    (folder / "steps.jsonl").write_text('{"step": 10, "train_loss": 3}\n{"step": 20, "train_loss": 1}\n')
    return folder


def test_seeds_are_joined_with_their_mean_and_spread(report, tmp_path):
    for seed, (fast, slow) in enumerate([(2, 5), (4, 8), (6, 50)]):
        write_convex(tmp_path / f"fast,seed={seed}", seed, fast)
        write_convex(tmp_path / f"slow,seed={seed}", seed, slow, lr=0.01)
    flags = "--target", "suboptimality=1e-5", "--against", "steps,modelled-time"
    fast, slow = report(tmp_path, *flags, "--csv", tmp_path / "t.csv")
    assert (fast["run"], fast["seeds"], fast["steps"]) == ("fast", "3", "40")
    assert (fast["steps to 1e-05"], fast["modelled time to 1e-05"]) == ("20 ± 10", "10.0 s ± 5.00 s")
    assert slow["steps to 1e-05"] == "2 of 3 reached"
    row = next(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (float(row["steps to 1e-05"]), float(row["steps to 1e-05 sd"])) == (20, 10)
    assert len(report(tmp_path, "--each")) == 6
    assert report(tmp_path, "--target", "train_loss=2")[0]["steps to 2"] == "20"

    groups = groups_of([read_run(tmp_path / f"fast,seed={seed}") for seed in range(3)])
    figure = curves.draw(groups, View("suboptimality", False, None, ()), "auto", "run")
    first, second, _ = figure.axes
    assert (first.get_yscale(), second.get_xlabel()) == ("log", "modelled time (s)")
    assert first.lines[0].get_ydata()[11] == pytest.approx((1e-6 + 1e-3 + 1e-2) / 3)
    pyplot().close(figure)


def test_names_stay_text_in_every_export(report, tmp_path):
    runs = [write_run(tmp_path / name) for name in ("=1+1", r"_a$\x$&%")]
    report(*runs, "--csv", tmp_path / "t.csv", "--latex", tmp_path / "t.tex", "--plot", tmp_path / "p.svg")
    assert [row[0] for row in csv.reader((tmp_path / "t.csv").read_text().splitlines())][1] == "'=1+1"
    assert r"\_a\$\textbackslash{}x\$\&\% & " in (tmp_path / "t.tex").read_text()
    assert r"_a$\x$&" in (tmp_path / "p.svg").read_text()


def test_a_table_replaces_only_an_earlier_table(report, refusal, tmp_path):
    run, paper = write_run(tmp_path / "a"), tmp_path / "paper.tex"
    paper.write_text(r"\documentclass{article}")
    for _ in range(2):
        report(run, "--csv", tmp_path / "t.csv", "--latex", tmp_path / "t.tex")
    assert "not a table that report wrote" in refusal(run, "--csv", run / "metrics.jsonl")
    assert "not a table that report wrote" in refusal(run, "--latex", paper)
    assert "a file each" in refusal(run, "--csv", tmp_path / "x", "--latex", tmp_path / "x")


def test_the_folders_of_the_release_open(report):
    folders = sorted((ROOT / "tests/fixtures/release-1").glob("*/finished"))
    last = [json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1]) for folder in folders]
    assert [row["test %"] for row in report(*folders)] == [f"{line['test_acc']:.2f}" for line in last] != []


def test_a_metric_or_an_axis_that_no_run_has(refusal, tmp_path):
    run = write_run(tmp_path / "a")
    assert "no run has logged bleu; they have epoch" in refusal(run, "--metric", "bleu")
    assert "modelled time" in refusal(run, "--against", "modelled-time")


def test_best_keeps_each_methods_best_setting_by_the_mean_of_its_finished_seeds(tmp_path, report, refusal):
    for name, accuracies, options in [
        ("lucky-seed0", (70, 80, 90), {"lr": 0.3, "seed": 0}),
        ("lucky-seed1", (70, 75, 76), {"lr": 0.3, "seed": 1}),
        ("steady-seed0", (60, 80, 85), {"seed": 0}),
        ("steady-seed1", (60, 80, 84), {"seed": 1}),
        ("diverged", (95,), {"lr": 1}),
        ("unstarted", (), {"lr": 2}),
        ("thrifty", (50, 60, 70), {"budget": 0.1, "algorithm_option": {"gamma": 0.1}}),
        ("thrifty-fast", (69, 69, 69), {"budget": 0.1, "algorithm_option": {"gamma": 0.5}}),
    ]:
        write_run(tmp_path / name, accuracies, **options)

    def kept(*flags):
        return [row["run"] for row in report(tmp_path, "--best", *flags)]

    assert kept() == ["steady", "thrifty"]
    assert kept("--tuned", "budget") == ["steady"]
    assert kept("--target", "65") == ["lucky", "thrifty-fast"]
    assert "no run has an option period" in refusal(tmp_path, "--best", "--tuned", "period")
    assert "without --best" in refusal(tmp_path, "--tuned", "budget")
    assert "a best seed is luck" in refusal(tmp_path, "--best", "--each")


@pytest.mark.parametrize("name", ["times.png", "times.svg", "times.pdf"])
def test_a_picture_replaces_an_earlier_one_and_no_other_file(tmp_path, report, refusal, name):
    run, path = write_run(tmp_path / "run"), tmp_path / name
    assert "has no ranks.jsonl" in refusal(run, "--time", path)
    (run / "ranks.jsonl").write_text('{"rank": 0, "compute_s": 2, "encoding_s": 1, "waiting_s": 1}\n')
    report(run, "--time", path)
    report(run, "--time", path)
    path.write_bytes(paper := b"%PDF-1.5\n/PTEX.InfoDict << /Creator (Matplotlib v3.9) >>")
    assert all("is not a plot" in refusal(run, flag, path) for flag in ("--plot", "--time"))
    assert path.read_bytes() == paper
