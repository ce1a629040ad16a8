"""The charts of a sweep. Figure numbers refer to Böttger et al. (2023)."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from cfxlab.report.charts import create_chart, escape_label
from cfxlab.study.trials import StudyResults


def plot_pareto_fronts(studies: Sequence[StudyResults]) -> Figure:
    """Plot all trials and the Pareto front, as in Figures 5 and 6 for one study, and Figure 9 for several."""
    y, x = studies[0].objectives
    figure, axes = create_chart(studies[0].format_axis_label(x), studies[0].format_axis_label(y))
    names = [study.name for study in studies]
    is_single = len(studies) == 1
    for index, study in enumerate(studies):
        name = study.name if names.count(study.name) == 1 else study.directory.path.absolute().name
        front = study.get_front()
        axes.scatter(
            study.table[x], study.table[y], s=12, alpha=0.45, color=f"C{index}", label="Trials" if is_single else None
        )
        axes.plot(
            front[x],
            front[y],
            "o-",
            markersize=4,
            color="C3" if is_single else f"C{index}",
            label="Pareto front" if is_single else escape_label(name),
        )
    axes.legend(frameon=False)
    return figure


def plot_trials_by_setting(study: StudyResults, key: str) -> Figure:
    """Plot the trials colored by the swept setting `key`, as in Figure 7."""
    y, x = study.objectives
    figure, axes = create_chart(study.format_axis_label(x), study.format_axis_label(y))
    points = axes.scatter(study.table[x], study.table[y], s=16, c=study.table[key].astype(float))
    figure.colorbar(points, label=escape_label(key))
    return figure


def plot_hypervolume(study: StudyResults) -> Figure:
    """Plot the hypervolume of the front after each trial."""
    figure, axes = create_chart("Trial", "Hypervolume")
    axes.step(study.table["trial"], study.compute_hypervolume_history(), where="post")
    return figure


def plot_runtime(study: StudyResults) -> Figure:
    """Plot the seconds of each trial."""
    figure, axes = create_chart("Trial", "Seconds")
    axes.plot(study.table["trial"], study.table["seconds"], ".")
    axes.set_yscale("log")
    return figure
