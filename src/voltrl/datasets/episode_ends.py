"""This module decides where episodes end, and whether they terminated, when a file is silent or ambiguous about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from voltrl.datasets.conversion import Converted
from voltrl.datasets.episodes import PER_STEP, Episodes
from voltrl.datasets.formats.source import END_OF_FILE, JUMP, MARKED, SEAMLESS, Source
from voltrl.datasets.settings import Reading
from voltrl.system.tree import leaves, map_tree

_SET_LIMIT = "Set env.id, or the time limit with data.episode_length=N"


@dataclass
class Findings:
    """The assumptions that were made about one source, and the questions that remain open."""

    notes: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)


def resolve_episode_ends(
    converted: Converted, sources: Sequence[Source], reading: Reading, time_limit: int | None
) -> tuple[Episodes, list[Findings]]:
    """Cut episodes at the time limit where needed, and decide which episodes terminated.

    `time_limit` is the environment's. The user's `episode_length` overrides it.
    """
    episodes, origins, causes = converted
    limit, findings = reading.episode_length or time_limit, [Findings() for _ in sources]
    known, too_long = episodes.known_finals.copy(), np.zeros(len(origins), bool)
    for origin, (source, found) in enumerate(zip(sources, findings, strict=True)):
        own = origins == origin
        known[own] &= ~_overwritten_finals(source, causes[own], found)
        may_lack_ends = _may_lack_ends(source, causes[own], known[own], limit, found)
        if limit is not None and (may_lack_ends or reading.episode_length):
            too_long[own] = episodes.lengths[own] > limit
        if too_long[own].any():
            found.notes.append(f"Where no end is marked, an episode is cut at the time limit of {limit} steps.")
    if (known != episodes.known_finals).any():
        episodes = episodes.changed("", has_final=known)
    marked = np.isin(causes, (MARKED, SEAMLESS))
    if limit is not None and too_long.any():
        episodes, parents, is_last = _cut(episodes, too_long, limit)
        origins, marked = origins[parents], marked[parents] & is_last
    terminated = episodes.terminated.copy()
    for origin, (source, found) in enumerate(zip(sources, findings, strict=True)):
        own = origins == origin
        flagged = marked[own] if source.end_flags == "none" else terminated[own]
        if reading.terminals is None and source.end_flags != "exact":
            terminated[own] = _without_time_limits(source, episodes.lengths[own], flagged, limit, found)
        elif reading.terminals in ("terminate", "truncate"):
            terminated[own] = flagged & (reading.terminals == "terminate")
    if _ends_in_blank_rows(episodes):
        findings[-1].questions.append(
            "The last rows are all zeros, as in a buffer that was not full. Save only the filled rows. If they are "
            "real steps, set data.strict=false."
        )
    if reading.terminals == "truncate":
        episodes = episodes.changed("", terminals=None)
    return episodes.changed("", terminated=terminated, origins=origins), findings


def _ends_in_blank_rows(episodes: Episodes) -> bool:
    """A single number, such as a cell of a grid, may well be 0 twice."""
    rows = [array for _, array in leaves(episodes.take(PER_STEP, slice(-2, None)))]
    return episodes.lengths[-1] > 1 and sum(array[0].size for array in rows) > 3 and not any(map(np.any, rows))


def _overwritten_finals(source: Source, causes: np.ndarray, found: Findings) -> np.ndarray:
    """An environment that resets by itself reports the next episode's first observation in place of the final one."""
    if source.end_flags == "exact" or (causes == SEAMLESS).sum() < 2 or MARKED in causes[:-1]:
        return np.zeros(len(causes), bool)
    found.notes.append(
        "Each episode starts from the final observation of the one before, as when an environment resets by "
        "itself. So final observations are not used. If a reset is logged as a step, remove those rows."
    )
    return np.isin(causes, (MARKED, SEAMLESS))


def _may_lack_ends(source: Source, causes: np.ndarray, finals: np.ndarray, limit: int | None, found: Findings) -> bool:
    """Return whether what was read as one episode may really be several."""
    if jumps := int((causes == JUMP).sum()):
        found.notes.append(
            f"{jumps:,} unflagged rows are not followed by their next observation. Episodes are cut there."
        )
    is_unmarked = (causes == END_OF_FILE).all() and not finals.all()
    if is_unmarked and len(causes) > 1:
        found.notes.append("No row ends an episode, so each file is read as one.")
    elif is_unmarked and limit is None:
        is_declared = source.format == "d4rl" and source.marks_every_end
        (found.notes if is_declared else found.questions).append(
            f"No row ends an episode, so all the steps would be one. {_SET_LIMIT}."
        )
    return is_unmarked or not source.marks_every_end


def _cut(episodes: Episodes, too_long: np.ndarray, limit: int) -> tuple[Episodes, np.ndarray, np.ndarray]:
    """Cut the `too_long` episodes into pieces of at most `limit` steps.

    Also return the index of the episode that each piece comes from, and whether the piece is that episode's last.
    """
    pieces = np.where(too_long, -(-episodes.lengths // limit), 1)
    parents = np.repeat(np.arange(len(pieces)), pieces)
    position = np.arange(len(parents)) - (np.cumsum(pieces) - pieces)[parents]
    is_last = position == pieces[parents] - 1
    lengths = np.where(is_last, episodes.lengths[parents] - position * limit, limit)
    last_steps = np.cumsum(lengths) - 1
    values = episodes.take(("final_observations", "has_final", "tasks"), parents)
    terminated = episodes.terminated[parents] & is_last
    if episodes.terminals is not None:
        terminated |= episodes.terminals[last_steps]

    def fill(final: np.ndarray, observations: np.ndarray) -> None:
        """Use the next row only if the file stored next observations. In other files, that row may follow a reset."""
        final[~is_last] = observations[(last_steps + episodes.known_finals[parents])[~is_last]]

    if episodes.final_observations is not None:
        map_tree(fill, values["final_observations"], episodes.observations)
    change = f"cut at {limit} into {len(lengths)}"
    return episodes.changed(change, lengths=lengths, terminated=terminated, **values), parents, is_last


def _without_time_limits(
    source: Source, lengths: np.ndarray, flagged: np.ndarray, limit: int | None, found: Findings
) -> np.ndarray:
    """Return which of the `flagged` ends are terminations. In a file without such a flag, every marked end may be."""
    choose = "data.terminals=terminate reads these ends as terminations, and data.terminals=truncate as cut short."
    longest = lengths == (limit if limit in lengths else lengths.max())
    if source.end_flags == "none":
        early = flagged & (lengths < (limit or lengths.max()))
        if (lengths[flagged] == lengths.max()).all() or not early.any():
            found.notes.append("The file does not flag terminations, and every episode is read as cut short.")
        elif limit is None:
            found.questions.append(f"No flag marks terminations, and some episodes end early. {_SET_LIMIT}. {choose}")
        else:
            found.notes.append(f"The {early.sum():,} episodes that end before the time limit are read as terminated.")
            return early
        return np.zeros_like(early)
    if len(lengths) < 2 * (single_steps := (flagged & (lengths == 1)).sum()) < 2 * flagged.sum():
        found.questions.append(
            f"{single_steps:,} episodes are a single terminal step. If the recording goes on after a terminal, set "
            "data.terminals=continue, and otherwise data.terminals=terminate."
        )
    if flagged[longest].all() and limit in lengths:
        found.notes.append(
            f"{longest.sum():,} episodes are flagged terminal at the time limit of {limit} steps, and are read as cut "
            "short. data.terminals=terminate keeps them as terminations."
        )
        return flagged & ~longest
    is_tie = flagged[longest].all() and longest.sum() > 1 and lengths.max() > 1
    if source.end_flags == "one" and is_tie and (limit is None or longest.all()):
        found.questions.append(
            f"The {longest.sum():,} longest episodes are all flagged terminal after {lengths.max():,} steps, which may "
            f"be a time limit. {_SET_LIMIT}. {choose}"
        )
    return flagged
