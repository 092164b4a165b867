import pytest

from harness import machine, results


def pytest_addoption(parser):
    parser.addoption("--report", help="a JSON file to which each benchmark is added as it ends")


def pytest_collection_modifyitems(items):
    for item in items:
        if "benchmark" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=machine.clock))


@pytest.fixture(scope="session")
def described():
    return set()


@pytest.fixture(autouse=True)
def report(request, benchmark, described):
    yield
    path = request.config.getoption("--report")
    if not (path and benchmark.stats and benchmark.extra_info):
        return
    stats = benchmark.stats.stats
    row = {**benchmark.extra_info, "median": stats.median, "iqr": stats.iqr}
    row = {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in row.items()}
    if row["device"] not in described:
        described.add(row["device"])
        results.update(path, "machine", {row["device"]: machine.describe(row["device"])})
    results.update(path, "benchmarks", {f"{benchmark.group}-{row['who']}": row})
