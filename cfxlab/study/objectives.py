"""The metrics that a sweep optimizes, and their directions."""

from collections.abc import Callable, Iterable, Sequence

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import Metric, MetricCatalog
from cfxlab.errors import require

type Objectives = dict[str, str]  # Optuna's "maximize" or "minimize" for each metric

DIRECTIONS = {"+": "maximize", "-": "minimize", "higher": "maximize", "lower": "minimize"}


def parse_objectives(names: Iterable[str], catalog: MetricCatalog) -> Objectives:
    """Parse `names`: `+NAME` is maximized, `-NAME` is minimized, and `NAME` takes its direction from `catalog`."""
    objectives = {}
    for name in names:
        metric = catalog[name.lstrip("+-")]
        direction = DIRECTIONS.get(name[:1]) or DIRECTIONS.get(metric.direction or "")
        require(direction, f"The objective {name} has no direction: write +{name} or -{name} in objectives.")
        objectives[metric.name] = str(direction)
    return objectives


def get_default_objectives(declaration: Declaration, is_available: Callable[[Metric], bool]) -> Objectives:
    """Return the method's first trade-off whose two metrics are available, or an empty dict if there is none."""
    pair: Sequence[Metric] = next((pair for pair in declaration.trade_offs if all(map(is_available, pair))), ())
    return parse_objectives([metric.name for metric in pair], MetricCatalog(pair))
