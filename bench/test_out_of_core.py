"""Memory maps and Dask arrays, on Dask's default scheduler."""

import resource
import threading

import dask.array as da
import numpy as np
import pytest

import fastapprox as fa
from bench import harness, problems, reference, report

COLUMNS = 100


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    """Raw float64 rows on disk, and their labels."""
    path = tmp_path_factory.mktemp("bench") / "X.bin"
    rng = np.random.default_rng(0)
    w, y = rng.normal(0, 1.5 * COLUMNS**-0.5, COLUMNS), []
    with path.open("wb") as file:
        for _ in range(15):
            X = problems.columns(100_000, COLUMNS, rng)
            X.tofile(file)
            y.append(problems.labels(X @ w - 0.5, rng))
    yield path, np.concatenate(y), w
    path.unlink()


def read_block(path, block_info):
    (start, stop), _ = block_info[None]["array-location"]
    block = np.fromfile(path, count=(stop - start) * COLUMNS, offset=8 * start * COLUMNS)
    return block.reshape(-1, COLUMNS)


def prepare_file_fit(path, y, storage, allowance):
    def fit(n):
        X = np.memmap(path, float, "r", shape=(n, COLUMNS))
        if storage == "Dask":
            chunks = da.core.normalize_chunks((20_000, -1), X.shape)
            X = da.map_blocks(read_block, path, chunks=chunks, meta=np.empty((0, 0)))
        return fa.laplace(problems.Problem(X, y[:n]).model())

    def watched():
        # The peak of resident memory would count the file's pages, which the system can drop.
        seen, done = [], threading.Event()

        def watch():
            while not done.wait(0.005):
                seen.append(harness.memory("RssAnon"))

        threading.Thread(target=watch, daemon=True).start()
        post = fit(len(y))
        done.set()
        return post.mean, post.sd, max(seen)

    fit(100_000)  # loads the kernels and reserves the threads' stacks and buffers
    resource.setrlimit(resource.RLIMIT_DATA, (harness.memory("VmData") + allowance,) * 2)
    return watched


@pytest.mark.linux
@pytest.mark.full
@pytest.mark.parametrize("storage", ["memmap", "Dask"])
def test_larger_than_memory(trial, big_file, storage):
    path, y, truth = big_file
    size = path.stat().st_size
    with harness.new_process(prepare_file_fit, path, y, storage, size // 3) as fit:
        timing = trial.time(fit, once=True)
    (mean, sd, peak), _, _ = timing.result
    assert np.abs((mean[1:] - truth) / sd[1:]).max() < 5
    cells = {
        "Storage": storage,
        "File": f"{len(y):,} × {COLUMNS}, {size / 1e6:,.0f} MB",
        "The fit may allocate": f"{size / 3e6:,.0f} MB",
        "Peak of the whole process": f"{peak / 1e6:,.0f} MB",
        "Laplace takes": report.duration(timing.seconds),
    }
    trial.row("larger-than-memory", cells, peak=peak)


def test_passes(trial):
    problem, reads = problems.dense(trial.size(500_000), 20), []

    def count(block):
        reads.append(len(block))
        return block

    X = da.from_array(problem.X, (len(problem.y) // 10, -1), name=False)
    counted = problems.Problem(X.map_blocks(count, meta=np.empty((0, 0))), problem.y)

    def passes(name, function, *args, **options):
        reads.clear()
        result = function(*args, **options)
        cells = {"Call": f"`{name}`", f"Passes over {problem.shape}": f"{sum(reads) / len(X):.3g}"}
        trial.row("passes", cells)
        return result

    def each_method():
        model = passes("Logistic", counted.model, intercept_prior=None)
        post = [passes(name, getattr(fa, name), model) for name in ("laplace", "vi", "ep")][-1]
        passes("elbo", fa.elbo, model, post, draws=100)
        passes("check", fa.check, model, post, draws=1000)
        passes("loo", fa.loo, model, post)

    trial.time(each_method, once=True)


def persisted(problem):
    chunks = len(problem.y) // 8
    X = da.from_array(problem.X, (chunks, -1), name=False)
    return problems.Problem(X.persist(), da.from_array(problem.y, chunks, name=False).persist())


@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
def test_dask_against_memory(trial, method):
    # Fewer rows for the slower methods, which only makes Dask's fixed costs count for more.
    n = trial.size(1_000_000 if method == "laplace" else 300_000, 100_000)
    problem, approximate = problems.dense(n, COLUMNS), getattr(fa, method)
    blocks = persisted(problem)
    ours = trial.time(lambda: approximate(blocks.model()))
    local = harness.measure(lambda: approximate(problem.model()))
    assert np.abs((ours.result.mean - local.result.mean) / local.result.sd).max() < 2e-3
    what = f"`{method}` on {problem.shape}: persisted Dask over in memory"
    trial.ratio(what, ours, local, at_most=2, table="dask")


@pytest.mark.full
def test_dask_glm(trial):
    from bench.peers import dask_glm_solvers  # here, to keep it out of the memory measured above

    problem = problems.dense(1_000_000, 50)
    blocks = persisted(problem)
    ours = trial.time(lambda: fa.laplace(blocks.model()))
    exact = reference.laplace(problem, ours.result.mean)
    ours.error = exact.error(ours.result.mean)
    assert max(ours.error, exact.sd_error(ours.result.sd)) <= harness.ACCURACY
    peer = None
    if trial.peers:
        peer = harness.fastest(dask_glm_solvers.solvers(blocks.X, blocks.y), exact.error)
    trial.versus(f"Laplace on Dask, {problem.shape}", ours, peer, 5, table="dask-glm")
