"""What a released version stored must open in every later one. Resuming it is tested on real ranks."""

import json
import subprocess
import sys

from launching import ROOT


def test_report_reads_a_run_folder_of_format_1():
    folder = ROOT / "tests/fixtures/run-v1"
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    table = subprocess.check_output(
        [sys.executable, "-m", "decentsgd.report", folder], text=True, timeout=120
    )
    assert "MATCHA" in table and f"{last['test_acc']:.2f}" in table
