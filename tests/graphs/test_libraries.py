"""Inductor itself. One function has all that `graphs/rewriting.py` changes, since each library takes 20 seconds."""

import os
import stat
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from voltrl.graphs import backends, function, libraries, private, processor
from voltrl.graphs.function import NO_GRAPH, GraphedFunction
from voltrl.graphs.tape import Tape
from voltrl.system.threads import keeping_thread_count

pytestmark = pytest.mark.skipif(not backends.has_compiler(), reason="needs a C++ compiler")


class Work(torch.nn.Module):
    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.table = torch.nn.Linear(128, 128), torch.nn.Embedding(3, 128)
        self.thin = torch.nn.Sequential(torch.nn.Linear(128, 3), torch.nn.Tanh(), torch.nn.Linear(3, 128))
        self.register_buffer("total", torch.ones(3, 128))

    def forward(self, rows):
        output = self.linear(self.table(rows)) * torch.empty(len(rows), 128).exponential_()
        weights = [self.table.weight, self.linear.weight, *self.thin.parameters()]
        gradients = torch.autograd.grad((output + self.thin(output)).square().mean(), weights)
        self.total.add_(gradients[0] / self.total.norm())
        if dist.is_initialized():
            dist.all_reduce(gradients[1])
            dist.all_reduce(rows.sum())  # unused, but the other ranks wait for it
            dist.all_gather(parts := [torch.empty(3, 128)], gradients[0])
            return *gradients, *parts
        return gradients


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


@pytest.fixture
def two_threads():
    with keeping_thread_count():
        torch.set_num_threads(2)
        yield


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("own_cache", "two_threads", "one_rank")
def test_a_library_agrees_with_eager_code_repeats_its_bits_and_is_built_once(monkeypatch, capsys):
    monkeypatch.setattr(processor, "prefers_onednn", lambda: True)
    rows = torch.arange(4096) % 3  # each thread adds to the same three rows of the table's gradient

    def results(is_compiled):
        work = Work()
        call = GraphedFunction(work.forward, "work", work, "inductor") if is_compiled else work
        return [call(rows) for _ in range(10)], work.total, torch.rand(1)

    first = results(True)
    torch.testing.assert_close(first, results(False), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first, results(True), rtol=0, atol=0)
    assert capsys.readouterr().out.count("Compiling work") == 1
    (library,) = libraries.cache_folder().glob("*/graph.so")
    assert b"linear_pointwise" in library.read_bytes()

    # A collective that the library began itself would hold the GIL, and could deadlock with Gloo's threads.
    work, sent = Work(), []
    call = GraphedFunction(work.forward, "work", work, "inductor")
    call(rows)
    group, all_reduce, all_gather = dist.ProcessGroup, dist.ProcessGroup.allreduce, dist.ProcessGroup.allgather
    monkeypatch.setattr(group, "allreduce", lambda *args: sent.append(args[1][0].shape) or all_reduce(*args))
    monkeypatch.setattr(group, "allgather", lambda *args: sent.append(args[2][0].shape) or all_gather(*args))
    call(rows)
    assert sent == [(128, 128), (), (1, 3, 128)]


@pytest.mark.usefixtures("own_cache")
def test_a_compiler_that_fails_leaves_the_call_to_eager_code(monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "false")
    work = Work()
    assert GraphedFunction(work.forward, "failing", work, "inductor")(torch.arange(3)) is NO_GRAPH
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith("failing runs eagerly")
    assert os.path.exists(line.split()[-2])
    assert work.total.eq(1).all()


@pytest.mark.usefixtures("own_cache")
def test_a_job_that_waits_for_another_s_library_says_so_and_builds_nothing(monkeypatch, capsys):
    @contextmanager
    def held_by_another_job(lock):
        assert "Compiling work" in capsys.readouterr().out
        lock.with_suffix("").mkdir()
        (lock.with_suffix("") / "graph.so").write_text("theirs")
        libraries._seal_of(lock.with_suffix("")).touch()
        yield

    monkeypatch.setattr(libraries, "FileLock", held_by_another_job)
    assert (libraries.library_for(Tape(), "work") / "graph.so").read_text() == "theirs"


@pytest.fixture
def builds(monkeypatch):
    """The folders in which a stand-in for the compiler has left a library."""
    folders = []
    monkeypatch.setattr(libraries, "_build_apart", lambda order, _: folders.append(order[3]) or write(order[3]))

    def write(folder):
        (folder / "graph.so").write_text("a whole library")

    return folders


@pytest.mark.parametrize("is_set_by_torch", [False, True])
def test_the_cache_is_private_and_inductor_uses_it_too(is_set_by_torch, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", private.default_cache() if is_set_by_torch else "")
    root = tmp_path / "voltrl" / "compiled"
    assert libraries.cache_folder() == libraries.cache_folder() == root / "voltrl"
    assert (os.environ["TORCHINDUCTOR_CACHE_DIR"], stat.S_IMODE(root.stat().st_mode)) == (str(root), 0o700)


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(("folder", "mode"), [(".", 0o1777), ("voltrl", 0o770), (".", None)])
def test_a_cache_that_others_can_write_to_is_not_used(folder, mode, builds, tmp_path, monkeypatch, capsys):
    (tmp_path / "voltrl").mkdir(0o700)
    (tmp_path / folder).chmod(mode) if mode else monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    work = Work()
    assert GraphedFunction(work.forward, "work", work, "inductor")(torch.arange(3)) is NO_GRAPH
    assert "which others can write to. Set TORCHINDUCTOR_CACHE_DIR" in capsys.readouterr().out
    assert not builds


@pytest.mark.usefixtures("own_cache")
def test_a_truncated_library_is_built_again(builds):
    library = libraries.library_for(Tape(), "work") / "graph.so"
    libraries.library_for(Tape(), "work")
    library.write_text("a who")
    libraries.library_for(Tape(), "work")
    assert (len(builds), library.read_text()) == (2, "a whole library")


@pytest.mark.usefixtures("own_cache")
def test_a_read_only_cache_gives_what_it_has_and_otherwise_leaves_the_call_to_eager_code(builds, monkeypatch, capsys):
    def read_only(_):
        raise OSError(30, "Read-only file system")

    folder, work = libraries.library_for(Tape(), "work"), Work()
    monkeypatch.setattr(libraries, "FileLock", read_only)
    assert libraries.library_for(Tape(), "work") == folder
    assert GraphedFunction(work.forward, "work", work, "inductor")(torch.arange(3)) is NO_GRAPH
    assert "work runs eagerly, because it cannot write to" in capsys.readouterr().out


def test_a_graph_that_disagrees_with_eager_code_is_not_used(monkeypatch, capsys):
    def build(tape, *_):
        run = backends.build(tape, "eager", "work")
        return lambda inputs: [1.2 * output for output in run(inputs)]

    monkeypatch.setattr(function, "build", build)
    work = Work()
    call = GraphedFunction(work.forward, "work", work, "inductor")
    assert [call(torch.arange(3)) for _ in range(2)] == [NO_GRAPH] * 2
    assert capsys.readouterr().out == "work runs eagerly, because it gives other results as a graph.\n"
    assert work.total.eq(1).all()


@pytest.mark.usefixtures("own_cache")
def test_an_error_at_run_time_is_raised_and_nothing_runs_twice(capsys):
    """This backend stands in for the GPU's, which also goes through Dynamo."""
    runs = []

    def backend(module, _):
        def run(*inputs):
            runs.append(module(*inputs))
            if len(runs) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return runs[-1]

        return run

    torch._dynamo.register_backend(backend, "short_of_memory")
    work = Work()
    call = GraphedFunction(lambda x: work.total.add_(x).sum(), "work", work, "short_of_memory")
    call(torch.ones(()))  # the comparison with eager code is undone
    with pytest.raises(torch.OutOfMemoryError):
        call(torch.ones(()))
    assert work.total.eq(3).all()
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Compiling work")


@pytest.mark.parametrize(
    ("vendor", "flags", "expected"),
    [("AuthenticAMD", "avx2 avx512f", True), ("AuthenticAMD", "avx2", False), ("GenuineIntel", "avx512f", False)],
)
def test_onednn_is_chosen_by_the_processor_s_identity(monkeypatch, vendor, flags, expected):
    monkeypatch.setattr(processor, "identity", lambda: {"vendor_id": vendor, "flags": flags})
    assert processor.prefers_onednn() == expected
