"""Build the W&B workspace that compares runs."""

import argparse
from typing import Any

from cfxlab.core.declaration import Declaration
from cfxlab.report.tracking import EXPLANATIONS_TABLE, PARETO_FRONT_TABLE
from cfxlab.runs.config.catalog import get_declaration, load_method_nodes


def build_workspace(entity: str, project: str) -> Any:
    """Build a section for each method that explains queries, and a gallery. Nothing is uploaded until `save()`."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    declarations = list(map(get_declaration, load_method_nodes().values()))
    sections = [
        workspaces.Section(name=declaration.title, panels=_build_charts(declaration), is_open=True)
        for declaration in declarations
        if declaration.per_query
    ]
    method_tables = [name for declaration in declarations for name in declaration.tables]
    tables: list[Any] = [
        panels.WeavePanelSummaryTable(table_name=name)
        for name in (EXPLANATIONS_TABLE, PARETO_FRONT_TABLE, *method_tables)
    ]
    sections.append(workspaces.Section(name="Gallery", panels=tables, is_open=True))
    return workspaces.Workspace(entity=entity, project=project, name="cfxlab", sections=sections)


def _build_charts(declaration: Declaration) -> list[Any]:
    """Build a method's panels: its main trade-off, parallel coordinates, and a comparison of its solvers."""
    import wandb_workspaces.reports.v2 as panels

    y_metric, x_metric = declaration.trade_offs[0]
    x = panels.SummaryMetric(x_metric.name)
    y = panels.SummaryMetric(y_metric.name)
    axes: list[Any] = [*map(panels.Config, declaration.swept), x, y]
    return [
        panels.ScatterPlot(title=f"{y_metric.label} against {x_metric.label}", x=x, y=y),
        panels.ParallelCoordinatesPlot(title="Settings", columns=list(map(panels.ParallelCoordinatesPlotColumn, axes))),
        *(
            panels.BarPlot(
                title=f"{metric.label} by solver ({metric.direction} is better)",
                metrics=[metric.name],
                groupby=panels.Config("solver._target_"),
            )
            for metric in declaration.compared
        ),
    ]


def main() -> None:
    """Run `scripts/dashboard`."""
    parser = argparse.ArgumentParser("scripts/dashboard", description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default="cfxlab")
    parser.add_argument("--dry-run", action="store_true", help="list the sections, and upload nothing")
    args = parser.parse_args()
    workspace = build_workspace(args.entity, args.project)
    for section in workspace.sections:
        print(f"{section.name}: {len(section.panels)} panels")
    if not args.dry_run:
        print(workspace.save().url)


if __name__ == "__main__":
    main()
