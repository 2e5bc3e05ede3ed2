"""`index.html`: one file, with no script and nothing to fetch."""

import base64
import html
import re

from voltrl.report.tables import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1e21; background: white; }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5d8dc }
p, li { overflow-wrap: anywhere }
img { width: 100%; max-width: 44rem; display: block; margin: 1rem 0 }
img.wide { max-width: none; min-width: 52rem }
.table, .figure { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e4e6e9; text-align: left }
th { vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
tr > :first-child { position: sticky; left: 0; background: white; max-width: 40vw; overflow-wrap: break-word }
ul { background: #fff6dd; padding: .7rem 1rem .7rem 2rem; border-radius: 4px }
"""
_WIDE_PIXELS = 1100


def page(summary: str, notes: list[str], tables: dict[str, Table], files: dict[str, bytes]) -> str:
    body = [f"<h1>voltrl report</h1><p>{html.escape(summary)}</p>"]
    if notes:
        body.append(f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in notes)}</ul>")
    for title, parts in _sections(tables, files).items():
        body += [f"<h2>{html.escape(title)}</h2>", *(_element(part, title) for part in parts)]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>voltrl report</title><style>{_STYLE}</style>"
    return "\n".join(['<!doctype html><html lang="en">', f"<head>{head}</head><body>", *body, "</body></html>\n"])


def _sections(tables: dict[str, Table], files: dict[str, bytes]) -> dict[str, list[str | Table | bytes]]:
    """A section has paragraphs, tables and PNG images."""

    def images(kind: str) -> list[bytes]:
        return [content for name, content in files.items() if re.fullmatch(f"figures/{kind}.*png", name)]

    band = "The mean over seeds, with its 95% bootstrap interval. Evaluations are joined by lines, and not smoothed."
    sections: dict[str, list[str | Table | bytes]] = {
        "Scores": [tables["scores"]],
        "Results": [tables["results"], tables["baselines"]] if tables["baselines"].rows else [tables["results"]],
        "Learning curves": [band, *images("curves")],
        "Interquartile mean": [tables["aggregates"], *images("iqm")],
        "Performance profiles": ["The share of runs above each threshold, with its 95% interval.", *images("profile")],
        "Probability of improvement": [tables["improvement"], *images("improvement")],
        "Runs": [tables["runs"]],
    }
    return {
        title: parts for title, parts in sections.items() if len(parts) > 1 or title in ("Scores", "Results", "Runs")
    }


def _element(part: str | Table | bytes, title: str) -> str:
    if isinstance(part, bytes):
        kind = ' class="wide"' if int.from_bytes(part[16:20]) > _WIDE_PIXELS else ""
        source = f"data:image/png;base64,{base64.b64encode(part).decode()}"
        return f'<div class=figure><img{kind} alt="{html.escape(title)}" src="{source}"></div>'
    return part.html() if isinstance(part, Table) else f"<p>{html.escape(part)}</p>"
