import re

import pytest

from harness import machine, results

# Every kind of work once, beside its peers, in about two minutes on two cores.
_QUICK = (
    r"cpu-(dpe320|dmlp96|position3200|argmax19|rig3|DeformableMLP|enet"
    r"|trans4pass_tiny-64x256|any-resnet18-256x320|help)-b1-"
)


def pytest_addoption(parser):
    parser.addoption("--report", help="a JSON file to which each benchmark is added as it ends")
    parser.addoption("--quick", action="store_true", help="only a subset of about two minutes")
    parser.addoption("--select", default="", help="a regular expression for the benchmarks' ids")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if re.search(_QUICK, item.name)]
    if pattern := config.getoption("--select"):
        ids = {item: item.name.partition("[")[2].removesuffix("]") for item in items}
        items[:] = [item for item in items if re.search(pattern, ids[item])]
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
