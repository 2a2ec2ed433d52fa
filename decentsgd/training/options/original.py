"""The flags and log files of the MATCHA and AL-DSGD authors' script. No other module knows them."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decentsgd.errors import InputError
from decentsgd.storage import write_text
from decentsgd.training.methods import gossips
from decentsgd.training.options import values
from decentsgd.training.options.declared import flag
from decentsgd.training.options.resolved import Options

TOPOLOGIES = {"topology": None, "all reduce sync": "allreduce", "ring": "ring-allreduce", "PS": "ps"}
COEFFICIENTS = ("c1", "c2", "p1", "p2")
RENAMED = {"bs": "batch_size", "epoch": "epochs", "numClass": "classes", "randomSeed": "seed"}

# Every working command line of the script has these flags, and any of them selects its defaults.
SIGNATURE = ("datasetRoot", "savePath", "randomSeed")
DEFAULTS = {
    "dataset": "cifar10",
    "model": "res",
    "graph": "graph0",
    "schedule": "fixed",
    "lr": 0.8,
    "batch_size": 64,
    "momentum": 0.0,
    "epochs": 10,
    "weight_decay": 5e-4,
    "lr_schedule": "step",
    "lr_milestones": (100, 150),
}


def _topology(word: str) -> str:
    if word not in TOPOLOGIES:
        names = ", ".join(map(repr, TOPOLOGIES))
        raise ValueError(f"expected one of {names}; to gossip on a graph of that name use --graph {word}")
    return word


def _takes(metavar: str, read: Callable[[str], Any], text: str) -> dict[str, Any]:
    return {"metavar": metavar, "type": read, "help": text}


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


TITLE = "the flags of the MATCHA and AL-DSGD script (--datasetRoot, --savePath or --randomSeed: its defaults)"
FLAGS = {
    "--topology": _takes("NAME", _topology, "topology (gossip), 'all reduce sync', ring (all-reduce) or PS"),
    "--graphid": _takes("N", values.choice(*"012345"), "--graph graphN, with the fixed schedule"),
    "--matcha": _switch("--schedule matcha"),
    "--LLDSGD": _switch("--algorithm leader"),
    "--iteration": _takes("K", values.count, "--leader-every K (default with --LLDSGD: 40)"),
    **{f"--{name}": _takes("X", values.real, f"--algorithm-option {name}=X") for name in COEFFICIENTS},
    "--compress": _switch("--algorithm choco, keeping the top tenth"),
    "--consensus_lr": _takes("G", values.positive, "--algorithm-option gamma=G"),
    "--bs": _takes("N", values.count, "--batch-size"),
    "--epoch -e": _takes("N", values.count, "--epochs"),
    "--warmup": _switch("if the rate is above 0.1, rise from 0.1 over 5 epochs"),
    "--datasetRoot": _takes("DIR", values.text, "--data-root"),
    "--numClass": _takes("N", values.count, "--classes"),
    "--isNonIID": _takes("True|False", values.boolean, "--split major, or iid"),
    "--randomSeed": _takes("N", values.seed, "--seed"),
    "--savePath": _takes("PREFIX", str, "also write that script's log files, to PREFIX{name}_{model}"),
    "--save": _takes("True|False", values.boolean, "False: write none of those files"),
    "--name -n": _takes("NAME", str, "the experiment's name (default: default)"),
    "--description": _takes("TEXT", str, "the second line of ExpDescription"),
    "--p -p": _switch("accepted, without effect"),
    "--sleep": _takes("X", str, "accepted, without effect"),
}

# The script's name for each log, and the key of a rank's record that it holds.
LOGS = {
    "recordtime": "elapsed_s",
    "comptime": "compute_s",
    "commtime": "comm_s",
    "time": "busy_s",
    "losses": "train_loss",
    "tacc": "train_acc",
    "acc": "test_acc",
}


@dataclass(frozen=True)
class LogFiles:
    """The folder that the script's plotting code reads."""

    folder: Path
    stem: str
    description: str

    @property
    def name(self) -> str:
        return str(self.folder / self.stem)

    def refuse_existing(self) -> None:
        if any(self.folder.glob(f"{self.stem}-r*.log")):
            raise InputError(
                f"{self.folder} already holds another run's {self.stem}-r*.log; use another --name or "
                "--savePath, or add --resume and that run's --out"
            )

    def describe(self) -> None:
        """Runs at other rates and budgets share the folder, so their descriptions stay."""
        path = self.folder / "ExpDescription"
        earlier = path.read_text(errors="surrogateescape") if path.exists() else ""
        if self.description not in earlier:
            write_text(path, earlier + self.description)

    def write(self, rank: int, records: Sequence[Mapping[str, float]]) -> None:
        """Replace this rank's seven files with one line for each epoch in `records`."""
        rows = [{**record, "busy_s": record["compute_s"] + record["comm_s"]} for record in records]
        for kind, key in LOGS.items():
            lines = "".join(f"{row[key]:.18e}\n" for row in rows)
            write_text(self.folder / f"{self.stem}-r{rank}-{kind}.log", lines)


class Translation:
    """Parsed flags of both kinds, as options of this project: `given`, `defaults` and `notes` to print.

    The script ignores flags that do not apply, and its users' command lines have them. Where one of this
    project's flags would be refused for having no effect, one of the script's gets a note.
    """

    def __init__(self, parsed: Mapping[str, Any]) -> None:
        names = {names.split()[0].removeprefix("--") for names in FLAGS}
        self._old = {name: value for name, value in parsed.items() if name in names}
        self.given = {name: value for name, value in parsed.items() if name not in names}
        self.defaults: dict[str, Any] = {}
        self.notes: list[str] = []
        self._budget = self.given.get("budget")
        if selecting := [name for name in SIGNATURE if name in self._old]:
            self.defaults.update(DEFAULTS)
            self.notes.append(f"--{selecting[0]} selects the defaults of the original MATCHA script")
        self._translate_algorithm()
        self._translate_graph()
        self._translate_training()

    def _set(self, old: str, name: str, value: Any) -> None:
        if self.given.setdefault(name, value) != value:
            raise InputError(
                f"--{old} means {flag(name)} {value}, which contradicts {flag(name)} {self.given[name]}; "
                "leave one out"
            )

    def _ignore(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if self._old.pop(name, None) is not None:
                self.notes.append(f"--{name} has no effect {reason}")

    def _translate_algorithm(self) -> None:
        old = self._old
        if baseline := TOPOLOGIES[old.get("topology", "topology")]:
            self._set("topology", "algorithm", baseline)
            reason = f"with --topology {old['topology']}"
            self._ignore(["compress", "LLDSGD"], reason)
            if self.given.pop("budget", None) is not None:
                self.notes.append(f"--budget has no effect {reason}, except on the names of the log files")
        elif "topology" in old and not gossips(self.given.get("algorithm")):
            raise InputError(f"--topology topology contradicts --algorithm {self.given['algorithm']}")
        if "compress" in old:
            self._ignore(["LLDSGD"], "with --compress, which wins")
            self._set("compress", "algorithm", "choco")
        elif "LLDSGD" in old:
            self._set("LLDSGD", "algorithm", "leader")
            self.defaults["leader_every"] = 40

        algorithm = self.given.get("algorithm")
        if algorithm != "leader":
            self._ignore(["iteration", *COEFFICIENTS], "without the leader rule (--LLDSGD)")
        if algorithm != "choco":
            self._ignore(["consensus_lr"], "without --compress")
        if "iteration" in old:
            self._set("iteration", "leader_every", old["iteration"])
        for name, key in {"consensus_lr": "gamma", **{name: name for name in COEFFICIENTS}}.items():
            if name in old:
                pairs = self.given.setdefault("algorithm_option", [])
                if dict(pairs).get(key, old[name]) != old[name]:
                    raise InputError(f"--{name} contradicts --algorithm-option {key}; leave one out")
                pairs.append((key, old[name]))

    def _translate_graph(self) -> None:
        old = self._old
        if not gossips(self.given.get("algorithm")):
            self._ignore(["graphid", "matcha"], f"with {self.given['algorithm']}, which does not gossip")
            return
        if "graphid" in old:
            self._set("graphid", "graph", f"graph{old['graphid']}")
            self.defaults["schedule"] = "fixed"
        elif "graph" not in self.given and old.keys() & {"matcha", "LLDSGD", "compress", "topology"}:
            self.defaults.update(graph="graph0", schedule="fixed")
        if "matcha" in old:
            self._set("matcha", "schedule", "matcha")

    def _translate_training(self) -> None:
        old = self._old
        for name, new in {**RENAMED, "datasetRoot": "data_root"}.items():
            if name in old:
                self._set(name, new, old[name])
        if "isNonIID" in old:
            self._set("isNonIID", "split", "major" if old["isNonIID"] else "iid")
        if self.given.get("lr", self.defaults.get("lr", 0)) <= 0.1:
            self._ignore(["warmup"], "at a learning rate of 0.1 or less")
        if "warmup" in old:
            self._set("warmup", "warmup_epochs", 5.0)
            self._set("warmup", "warmup_from", 0.1)
        if "savePath" not in old:
            self._ignore(["name", "description", "save"], "without --savePath")

    def log_files(self, options: Options) -> LogFiles | None:
        old = self._old
        if "savePath" not in old or not old.get("save", True):
            return None
        if options.task != "classification":
            raise InputError(f"--savePath logs accuracies, which --task {options.task} does not have")
        settings = argparse.Namespace(**{**options.record(), **old})
        return LogFiles(
            folder=Path(f"{old['savePath']}{old.get('name', 'default')}_{options.model}"),
            stem=f"dsgd-lr{options.lr}-budget{self._budget}",
            description=f"{settings}\n{old.get('description', '')}\n",
        )
