"""Imports go in one direction. One inside a function counts, and one that is only for types does not."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("stepwell", "stepwell_runtime", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A circle raises an error that names its modules.
    assert order.index("stepwell_runtime.loops.loop") < order.index("stepwell_runtime.runtime")
