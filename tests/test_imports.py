"""import-linter's contract compares siblings, and misses a package that its own module imports."""

import pytest

grimp = pytest.importorskip("grimp")


@pytest.mark.parametrize("package", ["pano_kernels", "pano_models"])
def test_no_module_is_in_an_import_cycle(package):
    graph = grimp.build_graph(package, cache_dir=None)
    chains_back = [
        graph.find_shortest_chain(imported, module)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
    ]
    assert [chain for chain in chains_back if chain] == []
