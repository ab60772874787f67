"""The tables and the figure of `reproduce`, from each task's runs as pooled by report.pool_results."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from icdt import envs, files, plots, report, stats
from icdt.report import Record

PUBLISHED_RETURNS = {  # the paper's Table 1, without and with the prompt
    "halfcheetah-medium": (4917.1, 4976.7),
    "halfcheetah-medium-replay": (4243.5, 4200.7),
    "hopper-medium": (2023.2, 2575.1),
    "hopper-medium-replay": (2054.8, 2082.7),
    "walker2d-medium": (3105.0, 3001.1),
    "walker2d-medium-replay": (2757.0, 1695.0),
}
CONTROL_ARMS = ("short", "random", "own", "wrong")
Scores = dict[str, np.ndarray]  # by arm or reference column, with one value for each training seed


def compute_scores(task: str, pooled: Record) -> tuple[Scores, Record]:
    """Return the arms' scores, and reference columns: the paper's scores, or the returns in a family's data."""
    if "tasks" in pooled:
        returns = [each["data_returns"] for each in pooled["tasks"].values()]
        references = {
            f"{role} data": np.mean([x[role] for x in returns]) for role in ("expert", "own") if role in returns[0]
        }
        return {arm: np.array(row["run_means"]) for arm, row in pooled["arms"].items()}, references
    normalize = np.vectorize(envs.parse_env_name(task).normalize_return)
    references = dict(
        zip(["published, no prompt", "published, prompted"], normalize(PUBLISHED_RETURNS[task]), strict=True)
    )
    return {arm: normalize(row["run_means"]) for arm, row in pooled["arms"].items()}, references


def format_markdown(scores: Mapping[str, Scores], references: Mapping[str, Record], title: str, suffix: str) -> str:
    def format_table(caption: str, columns: list[str], format_cell: Callable[[Record, str], str]) -> str:
        rows = [["Task", *columns], ["---"] * (1 + len(columns))]
        for task in scores:
            cells = (format_cell(scores[task] | references[task], column) for column in columns)
            rows.append([task if task == "mean" else task + suffix, *cells])
        return f"\n{caption}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def format_difference(values: np.ndarray, baseline: np.ndarray) -> str:
        return stats.text(*report.compute_difference(values, baseline, is_paired=True).values())

    arms, columns = list(next(iter(scores.values()))), list(next(iter(references.values())))
    baselines = [name for name in arms + columns if name in CONTROL_ARMS or name.endswith(" data")]
    is_normalized = scores.keys() & PUBLISHED_RETURNS.keys()
    units = "Normalized scores; published on D4RL." if is_normalized else "Mean returns on held-out tasks."
    text = f"{title}\n" + format_table(units, columns + arms, lambda row, name: f"{np.mean(row[name]):.1f}")
    caption = "Difference from `none`, with Student's 95% interval over the training seeds."
    text += format_table(caption, arms[1:], lambda row, arm: format_difference(row[arm], row["none"]))
    if "paper" in arms and baselines:
        text += format_table(
            "`paper` minus each baseline.", baselines, lambda row, x: format_difference(row["paper"], row[x])
        )
    return text + format_table("Each training seed.", arms, lambda row, arm: " / ".join(f"{x:.1f}" for x in row[arm]))


def plot_table(
    pooled: Mapping[str, Record], rows: Record, references: Mapping[str, Record], title: str, suffix: str, path: Path
) -> None:
    if "tasks" in next(iter(pooled.values())):
        figure, panels = plots.create_figure(len(pooled), width=max(3.7, 6.5 / len(pooled)))
        for axes, (task, result) in zip(panels, pooled.items(), strict=True):
            plots.plot_speeds(axes, result)
            axes.set_title(task + suffix)
    else:
        figure, (axes,) = plots.create_figure(1, width=11)
        arms = list(next(iter(rows.values())))[1:]
        for i, arm in enumerate(arms):
            x, cells = np.arange(len(rows)) + 0.7 * ((i + 0.5) / len(arms) - 0.5), [row[arm] for row in rows.values()]
            errors, style = [plots.get_half_width(cell["interval"]) for cell in cells], plots.get_line_style(i + 1)
            style["linestyle"] = "none"
            axes.errorbar(x, [cell["difference"] for cell in cells], errors, label=arm, **style)
        gains = [row["published, prompted"] - row["published, no prompt"] for row in references.values()]
        axes.plot(gains, "k*", markersize=9, markerfacecolor="none", label="published\n(on D4RL)")
        axes.axhline(0, color="gray", linewidth=0.7)
        axes.set_xticks(range(len(rows)), [x if x == "mean" else x.replace("-", "\n", 1) + suffix for x in rows])
        axes.set_ylabel("score minus no prompt, 95% interval")
        figure.legend(loc="outside right center", frameon=False)
    plots.save_figure(figure, title, path)


def write_tables(results: Mapping[str, Mapping[int, Record]], suffix: str, job_count: int, directory: Path) -> str:
    """Write table.md, table.json and, with matplotlib, table.png, from the results by task and seed."""
    pooled = {task: report.pool_results(list(by_seed.values())) for task, by_seed in results.items()}
    scores, references = {}, {}
    for task in pooled:
        scores[task], references[task] = compute_scores(task, pooled[task])
    first, shared_seeds = next(iter(pooled.values())), set.intersection(*map(set, results.values()))
    if "tasks" not in first and shared_seeds:  # the tasks are averaged within each seed that all of them have
        masks = {task: [seed in shared_seeds for seed in by_seed] for task, by_seed in results.items()}
        scores["mean"] = {arm: np.mean([scores[x][arm][masks[x]] for x in pooled], axis=0) for arm in first["arms"]}
        references["mean"] = {name: np.mean([references[x][name] for x in pooled]) for name in references[task]}

    source = {"": "{} v2", "-sim": "synthetic (-sim), not {}", "-sample": "small real samples of {}"}[suffix]
    recipe = "{recipe}, {steps:,} steps, {n_layer} layers of size {n_embd}, {precision}".format(**first["training"])
    title = f"Data: {source.format('Prompt-DT' if 'tasks' in first else 'D4RL')}. Recipe: {recipe}.\n"
    title += f"{sum(map(len, results.values()))} of {job_count} runs, "
    title += f"{first['seeds']['count']} episodes for each arm and task, {first['cache']} cache."
    if any(name.endswith("-sample") for name in report.get_prompt_sources(first)):
        title += " Expert prompts: real samples."
    rows = {
        task: {
            arm: {
                "score": x.mean(),
                "difference": (x - row["none"]).mean(),
                "interval": stats.interval(x - row["none"]),
                "seeds": x.tolist(),
            }
            for arm, x in row.items()
        }
        for task, row in scores.items()
    }
    text = format_markdown(scores, references, title, suffix)
    files.write_file(directory / "table.md", text.encode())
    report.write_json({"format": report.RESULT_FORMAT_VERSION, "about": title, "tasks": rows}, directory / "table.json")
    if find_spec("matplotlib"):
        plot_table(pooled, rows, references, title, suffix, directory / "table.png")
    return text
