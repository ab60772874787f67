"""Plot the fraction of each layer's attention that falls on the paper's prompt, for several runs side by side.

python -m icdt attention runs/hopper-medium-sim-seed0 runs/cheetah-vel-expert-sim-seed0 --plot attention.png
"""

import numpy as np

from evaluate import Policy
from icdt import attention, checkpoint, cli, envs, plots
from icdt.datasets.registry import DatasetSpec
from icdt.runs import load_run

STEP_COUNT, EPISODE_COUNT = 200, 10


def compute_prompt_fractions(run: checkpoint.Run, expert: DatasetSpec | None, task: int | None) -> np.ndarray:
    """Return (steps, layers + 1): each layer's mean over heads and episodes, then the prompt's fraction of tokens."""
    policy = Policy.load(run, "paper", expert, env_args=None if task is None else {"task": task})
    rows: list[list[float]] = []
    env_batch = envs.EnvBatch(policy.run.env_config, EPISODE_COUNT)
    policy.reset(range(EPISODE_COUNT))
    env_batch.reset(range(EPISODE_COUNT))
    while len(env_batch.states) and len(rows) < STEP_COUNT:
        done = env_batch.step(policy.act(env_batch.states, env_batch.rewards))
        last = attention.of_last_action(policy)
        rows.append([*last.prompt_share.mean((0, 2)), last.prompt_token_count / last.weights.shape[-1]])
        policy.keep(~done)
    env_batch.close()
    return np.array(rows)


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("runs", nargs="+", help="run directories")
    parser.add_list_argument("--expert", metavar="FILE", help="default: each run's matching expert")
    parser.add_argument("--plot", type=cli.make_output_path_parser(*plots.SUFFIXES), default="attention.png")
    args = parser.parse_args(argv)
    plots.require_matplotlib()
    figure, panels = plots.create_figure(len(args.runs))
    for axes, run in zip(panels, map(load_run, args.runs), strict=True):
        fractions = [compute_prompt_fractions(run, args.expert, task) for task in run.env_config.resolve_tasks(None)]
        *layers, uniform = np.mean(fractions, axis=0).T
        for i, layer in enumerate(layers):
            axes.plot(layer, label=f"layer {i + 1}", markevery=20, **plots.get_line_style(i))
        axes.plot(uniform, label="uniform attention", **plots.REFERENCE_STYLE)
        axes.set(xlabel="timestep", ylabel="fraction of attention on the prompt", ylim=(0, 1))
        axes.set_title(f"{run.dataset['name']}, {run.recipe_name}", parse_math=False)
        axes.legend(frameon=False)
        cli.print_line(
            f"{run.name}: {', '.join(f'{x.mean():.2f}' for x in layers)} by layer; uniform {uniform.mean():.2f}"
        )
    plots.save_figure(figure, "Attention from the newest state to the paper's prompt", args.plot)
