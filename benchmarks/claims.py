"""Test each paper's claim: train the method, and a control that lacks the one thing that the paper says matters.

The exit status is 1 if a claim does not hold. `claim_rows.py` has the tasks and the thresholds.
"""

import json
import sys
from pathlib import Path
from typing import Any

from claim_rows import CLAIMS, Figures
from trials import command_line, listed, measure_rows, parse, print_header, print_row


def judged(name: str, seeds: list[int], figures: list[Figures]) -> dict[str, Any]:
    """A claim holds only if it holds for every seed."""
    claim = CLAIMS[name]
    return {
        "name": name,
        "method": [each["method"] for each in figures],
        "control": [each["control"] for each in figures],
        "holds": all(map(claim.holds, figures)),
        "seeds": seeds,
        "unit": claim.unit,
        "rule": claim.rule,
        "details": {key: [each[key] for each in figures] for key in figures[0] if key not in ("method", "control")},
    }


def main(words: list[str] | None = None) -> int:
    parser = command_line(__doc__, "claims")
    parser.add_argument("--json", type=Path, help="is written again after each row")
    options, rows = parse(parser, CLAIMS, words), []
    print_header("Claim", "Unit", "Method", "Control", "Holds", "Details")
    for name, figures in measure_rows(options, lambda name, trial: CLAIMS[name].measure(trial)):
        rows.append(row := judged(name, options.seeds, figures))
        details = "; ".join(f"{key} {listed(values)}" for key, values in row["details"].items())
        verdict = "yes" if row["holds"] else "no"
        print_row(f"`{name}`", row["unit"], listed(row["method"]), listed(row["control"]), verdict, details)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(f"{json.dumps(rows, indent=2)}\n")
    return int(not all(row["holds"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
