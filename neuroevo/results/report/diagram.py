"""A network's layers as a directed graph, which the report draws."""

from neuroevo.core.records import CompletedTrial
from neuroevo.results.views import Diagram, ResultView

_MAX_NODE_COUNT = 80


def build_diagram(view: ResultView, completed: CompletedTrial) -> Diagram:
    """Return each node's label and the indices of its input nodes, in topological order.

    An encoding with `get_diagram` supplies its own graph. Any other network, or a very large graph, is drawn as the
    chain of layers in its architecture string. The result is empty if that has a single item.
    """
    if (nodes := view.get_diagram(completed)) and len(nodes) <= _MAX_NODE_COUNT:
        return nodes
    labels = completed.architecture.partition(" (")[0].split(" > ")
    return [(label, [index - 1] if index else []) for index, label in enumerate(labels)] if len(labels) > 1 else []
