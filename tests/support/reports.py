"""Calls the command line in this process."""

import contextlib
import io
import json

from paddle_memsafe.cli import main


def as_json(*args):
    """The JSON output of a command, with its exit status under `status`."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main([*map(str, args), "--json", "-"])
    assert status in (0, 1)
    return {**json.loads(out.getvalue()), "status": status}


def codes(output, severities=("error", "warning")):
    return sorted(finding["code"] for finding in output["findings"] if finding["severity"] in severities)


def only(output, code):
    (finding,) = (finding for finding in output["findings"] if finding["code"] == code)
    return finding


def lines(log_dir, kind):
    records = (json.loads(line) for path in sorted(log_dir.glob("*.jsonl")) for line in path.read_text().splitlines())
    return [record for record in records if record["type"] == kind]
