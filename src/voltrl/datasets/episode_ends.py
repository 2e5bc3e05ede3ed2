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
    episodes = _drop_autoreset_finals(converted, sources, findings)
    causes = np.where(causes == SEAMLESS, MARKED, causes)
    too_long = np.zeros(len(origins), bool)
    for origin, (source, found) in enumerate(zip(sources, findings, strict=True)):
        own = origins == origin
        if _may_lack_ends(source, causes[own], episodes.known_finals[own], limit, found) or reading.episode_length:
            too_long[own] = limit is not None and episodes.lengths[own] > limit
            if too_long[own].any():
                found.notes.append(f"Where no end is marked, an episode is cut at the time limit of {limit} steps.")
        elif source.end_flags != "exact" and limit is not None and (count := (episodes.lengths[own] > limit).sum()):
            found.notes.append(
                f"{count:,} episodes outlast the time limit of {limit} steps. data.episode_length cuts them."
            )
    if limit is not None and too_long.any():
        episodes, parents, is_last = _cut(episodes, too_long, limit)
        origins, causes = origins[parents], np.where(is_last, causes[parents], END_OF_FILE)
    terminated = episodes.terminated.copy()
    for origin, (source, found) in enumerate(zip(sources, findings, strict=True)):
        own = origins == origin
        if reading.terminals == "truncate":
            terminated[own] = False
        elif reading.terminals is None and source.end_flags == "none":
            terminated[own] = _infer_terminals(episodes.lengths[own], causes[own], limit, found)
        elif reading.terminals is None and source.end_flags != "exact":
            terminated[own] = _correct_terminals(source, episodes.lengths[own], terminated[own], limit, found)
        elif reading.terminals == "terminate" and source.end_flags == "none":
            terminated[own] = causes[own] == MARKED
    if _ends_in_blank_rows(episodes):
        findings[-1].questions.append(
            "The last rows are all zeros, as in a buffer that was not full. Save only the filled rows. If they are "
            "real steps, set data.strict=false."
        )
    if reading.terminals == "truncate":
        episodes = episodes.changed("", terminals=None)
    return episodes.changed("", terminated=terminated), findings


def _ends_in_blank_rows(episodes: Episodes) -> bool:
    """A single number, such as a cell of a grid, may well be 0 twice."""
    rows = [array for _, array in leaves(episodes.take(PER_STEP, slice(-2, None)))]
    return episodes.lengths[-1] > 1 and sum(array[0].size for array in rows) > 3 and not any(map(np.any, rows))


def _drop_autoreset_finals(converted: Converted, sources: Sequence[Source], findings: list[Findings]) -> Episodes:
    """Mark final observations as unknown if the environment seems to have reset automatically.

    Such an environment reports the next episode's first observation in place of the final one.
    """
    episodes, origins, causes = converted
    known = episodes.known_finals.copy()
    for origin, (source, found) in enumerate(zip(sources, findings, strict=True)):
        own = origins == origin
        seamless = own & (causes == SEAMLESS)
        if source.end_flags != "exact" and seamless.sum() > 1 and not (causes[own][:-1] == MARKED).any():
            known[seamless | (own & (causes == MARKED))] = False
            found.notes.append(
                "Each episode starts from the final observation of the one before, as when an environment resets by "
                "itself. So final observations are not used. If a reset is logged as a step, remove those rows."
            )
    return episodes if (known == episodes.known_finals).all() else episodes.changed("", has_final=known)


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
    elif not source.marks_every_end and limit is None:
        found.notes.append("The file has no timeouts and no time limit is known, so none is applied.")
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


def _correct_terminals(
    source: Source, lengths: np.ndarray, terminated: np.ndarray, limit: int | None, found: Findings
) -> np.ndarray:
    """Return `terminated` without the episodes that were flagged terminal only because they reached the time limit."""
    single_steps = int((terminated & (lengths == 1)).sum())
    if 2 * (~terminated & (lengths == 1)).sum() > len(lengths) > 2:
        found.notes.append(
            "Most episodes are one step, cut short. The rows may be shuffled, or of several environments."
        )
    if len(lengths) < 2 * single_steps < 2 * terminated.sum():
        found.questions.append(
            f"{single_steps:,} episodes are a single terminal step. If the recording goes on after a terminal, set "
            "data.terminals=continue, and otherwise data.terminals=terminate."
        )
    longest = lengths == (limit if limit in lengths else lengths.max())
    if not terminated.any():
        return terminated
    if terminated[longest].all() and limit in lengths:
        found.notes.append(
            f"{longest.sum():,} episodes are flagged terminal at the time limit of {limit} steps, and are read as cut "
            "short. data.terminals=terminate keeps them as terminations."
        )
        return terminated & ~longest
    is_tie = terminated[longest].all() and longest.sum() > 1 and lengths.max() > 1
    if is_tie and (limit is None or longest.all()):
        (found.questions if limit is None and source.end_flags == "one" else found.notes).append(
            f"The {longest.sum():,} longest episodes are all flagged terminal after {lengths.max():,} steps, which may "
            f"be a time limit. {_SET_LIMIT}. If the task really ends there, set data.terminals=terminate."
        )
    elif source.end_flags == "one":
        found.notes.append("The file has one flag for an episode's end, and each is read as a true termination.")
    return terminated


def _infer_terminals(lengths: np.ndarray, causes: np.ndarray, limit: int | None, found: Findings) -> np.ndarray:
    """Return which episodes terminated, for a file that has no termination flag."""
    early = (causes == MARKED) & (lengths < (limit or lengths.max()))
    if not early.any() or (len(np.unique(lengths[causes == MARKED])) == 1 and lengths[early][0] == lengths.max()):
        found.notes.append("The file does not flag terminations, and every episode is read as cut short.")
        return np.zeros_like(early)
    otherwise = "data.terminals=truncate reads every end as a time limit."
    if limit is None:
        found.questions.append(
            f"The file does not flag terminations, and some episodes end early. {_SET_LIMIT}; {otherwise}"
        )
        return np.zeros_like(early)
    found.notes.append(
        f"The file does not flag terminations, so the {early.sum():,} episodes that end before the time limit of "
        f"{limit} steps are read as terminated. {otherwise}"
    )
    return early
