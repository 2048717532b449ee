"""No module of the package is in an import cycle."""

import grimp


def test_no_module_is_in_an_import_cycle():
    # The graph includes imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("neuroevo", exclude_type_checking_imports=False, cache_dir=None)
    assert graph.direct_import_exists(importer="neuroevo", imported="neuroevo.api")  # Under TYPE_CHECKING.
    assert graph.direct_import_exists(importer="neuroevo.pipeline.launch", imported="neuroevo.pipeline.runner")
    cycles = [
        " -> ".join((module, *chain))
        for module in sorted(graph.modules)
        for imported in sorted(graph.find_modules_directly_imported_by(module))
        if (chain := graph.find_shortest_chain(imported, module))
    ]
    assert not cycles, "\n".join(cycles)
