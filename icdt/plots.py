"""`--plot`. matplotlib is optional, so it is imported only when a figure is created."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from icdt import UserError, files, report
from icdt.checkpoint import Run
from icdt.report import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
# Okabe and Ito's palette for color-blind readers. In grayscale, markers and line styles distinguish the series.
COLORS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
MARKERS, LINE_STYLES = "osD^vP<X>", ("-", "--", "-.", ":")
REFERENCE_STYLE: Record = {"color": "gray", "linewidth": 4, "alpha": 0.4, "zorder": 0}


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise UserError("plots need matplotlib: pip install matplotlib")


def get_line_style(i: int) -> Record:
    return {"color": COLORS[i % 8], "marker": MARKERS[i % 9], "linestyle": LINE_STYLES[i % 4], "markersize": 5}


def get_half_width(interval: Sequence[float] | None) -> float:
    return (interval[1] - interval[0]) / 2 if interval else 0


def create_figure(column_count: int, width: float = 4.6) -> "tuple[Figure, list[Axes]]":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * column_count, 3.8), dpi=120, layout="constrained")
    panels = list(figure.subplots(1, column_count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def save_figure(figure: "Figure", title: str, path: Path) -> None:
    lines = (textwrap.fill(line, int(10 * figure.get_figwidth())) for line in title.splitlines())
    figure.suptitle("\n".join(lines), parse_math=False)  # a $ in a file name stays text
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower())
    files.write_file(path, buffer.getvalue())


def plot_speeds(axes: "Axes", result: Record) -> None:
    tasks = sorted(result["tasks"].values(), key=lambda task: task["goal"])
    goals, has_goal_speed = [task["goal"] for task in tasks], result["simulator"]["name"] == "cheetah-vel"
    for i, arm in enumerate(result["arms"]):
        axes.plot(goals, [task["arms"][arm]["speed"] for task in tasks], label=arm, **get_line_style(i))
    if has_goal_speed:
        axes.plot(goals, goals, label="goal", **REFERENCE_STYLE)
    axes.set(xlabel="goal speed (m/s)" if has_goal_speed else "goal direction", ylabel="speed reached (m/s)")
    axes.legend(frameon=False)


def plot_result(result: Record, runs: list[Run], path: Path) -> None:
    """Draw one panel for each thing that the result and the runs contain."""
    config, arms = runs[0].env_config, result["arms"]
    offset, one = config.normalize_return(0), config.normalize_return(1)
    unit, offset, factor = (
        ("return", 0, 1) if offset is None or one is None else ("normalized score", offset, one - offset)
    )

    def plot_episodes(axes: "Axes") -> None:
        for i, row in enumerate(arms.values()):
            values = offset + factor * np.array(row["returns"])
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
            axes.scatter(i + jitter, values, s=8, alpha=0.4, color=COLORS[i % 8], linewidths=0)
            axes.errorbar(
                i, values.mean(), abs(factor) * get_half_width(row["interval"]), fmt="k_", markersize=24, capsize=4
            )
        axes.set_xticks(range(len(arms)), list(arms))
        axes.set(ylabel=unit, title=f"Target {result['target']:g}: episodes and mean")

    def plot_differences(axes: "Axes", differences: Mapping[str, Record], reference: str) -> None:
        for i, (arm, row) in enumerate(differences.items()):
            style = get_line_style(list(arms).index(arm))
            axes.errorbar(i, factor * row["mean"], abs(factor) * get_half_width(row["interval"]), capsize=4, **style)
        axes.axhline(0, color="gray", linewidth=0.7)
        axes.set_xticks(range(len(differences)), list(differences))
        title = f"Difference, 95% interval over {'runs' if 'runs' in result else 'episodes'}"
        axes.set(xlim=(-0.5, len(differences) - 0.5), ylabel=f"{unit} minus {reference}", title=title)

    def plot_targets(axes: "Axes") -> None:
        sections = sorted([result, *result["more_targets"]], key=lambda section: section["target"])
        targets = [offset + factor * section["target"] for section in sections]
        for i, arm in enumerate(arms):
            means = [offset + factor * section["arms"][arm]["mean"] for section in sections]
            errors = [abs(factor) * get_half_width(section["arms"][arm]["interval"]) for section in sections]
            axes.errorbar(targets, means, errors, capsize=3, label=arm, **get_line_style(i))
        axes.plot(targets, targets, label="target", **REFERENCE_STYLE)
        axes.set(xlabel=f"target {unit}", ylabel=f"achieved {unit}", title="Following the target")
        axes.legend(frameon=False)

    def plot_metrics(axes: "Axes", names: list[str], **labels: str) -> None:
        for run in runs:
            rows = run.compute_metric_rows()
            for i, name in enumerate(names):
                if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                    style: Record = get_line_style(i) | ({"marker": "", "linewidth": 1} if name == "loss" else {})
                    axes.plot(*zip(*points, strict=True), label=name if run is runs[0] else None, **style)
        axes.set(xlabel="step", **labels)
        axes.legend(frameon=False)

    differences = {arm: row["difference"] for arm, row in arms.items() if row["difference"]}
    panels = [
        ("tasks" in result, lambda axes: plot_speeds(axes, result)),
        (True, plot_episodes),
        (differences, lambda axes: plot_differences(axes, differences, "none")),
        ("baseline" in result, lambda axes: plot_differences(axes, result["baseline"], "baseline")),
        (result["more_targets"], plot_targets),
        (runs[0].step, lambda axes: plot_metrics(axes, ["loss", "action_error"], yscale="log", title="Training")),
        (runs[0].validation_metrics, lambda axes: plot_metrics(axes, ["return"], title="Validation episodes")),
    ]
    functions = [function for is_shown, function in panels if is_shown]
    figure, all_axes = create_figure(len(functions), max(4.2, 0.8 * len(arms)))
    for function, axes in zip(functions, all_axes, strict=True):
        function(axes)
    notes = {
        f"Trained on {result['data']['name']}": True,
        "rolling cache": result["cache"] == "rolling",
        "unfinished": not result["finished"],
        "unpaired": not result["paired"],
        f"evaluated in {report.format_env_config(result['simulator'])}": result["simulator"] != result["trained_in"],
        "a baseline that was trained on its expert data": result["trained_on_expert"],
        f"prompts from {', '.join(report.get_prompt_sources(result))}": report.get_prompt_sources(result),
    } | {f"baseline trained on {each['data']['name']}": True for each in result.get("baseline_runs", [])}
    save_figure(figure, "; ".join(note for note, applies in notes.items() if applies), path)
