"""Everything that needs a GPU, on one GPU and without a network: timings, whole jobs and the cuda tests.

Each part is a launch of its own with a time limit, so a failure or a hang hides nothing else. The timings run
first and alone, and the other parts side by side. A part that hangs leaves its stacks in its log.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import harness, reporting
from benchmarks.common.hosts import local_launcher, run_job
from decentsgd.algorithms import RULES
from decentsgd.training.methods import BASELINES

ROOT = Path(__file__).parents[2]
PYTEST = "-m pytest -q -m cuda -p no:cacheprovider --tb=short"
MAIN_JOBS = ["", "--traffic 0.01 --overlap"]
ON_NCCL = [
    "--traffic 0.01 --overlap",
    "--overlap --wire diff4 --average-every 5",
    "--algorithm ddp --backend nccl",
    "--stages 2 --backend nccl",
]
_METHODS = [name for name in (*RULES, *BASELINES) if name != "mix"]
_RARE = ("local-sgd", "diloco", "sparseloco")  # at their usual periods, a short run would never meet
#: Flags of `train`, with the ranks that they need.
MODES = {
    "--compile --traffic 0.01 --overlap": 2,
    "--task language --traffic 0.01 --overlap --optimizer adamw --amp": 2,
    "--amp fp16 --channels-last --accumulate 2 --clip-norm 1 --deterministic --log-every 5": 2,
    "--graph ring --schedule matcha --budget 0.5 --wire diff3 --drift 0.5 --outer-momentum 0.5": 3,
    "--async": 2,
    "--sites 2 --traffic 0.01": 4,
    "--stages 2 --overlap": 4,
    "--virtual 4 --traffic 0.01 --overlap": 1,
    "--task quadratic": 2,
    "--task language --optimizer muon --traffic 0.01": 2,
    **{f"--algorithm {name}{' --algorithm-option period=4' * (name in _RARE)}": 2 for name in _METHODS},
}
#: NCCL takes ranks on one GPU only if each seems to be a host, and then sends through loopback sockets.
AS_HOSTS = "NCCL_HOSTID=$$ NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_NET=Socket NCCL_DEBUG=WARN"
_SIGNS_OF_TROUBLE = re.compile(r"error|Error|FAILED|NCCL WARN|^E  |^  File .*/(decentsgd|tests|benchmarks)/")


@dataclass(frozen=True)
class Part:
    name: str
    arguments: str  # of python
    ranks: int = 1
    seconds: float = 80
    #: The lines of its output to show. It fails without one.
    shows: str = "^done: (?!.*; 0 B sent)"
    on_nccl: bool = False


def training_parts(device: str) -> Iterator[Part]:
    def train(flags: str) -> str:
        return f"-m decentsgd.train {flags} --device {device} --out {{out}}"

    short = " --steps 14"
    for flags in MAIN_JOBS:
        yield Part(f"main job {flags}".strip(), train(flags + short * (device == "cpu")), 8, 120)
    for flags in ON_NCCL if device == "cuda" else ON_NCCL[:1]:
        yield Part(f"nccl {flags}", train(flags + short), 2, on_nccl=True)
    for flags, ranks in MODES.items():
        yield Part(f"train {flags}", train(flags + short), ranks, 120 if "--compile" in flags else 80)
    yield Part("train under torchrun", f"-m torch.distributed.run --nproc-per-node 2 {train(short)}")


def test_parts(device: str) -> Iterator[Part]:
    """A launch for each test function, because a failure on one rank ends its whole launch."""
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
    command = [sys.executable, *PYTEST.split(), "--collect-only", *files]
    collected = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if collected.returncode:
        yield Part("tests: collecting them", shlex.join(command[1:]))
    cases = defaultdict[str, str](str)
    for test, case in re.findall(r"^(tests/\S+?::\w+)(.*)", collected.stdout, re.MULTILINE):
        cases[test] += case
    shows = r"\d+ passed" if device == "cuda" else r"\d+ (passed|skipped)"
    for test, ids in cases.items():
        name, ranks = test.partition("::test_")[2], max(map(int, re.findall(r"(\d+)ranks", ids)), default=0)
        arguments = f"{PYTEST} {test}" + " --with-mpi" * (ranks > 0)
        yield Part(f"tests: {name}", arguments, ranks or 1, 120, shows, on_nccl="nccl" in name + ids)


class Runner:
    """Starts the parts in order, with no more ranks at once than there are cores."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._deadline = options, time.monotonic() + options.timeout
        self._cores, self._pool = threading.Semaphore(options.cores), ThreadPoolExecutor(options.cores)
        self.verdicts: list[tuple[Part, Future[tuple[str, str]]]] = []

    def start(self, parts: Iterable[Part], alone: bool = False) -> None:
        for part in (part for part in parts if harness.wanted(part.name, self._options)):
            cores = self._options.cores if alone else min(part.ranks, self._options.cores)
            for _ in range(cores):
                self._cores.acquire()
            verdict = self._pool.submit(self._run, part)
            verdict.add_done_callback(lambda _, cores=cores: self._cores.release(cores))
            self.verdicts.append((part, verdict))

    def _run(self, part: Part) -> tuple[str, str]:
        """The verdict, and the lines that matter."""
        start = time.monotonic()
        seconds = round(min(part.seconds * self._options.patience, self._deadline - start))
        if seconds < 5:
            return "NOT RUN", ""
        code, output = _launch(part, seconds)
        took, lines = time.monotonic() - start, output.splitlines()
        shown = list(dict.fromkeys(line for line in lines if re.search(part.shows, line)))
        if code == 0 and shown:
            verdict, shown = "ok", shown if part.name.startswith("timings") else shown[-1:]
        else:
            verdict = "TIMED OUT" if took >= seconds else "FAILED"
            signs = list(dict.fromkeys(filter(_SIGNS_OF_TROUBLE.search, lines))) or lines[-10:]
            shown += signs[:10] if took >= seconds else signs[-10:]  # a hang's stack has its last call first
        details = "".join(f"\n    {line.strip()[:200]}" for line in shown)
        heading = f"{verdict} in {took:.0f} s: {part.name}"
        with (self._options.logs / ("passed.log" if verdict == "ok" else "failed.log")).open("a") as log:
            log.write(f"===== {heading}\n{output}\n")
        print(f"{heading}{details}\n", end="", flush=True)
        return verdict, details


def _launch(part: Part, seconds: int) -> tuple[int, str]:
    """Each rank has its own time limit, at which SIGABRT makes Python print the stacks of its threads."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        python = f"{shlex.quote(sys.executable)} {part.arguments.replace('{out}', folder)}"
        limited = f"{AS_HOSTS * part.on_nccl} timeout -s ABRT -k 3 {seconds} {python} 2>&1"
        script = f"ulimit -c 0; cd {shlex.quote(str(ROOT))}; exec env {limited}"
        launcher = local_launcher(part.ranks) if part.ranks > 1 else []
        try:
            done = run_job([*launcher, "sh", "-c", script], seconds + 6, env=variables)
        except subprocess.TimeoutExpired as error:
            return 1, (error.stdout or b"").decode(errors="replace")
        except FileNotFoundError:
            return 1, "error: there is no mpirun; install the `mpich` extra"
    return done.returncode, done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the parts whose name has a TEXT")
    parser.add_argument("--without", metavar="TEXT", help="leave out those whose name has this")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a short rehearsal")
    parser.add_argument("--timeout", type=float, default=450, help="seconds for all parts together (450)")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's time limit (1)")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)), help="ranks at once (all)")
    parser.add_argument("--logs", type=Path, default=reporting.RESULTS / "gpu", help="the folder for logs")
    options = parser.parse_args()
    if min(options.timeout, options.patience, options.cores) <= 0:
        parser.error("--timeout, --patience and --cores must be above 0")
    import torch

    if options.device == "cuda" and not torch.cuda.device_count():
        sys.exit("error: there is no GPU here; --device cpu rehearses this command")
    options.logs.mkdir(parents=True, exist_ok=True)
    for name in ("passed.log", "failed.log"):
        (options.logs / name).write_text("")

    runner, small = Runner(options), " --steps 2 --texts 1" * (options.device == "cpu")
    timing = f"-m benchmarks.speed.gpu_step --device {options.device}{small}"
    runner.start([Part("timings", timing, seconds=120, shows=r"^ *- ")], alone=True)
    if options.device == "cuda" and torch.cuda.device_count() > 1:
        runner.start([Part("timings of two GPUs", "-m benchmarks.speed.gpu_pair", 1, 180, "^[|-] ")], True)
    tests = ThreadPoolExecutor(1).submit(list, test_parts(options.device))
    jobs = list(training_parts(options.device))
    runner.start(part for part in jobs if not part.name.startswith("train"))
    runner.start(tests.result())
    runner.start(part for part in jobs if part.name.startswith("train"))

    results = [(part.name, *verdict.result()) for part, verdict in runner.verdicts]
    if not results:
        sys.exit("error: no part has such a name; they begin with timings, main job, nccl, tests or train")
    bad = [name for name, verdict, _ in results if verdict != "ok"]
    summary = "".join(
        f"{verdict}: {name}{details if name.startswith(('timings', 'main')) else ''}\n"
        for name, verdict, details in results
        if name in bad or name.startswith(("timings", "main"))
    )
    summary += f"{len(results) - len(bad)} of {len(results)} parts passed. The logs are in {options.logs}."
    (options.logs / "summary.txt").write_text(summary + "\n")
    print(f"\n{summary}")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
