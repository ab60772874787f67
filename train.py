"""Train a Decision Transformer on offline data.

    python train.py --env hopper-medium
    torchrun --nproc-per-node 2 train.py --env hopper-medium

The random numbers of each step depend only on the seed and the step, so a resumed run equals an uninterrupted one.
The checkpoint is written every 30 seconds, on SIGINT or SIGTERM, and at the end. The last one is the result.
"""

import icdt  # noqa: F401  (before torch, for OpenMP's settings)

# isort: split
import argparse
import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from tqdm import tqdm

import data
from data import Episodes
from evaluate import check_actions, compare
from icdt import UserError, checkpoint, cli, envs, files, recipes, retrieval
from icdt.checkpoint import Run, load_checkpoint, save_checkpoint
from icdt.datasets import registry
from icdt.device import replay_as_cuda_graph, select_device, set_seed
from icdt.distributed import all_reduce_mean, broadcast_object, get_rank, get_world_size, init_process_group
from icdt.optim import Muon, update_weight_average
from icdt.recipes import RECIPES, Recipe
from icdt.report import format_training_summary
from icdt.runs import initialize_from_parent, prepare_resume
from model import STATE_TOKENS, DecisionTransformer, ModelConfig, StepBatch

CHECKPOINT_INTERVAL_SECONDS = 30
VALIDATION_SEED = 1500  # so that a default evaluation does not repeat the validation episodes


def create_optimizers(model: DecisionTransformer, recipe: Recipe) -> list[Optimizer]:
    """AdamW decays every parameter, as in the official code. A recipe may give the blocks' matrices to Muon."""
    parameters = dict(model.named_parameters())
    matrices = {name: p for name, p in parameters.items() if recipe.use_muon and "blocks" in name and p.ndim == 2}
    others = [p for name, p in parameters.items() if name not in matrices]
    lr = torch.tensor(recipe.lr, device=others[0].device)  # a tensor, so that a CUDA graph follows the schedule
    adamw = AdamW(others, lr, weight_decay=recipe.weight_decay, fused=True, capturable=lr.is_cuda)
    return [adamw, Muon(matrices.values(), lr, recipe.weight_decay, model.compute_dtype)] if matrices else [adamw]


def compute_action_loss(predicted: Tensor, steps: StepBatch, mask: Tensor, power: int = 2) -> Tensor:
    errors = (check_actions(predicted, steps) - steps.actions).abs().pow(power).mean(-1)  # (B, T)
    return (errors * mask).sum() / mask.sum()


def compute_losses(forward: Callable, recipe: Recipe, steps: StepBatch, mask: Tensor) -> dict[str, Tensor]:
    """The entry "loss" is minimized. Every entry becomes a column of metrics.csv."""
    return {"loss": compute_action_loss(forward(steps), steps, mask, recipe.loss_power)}


@torch.no_grad()
def select_forward(model: DecisionTransformer) -> Callable:
    """Restrict the last block to the state tokens, unless an edit of model.py makes that change the output."""
    probe, generator = copy.deepcopy(model).cpu().eval(), torch.Generator().manual_seed(0)
    probe.compute_dtype = torch.float32
    for parameter in probe.parameters():  # the initial weights are too small to show a difference
        parameter.normal_(std=parameter.numel() ** -0.25, generator=generator)
    steps = checkpoint.create_random_steps(probe)
    try:
        torch.testing.assert_close(probe(steps, query_slice=STATE_TOKENS), probe(steps), atol=1e-5, rtol=0)
    except (AssertionError, TypeError, ValueError, RuntimeError, IndexError):
        if isinstance(model, retrieval.RetrievalTransformer):
            raise UserError("the recipe prompted needs query_slice, which changes this model's output") from None
        return model
    return partial(model, query_slice=STATE_TOKENS)


def create_update_function(
    model: DecisionTransformer, optimizers: list[Optimizer], recipe: Recipe, compiled: bool
) -> Callable:
    forward = select_forward(model)
    loss_function = torch.compile(compute_losses, dynamic=False) if compiled else compute_losses

    def update_model(steps: StepBatch, mask: Tensor, *regression_task: Tensor) -> dict[str, Tensor]:
        metrics = loss_function(forward, recipe, steps, mask)
        if isinstance(model, retrieval.RetrievalTransformer):
            metrics["loss"] = metrics["loss"] + retrieval.compute_auxiliary_loss(model, *regression_task)
        metrics["loss"].backward()
        all_reduce_mean([p.grad for p in model.parameters() if p.grad is not None])
        nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm, foreach=not mask.is_mps)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return {name: torch.as_tensor(value).detach() for name, value in metrics.items()}

    use_graph = compiled and next(model.parameters()).is_cuda and get_world_size() == 1
    return replay_as_cuda_graph(update_model) if use_graph else update_model


def train(
    run: Run, episodes: Episodes, validation_episodes: Episodes | None, compiled: bool, signals: list[int]
) -> None:
    """Train from `run.step` to `recipe.step_count`, or until a signal arrives in `signals`."""
    recipe, device, batch_size = run.recipe, run.device, run.recipe.batch_size // get_world_size()
    model = copy.deepcopy(run.model) if recipe.averaging_exponent else run.model
    for parameter, weight in zip(model.parameters(), run.training_weights, strict=False):
        parameter.data.copy_(weight)
    optimizers = create_optimizers(model, recipe)
    for optimizer, state in zip(optimizers, run.optimizer_states, strict=False):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    update_model = create_update_function(model.train(), optimizers, recipe, compiled)
    inherited_steps = sum(ancestor["step"] for ancestor in run.ancestors)  # so --init does not repeat their batches
    saved_step, save_time, refresh_seconds = run.step, time.monotonic(), 0.1 if cli.is_interactive() else 10
    steps_left = range(run.step, recipe.step_count)
    progress_bar = tqdm(
        steps_left, run.name, recipe.step_count, mininterval=refresh_seconds, initial=run.step, disable=get_rank() > 0
    )

    for step in progress_bar:
        set_seed(device, run.seed or 0, inherited_steps + step, get_rank())
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(recipe.get_learning_rate(step))
        batch: tuple = data.get_batch(episodes, run.normalizer, recipe, batch_size)
        if recipe.neighbor_count:
            batch += retrieval.sample_regression_task(episodes, run.normalizer, 2 * batch_size, recipe.neighbor_count)
        metrics = update_model(*(x.to(device) for x in batch))
        if recipe.averaging_exponent:
            update_weight_average(run.model, model, step + 1, recipe.averaging_exponent)

        run.append_metrics(metrics)  # this advances run.step
        status = torch.tensor([run.metrics["loss"][-1], len(signals)], device=device)
        all_reduce_mean([status])  # so that all processes stop at the same step
        loss, is_interrupted = status.tolist()
        is_last = run.step == recipe.step_count
        should_validate = recipe.eval_every and (is_last or run.step % recipe.eval_every == 0)
        should_save = is_last or should_validate or time.monotonic() - save_time > CHECKPOINT_INTERVAL_SECONDS
        if not math.isfinite(loss) or (should_save and not all(p.isfinite().all() for p in model.parameters())):
            outcome = f"The checkpoint of step {saved_step} is kept" if saved_step else "Nothing was saved"
            raise UserError(f"the loss or a weight is not finite at step {run.step}. {outcome}; try a lower --lr")

        if should_validate and get_rank() == 0:
            run.model.eval()
            run.validation_metrics.append({"step": run.step} | compute_validation_metrics(run, validation_episodes))
            model.train()
        progress_bar.set_postfix(run.get_recent_metrics(), refresh=False)
        if (should_save or is_interrupted) and run.directory and get_rank() == 0:
            run.training_weights = [p.detach() for p in model.parameters()] if recipe.averaging_exponent else []
            run.optimizer_states = [optimizer.state_dict()["state"] for optimizer in optimizers]
            save_checkpoint(run, run.directory)
            saved_step, save_time = run.step, time.monotonic()
        if is_interrupted and not is_last:
            progress_bar.close()
            raise cli.InterruptedBySignal(f"stopped at step {run.step}; repeat the command with --resume", signals)
    run.model.eval()


@torch.no_grad()
def compute_validation_metrics(run: Run, episodes: Episodes | None) -> dict[str, float | None]:
    """For --eval-every: the return of five episodes, and the action loss on held-out episodes."""
    if run.env_config.family:  # five training tasks, each prompted from its own data
        tasks = sorted({file["task"] for file in run.dataset["files"]})
        tasks = tasks[:: math.ceil(len(tasks) / 5)]
        length = 0 if run.dataset["delayed"] else min(20, run.recipe.context_length - 1)
        row = compare(run, ["own"], prompt_len=length, tasks=tasks, episodes=1, seed=VALIDATION_SEED)["arms"]["own"]
    else:
        row = compare(run, episodes=5, seed=VALIDATION_SEED)["arms"]["none"]
    errors: list[float] = []
    set_seed(run.device, 0)  # the same windows each time
    uniform_recipe = Recipe(context_length=run.recipe.context_length, prompt_length=run.recipe.prompt_length)
    while episodes and len(errors) < 8:
        steps, mask = data.get_batch(episodes, run.normalizer, uniform_recipe, 32)
        steps, mask = steps.to(run.device), mask.to(run.device)
        errors.append(float(compute_action_loss(run.model(steps), steps, mask, run.recipe.loss_power)))
    return {"return": row["mean"], "score": row["score"], "action_error": sum(errors) / 8 if errors else None}


def create_run(
    recipe: Recipe, episodes: Episodes, dataset: checkpoint.DatasetMetadata, seed: int, min_timesteps: int = 0
) -> Run:
    config, info = episodes.env_config, envs.inspect_env(episodes.env_config)
    max_timestep = max(info.max_episode_steps, min_timesteps)
    torch.manual_seed(seed)
    model = retrieval.get_model_class(recipe)(recipe, info.state_dim, len(info.action_low), max_timestep).eval()
    normalizer = data.Normalizer.fit(episodes)
    return Run(model=model, normalizer=normalizer, train_env_config=config, dataset=dataset, recipe=recipe, seed=seed)


def select_recipe(
    args: argparse.Namespace, config: envs.EnvConfig, saved: Run | None, parent: Run | None
) -> tuple[str, Recipe]:
    name = args.recipe or (saved.recipe_name if saved else "multitask" if config.family else "fast")
    recipe = saved.recipe if saved else RECIPES[name]
    if parent and not saved:
        architecture = {field.name for field in fields(ModelConfig)} - {"dropout"}
        recipe = replace(recipe, **{name: getattr(parent.recipe, name) for name in architecture})
    recipe = recipes.apply_overrides(recipe, args)
    if recipe.batch_size % get_world_size():
        raise UserError(f"--batch-size {recipe.batch_size} is not a multiple of {get_world_size()} processes")
    return name, recipe


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_data_arguments()
    recipes.add_recipe_arguments(parser, "fast, or multitask for a family of tasks")
    parser.add_argument("--seed", type=cli.make_range_parser(int, 0, cli.MAX_SEED), help="default: 0")
    parser.add_argument("--out", type=cli.parse_path, help="the run directory (default: runs/DATASET-seedN)")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint; more --steps extend it")
    parser.add_argument("--init", type=cli.parse_path, metavar="RUN", help="start from this run's weights")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, and on CUDA a CUDA graph")
    parser.add_device_arguments()
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> Run:
    args, is_main_process = parse_args(argv), get_rank() == 0
    device, precision = select_device(args.device, args.precision)
    parent = load_checkpoint(args.init) if args.init else None
    parent_config = parent.train_env_config if parent else None
    config, sources = registry.resolve_dataset(args.env, dict(args.env_args), args.data, parent_config)
    episodes = data.load(registry.filter_training_files(sources, config), config)
    name = registry.format_dataset_name(sources, config) + (f"-from-{parent.name}" if parent else "")
    directory: Path = args.out or checkpoint.RUNS_DIRECTORY / f"{name}-seed{args.seed or 0}"
    path = directory / checkpoint.CHECKPOINT_FILENAME

    with files.lock_file(path, blocking=False) if is_main_process else nullcontext(), init_process_group(device):
        saved = load_checkpoint(path) if is_main_process and args.resume and path.exists() else None
        if is_main_process and not saved:
            checkpoint.check_output_directory(directory, "add --resume, or choose another --out or --seed")
        saved, parent, sha256 = broadcast_object((saved, parent, episodes.sha256))  # machines may share no directory
        if sha256 != episodes.sha256:
            raise UserError(f"{episodes.name} differs between ranks 0 and {get_rank()}; copy the file to every machine")

        recipe_name, recipe = select_recipe(args, config, saved, parent)
        min_timesteps = max(episodes.max_length, parent.model.max_timestep if parent else 0)
        episodes, validation_episodes = data.split_episodes(episodes) if recipe.eval_every else (episodes, None)
        dataset = checkpoint.build_dataset_metadata(episodes, sources)
        if saved:
            seed = saved.seed if args.seed is None else args.seed
            run = replace(saved, recipe=recipe, train_env_config=config, dataset=dataset, seed=seed)
        else:
            run = create_run(recipe, episodes, dataset, args.seed or 0, min_timesteps)
        run.recipe_name, run.precision = recipe_name, args.precision or run.precision or precision
        run.world_size, run.directory = get_world_size(), directory.resolve()
        if saved:
            prepare_resume(run, saved, parent)
        elif parent:
            initialize_from_parent(run, parent)
        run.move_to_device(device, run.precision)

        if is_main_process:
            cli.print_line(format_training_summary(run, episodes, validation_episodes, sources))
        if run.step < recipe.step_count:
            run.record_provenance()
            with cli.defer_signals() as signals:
                train(run, episodes, validation_episodes, args.compile, signals)
    if is_main_process:
        cli.print_line(f"{directory} is finished, after {run.step:,} steps")
    return run


def train_model(**flags: object) -> Run:
    """Take the flags of train.py as keywords, as in train_model(env="hopper-medium", steps=500). Return the run."""
    if isinstance(parent := flags.get("init"), Run):
        flags["init"] = parent.directory
    return main(cli.format_flags(flags))


if __name__ == "__main__":
    cli.run_main(main)
