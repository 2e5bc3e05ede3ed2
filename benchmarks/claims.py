"""Test each paper's claim: train the method, and a control that lacks the one thing that the paper says matters.

    python benchmarks/claims.py [--seeds 0,1,2] [--json FILE] [--runs DIR] [--jobs N] [NAME ...]

Finished runs are kept and stopped ones resume, so the command can be repeated. After a change to the code, give a new
--runs folder. The exit status is 1 if a claim does not hold. `claim_rows.py` has the tasks and the thresholds.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.claim_rows import CLAIMS
from benchmarks.claim_trials import Figures, Trial, TrialError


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


def table_row(row: dict[str, Any]) -> str:
    def shown(values: list[float]) -> str:
        return ", ".join(f"{value:.{0 if abs(value) >= 10 else 2}f}" for value in values)

    details = "; ".join(f"{key} {shown(values)}" for key, values in row["details"].items())
    cells = [f"`{row['name']}`", row["unit"], shown(row["method"]), shown(row["control"])]
    return f"| {' | '.join(cells)} | {'yes' if row['holds'] else 'no'} | {details} |"


def seed_list(text: str) -> list[int]:
    seeds = [int(word) for word in text.split(",")]
    if len(set(seeds)) < len(seeds):
        raise argparse.ArgumentTypeError(f"{text} repeats a seed")
    return seeds


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CLAIMS)}; by default all")
    parser.add_argument("--seeds", type=seed_list, default=[0, 1, 2], help="such as 0,1,2")
    parser.add_argument("--json", type=Path, help="is written again after each row")
    parser.add_argument("--runs", type=Path, default=Path("runs/claims"))
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, with one thread each")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in CLAIMS]:
        parser.error(f"there is no claim {', '.join(unknown)}. Choose from {', '.join(CLAIMS)}.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    rows, failed, pool = [], [], ThreadPoolExecutor(options.jobs)
    try:
        trials = {
            name: [pool.submit(CLAIMS[name].measure, Trial(options.runs / name, seed)) for seed in options.seeds]
            for name in dict.fromkeys(options.names or CLAIMS)
        }
        print("| Claim | Unit | Method | Control | Holds | Details |\n|---|---|---|---|---|---|", flush=True)
        for name, jobs in trials.items():
            try:
                rows.append(judged(name, options.seeds, [job.result() for job in jobs]))
            except TrialError as error:
                failed.append(name)
                print(f"{name} was not measured. {error}", file=sys.stderr, flush=True)
                continue
            print(table_row(rows[-1]), flush=True)
            if options.json:
                options.json.parent.mkdir(parents=True, exist_ok=True)
                options.json.write_text(f"{json.dumps(rows, indent=2)}\n")
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further run starts
    return 2 if failed else int(not all(row["holds"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
