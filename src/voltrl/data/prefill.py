"""`prefill` fills a new replay from a dataset."""

from voltrl.data.buffers.replay import Replay
from voltrl.data.offline import OfflineDataModule
from voltrl.datasets.episodes import CHUNK_BYTES, step_bytes
from voltrl.errors import require
from voltrl.system import distributed
from voltrl.system.console import say


def prefill(replay: Replay, dataset: OfflineDataModule) -> None:
    """Append this rank's shard of the episodes. With fewer episodes than ranks, some ranks hold the same one."""
    episodes, rank, ranks = dataset.episodes, distributed.rank(), distributed.world_size()
    count = len(episodes.lengths)
    firsts = [count * number // ranks for number in range(ranks + 1)]
    shards = [episodes.part(firsts[number], max(firsts[number + 1], firsts[number] + 1)) for number in range(ranks)]
    needed = max(shard.steps + len(shard.lengths) for shard in shards)
    require(
        needed <= replay.capacity,
        f"{dataset.dataset} does not fit the replay.\n"
        f"Set data.capacity={needed * ranks} or more, or keep fewer episodes with data.num_episodes.",
    )
    for part in shards[rank].parts(max(1, CHUNK_BYTES // step_bytes(episodes.observations))):
        rows = part.to_rows(dataset.spec)
        rows.pop("task", None)
        replay.append_episodes(rows)
    say(f"The replay starts with {dataset.summary()}.")
