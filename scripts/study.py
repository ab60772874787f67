"""Compare retrieval with its ablation and with behavior cloning, over training seeds.

    python -m icdt study RUN [RUN ...] --out results/study [--samples DIR]

Each RUN comes from `train.py --recipe prompted`. The ablation, `hybrid`, replaces the transformer in `retrieve` by a
linear fit. Only cloning takes gradients from expert data. Finished measurements are skipped.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import evaluate
import prompt
from icdt import UserError, checkpoint, cli, envs, report, retrieval, stats
from icdt.datasets import registry
from icdt.runs import check_run_group, load_run
from scripts.mlp import build_mlp, fit_mlp

INDEX_SIZES = (retrieval.MIN_INDEX_SIZE, 10_000)  # besides the full size
CLONING_STEPS = 8000


class LeastSquaresRetriever(retrieval.Retriever):
    def regress_actions(self, states: Tensor, actions: Tensor) -> Tensor:
        return retrieval.predict_least_squares(states, actions)


def evaluate_behavior_cloning(run: checkpoint.Run, index: retrieval.NeighborIndex, seeds: range) -> list[float]:
    torch.manual_seed(run.seed or 0)
    mean, std, mlp = (
        index.states.mean(0),
        index.states.std(0) + 1e-3,
        build_mlp(run.model.state_dim, run.model.action_dim),
    )

    def compute_loss() -> Tensor:
        rows = torch.randint(len(index.states), (256,))
        return (mlp((index.states[rows] - mean) / std).tanh() - index.actions[rows]).square().mean()

    fit_mlp(mlp, compute_loss, CLONING_STEPS)
    env_batch = envs.EnvBatch(run.env_config, len(seeds))
    env_batch.reset(seeds)
    while len(env_batch.states):
        states = run.normalizer.normalize_states(torch.tensor(env_batch.states))
        env_batch.step(run.normalizer.denormalize_actions(mlp((states - mean) / std).tanh().detach()).numpy())
    return [float(trajectory["rewards"].sum()) for trajectory in env_batch.get_trajectories()]


def evaluate_methods(run: checkpoint.Run, samples: Path | None, episode_count: int, directory: Path) -> report.Record:
    """Return each method's mean return."""
    inputs = {"": prompt.PromptData(run=run)}
    if samples:
        inputs[", real sample"] = prompt.PromptData(
            run=run, expert=registry.get_sample_path(samples, f"{run.env_config.name}-expert")
        )
    protocol = {
        "format": report.RESULT_FORMAT_VERSION,
        "data": {"name": run.dataset["name"], "sha256": run.dataset["sha256"]},
        "experts": [each.load_expert_episodes().sha256 for each in inputs.values()],
        "training": run.settings | {"step": run.step},
        "precision": str(run.model.compute_dtype),
        "episodes": episode_count,
    }
    path = directory / f"{run.dataset['name']}-seed{run.seed}.json"
    saved: report.Record = json.loads(path.read_bytes()) if path.exists() else protocol
    # A setting that was introduced after the file was written is not compared.
    comparable = saved | {"training": protocol["training"] | saved["training"]}  # type: ignore[operator]
    if changed := [key for key in protocol if comparable.get(key) != protocol[key]]:
        raise UserError(f"{path} holds another study, with other {', '.join(changed)}; choose another --out")
    if "returns" not in saved:
        arms, cloning, seeds = {}, {}, range((run.seed or 0) * evaluate.MAX_EPISODES, 2**62)[:episode_count]
        for suffix, each in inputs.items():
            arm = arms[f"retrieve{suffix}"] = prompt.build_retrieve_prompt(each)
            assert arm.retriever
            arms[f"hybrid{suffix}"] = replace(
                arm, retriever=LeastSquaresRetriever(arm.retriever.model, arm.retriever.index)
            )
            cloning[f"cloning{suffix}"] = evaluate_behavior_cloning(run, arm.retriever.index, seeds)
            for size in () if suffix else INDEX_SIZES:
                index = retrieval.build_index(each.load_expert_episodes(), run.normalizer, size)
                arms[f"retrieve, {size:,} steps"] = replace(
                    arm, retriever=retrieval.Retriever(arm.retriever.model, index)
                )
        result = evaluate.compare(run, arms, episodes=episode_count, seed=run.seed or 0, progress=True)
        saved["returns"] = {arm: row["returns"] for arm, row in result["arms"].items()} | cloning
        report.write_json(saved, path)
    return {method: run.env_config.normalize_return(np.mean(returns)) for method, returns in saved["returns"].items()}


def format_table(name: str, seeds: list[report.Record]) -> str:
    scores = {method: [each[method] for each in seeds] for method in seeds[0]}
    rows = [["", "score", "minus none [95%]", "minus cloning [95%]"]]
    for method, values in scores.items():
        baselines = "none", "cloning, real sample" if "real" in method else "cloning"
        differences = [
            "" if x == method else stats.text(*report.compute_difference(values, scores[x], True).values())
            for x in baselines
        ]
        rows.append([method, f"{np.mean(values):.1f}", *differences])
    return "\n".join([f"\n{name}, {len(seeds)} training seeds", *report.align_columns(rows)])


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("runs", nargs="+", help="run directories, one for each task and seed")
    parser.add_argument("--out", type=cli.parse_path, default=Path("runs/study"), help="default: runs/study")
    parser.add_argument("--samples", type=cli.parse_path, metavar="DIR", help="also retrieve from real expert samples")
    parser.add_argument("--episodes", type=cli.make_range_parser(int, 2, 1000), default=100, help="default: 100")
    parser.add_device_arguments()
    args = parser.parse_args(argv)
    groups: dict[str, list[checkpoint.Run]] = {}
    for run in (load_run(directory, args.device, args.precision) for directory in args.runs):
        if run.env_config.name not in envs.ROBOTS or not registry.get_expert_dataset(run.dataset["sources"]):
            raise UserError(f"{run.name} must be trained on one of the robots' datasets, named by --env")
        groups.setdefault(run.dataset["name"], []).append(run)
        check_run_group(groups[run.dataset["name"]])
    tasks = [
        {run.seed: evaluate_methods(run, args.samples, args.episodes, args.out) for run in runs}
        for runs in groups.values()
    ]
    for name, scores in zip(groups, tasks, strict=True):
        cli.print_line(format_table(name, list(scores.values())))
    if len(tasks) > 1 and (seeds := set.intersection(*map(set, tasks))):
        means = [
            {method: np.mean([task[seed][method] for task in tasks]) for method in tasks[0][seed]} for seed in seeds
        ]
        cli.print_line(format_table("Mean over the tasks", means))
