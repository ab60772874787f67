"""Evaluate trained runs, with and without an expert prompt in the context.

    python evaluate.py --icl

Each action comes from a forward pass over the prompt and the latest steps, as in the official code.
All arms share the reset seeds and the target return, so their differences are paired.
"""

import icdt  # noqa: F401  (before torch, for OpenMP's settings)

# isort: split
import copy
import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from data import Episodes
from icdt import UserError, cli, envs, plots, report, video
from icdt.checkpoint import Run, create_random_steps
from icdt.cli import check_array, check_list, check_range
from icdt.datasets.registry import DatasetSpec
from icdt.device import map_on_threads
from icdt.report import Rollout, concatenate_rollouts
from icdt.runs import load_run, load_run_groups
from model import LAST_STATE_TOKEN, STATE_OFFSET, TOKENS_PER_STEP, KVCache, StepBatch, concatenate_steps
from prompt import ARMS, DEFAULT_PROMPT_LENGTH, Prompt, PromptData, PromptSource, Search, build_prompt

MAX_EPISODES, MAX_TARGET_RETURN = 1_000_000, 10**12
MAX_BATCH_SIZE = 50  # episodes that step together; this bounds the memory
SEARCH_ROUNDS = ((24, 2), (12, 3), (6, 5), (3, 12))  # candidates, and episodes for each: 150 episodes in total
RunSpec = Run | str | Path
Arm = str | PromptSource


class ContextWindow:
    """The paper's method: the model's context is the prompt, followed by the latest steps of the episode.

    The mode "plain" defines the policy. "exact" computes the same actions with the prompt's keys and values cached.
    "rolling" also caches the history, whose tokens then retain information from steps that have left the window.
    """

    def __init__(self, model: nn.Module, prompt: StepBatch, pinned: bool, history_length: int, mode: str) -> None:
        self.model, self.history_length = model, history_length
        self.mode = "exact" if mode == "rolling" and history_length == 1 else mode
        empty = prompt.select_steps(slice(0))
        self.prompt, self.history = (prompt, empty) if pinned else (empty, prompt)
        self.cache = KVCache(TOKENS_PER_STEP * self.prompt.states.size(1), TOKENS_PER_STEP * history_length)
        if mode != "plain" and self.cache.pinned_count:
            model(self.prompt, LAST_STATE_TOKEN, self.cache)

    def append_step(self, step: StepBatch) -> None:
        self.history = concatenate_steps(self.history, step).select_steps(slice(-self.history_length, None))

    def predict_actions(self) -> Tensor:
        """Return the action of the newest step, (B, action_dim). The causal mask hides its placeholder action."""
        cache, steps = self.cache, self.history
        if self.mode == "plain":
            context = concatenate_steps(self.prompt, self.history)  # the paper's method
            return check_actions(self.model(context), context)[:, -1]
        if self.mode == "exact":
            cache.length = cache.pinned_count
            return self.model(steps, LAST_STATE_TOKEN, cache if cache.length else None)[:, -1]
        if cache.length > cache.pinned_count:
            steps = steps.select_steps(slice(-2, None))  # only the previous action and the newest step are new
        actions = self.model(steps, LAST_STATE_TOKEN, cache)[:, -1]
        cache.length -= TOKENS_PER_STEP - STATE_OFFSET - 1  # discard the placeholder action
        return actions

    def select_rows(self, rows: Tensor) -> None:
        self.prompt, self.history = self.prompt.select_rows(rows), self.history.select_rows(rows)
        self.cache.select_rows(rows)


def check_actions(output: object, steps: StepBatch) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != steps.actions.shape:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(
            f"forward in model.py returned {found}, where actions of shape {tuple(steps.actions.shape)} are needed. "
            "Return only the actions unless self.training, and unpack the training output in train.compute_losses"
        )
    return output


@torch.inference_mode()
def matches_plain_call(run: Run, mode: str) -> bool:
    """Whether `mode` gives the actions of the plain call before the window slides. An edit of model.py can break it."""
    model, steps = copy.copy(run.model), create_random_steps(run.model).to(run.device)
    model.compute_dtype = torch.float32
    expected, length = check_actions(model(steps), steps), steps.states.size(1)
    prompt_length = length // 2
    try:
        window = ContextWindow(model, steps.select_steps(slice(prompt_length)), True, length - prompt_length, mode)
        for t in range(prompt_length, length):
            window.append_step(steps.select_steps(slice(t, t + 1)))
            if not torch.allclose(window.predict_actions(), expected[:, t], atol=3e-5):
                return False
            for buffer in window.cache.buffers.values() if mode == "rolling" else ():
                stored = buffer[..., : window.cache.length, :]
                stored.copy_(stored.flip(-2))  # a ring buffer reorders its slots
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return True


class Policy:
    """A run and a prompt that act in the simulator's units, in one episode or a batch of them."""

    def __init__(self, run: Run, arm: Arm = "none", target: float | None = None, cache: str = "exact") -> None:
        if not isinstance(run, Run):
            raise UserError(f"Policy takes a loaded run; for a directory, call Policy.load({run!r:.40})")
        if cache not in ("exact", "rolling"):
            raise UserError(f"cache must be exact or rolling, not {cache!r}")
        target = run.dataset["target"] if target is None else target
        self.run, self.target = run, check_range("target", target, float, -MAX_TARGET_RETURN, MAX_TARGET_RETURN)
        self.mode, self.next_seed = cache if matches_plain_call(run, cache) else "plain", 0
        if cache == "rolling" and self.mode == "plain":
            raise UserError("the model in model.py gives other actions with a KVCache than without; use --cache exact")
        self.max_episode_steps = min(run.env_config.max_episode_steps or run.model.max_timestep, run.model.max_timestep)
        self.set_arm(arm, PromptData(run=run))

    @classmethod
    def load(
        cls,
        run: RunSpec,
        arm: Arm = "none",
        expert: DatasetSpec | Episodes | None = None,
        prompt_len: int = DEFAULT_PROMPT_LENGTH,
        target: float | None = None,
        cache: str = "exact",
        device: str | None = None,
        precision: str | None = None,
        *,
        segment: str | None = None,
        env: str | None = None,
        env_args: Mapping[str, object] | None = None,
    ) -> "Policy":
        policy = cls(load_run(run, device, precision, env, env_args), target=target, cache=cache)
        policy.set_arm(arm, PromptData(run=policy.run, prompt_length=prompt_len, expert=expert, segment=segment))
        return policy

    def set_arm(self, arm: Arm, inputs: PromptData, progress: bool = False) -> None:
        source = build_prompt(arm, inputs)
        if isinstance(source, Search):
            self.set_arm("none", inputs)
            source = search_prompt(self, source, inputs.seed, progress)
        self.prompt_source: PromptSource = source
        self.reset([0])

    def __copy__(self) -> "Policy":
        """A copy shares the model, and has its own episode state."""
        shared = self.run, self.run.model, self.prompt_source, self.retriever
        return copy.deepcopy(self, {id(value): value for value in shared})

    @torch.inference_mode()
    def reset(self, seeds: Sequence[int] | None = None, prompts: Sequence[Prompt] | None = None) -> None:
        """Start one episode for each seed, by default one. `prompts`, one for each seed, replace the arm's."""
        if seeds is None:
            seeds, self.next_seed = [self.next_seed], self.next_seed + 1
        seeds, source = [check_range("seed", x, int, 0, 2**63) for x in check_list("seeds", seeds)], self.prompt_source
        prompts = prompts or [source(seed) if callable(source) else source for seed in seeds]
        if not all(hasattr(prompt, "to_step_batch") for prompt in prompts):
            raise UserError(f"an arm must be a name, a Prompt or a function that returns one, not {source!r:.40}")
        targets = [self.target if prompt.target_return is None else prompt.target_return for prompt in prompts]
        batches = [prompt.to_step_batch(self.run, target) for prompt, target in zip(prompts, targets, strict=True)]
        layouts = {(len(p.states), p.pinned, p.get_history_length(self.run.recipe.context_length)) for p in prompts}
        if len(layouts) > 1:
            raise UserError("the prompts of one arm must have equal lengths, and equal values of pinned and live")
        _, pinned, history_length = layouts.pop()
        steps = concatenate_steps(*batches, dim=0).to(self.run.device)
        self.window = ContextWindow(self.run.model, steps, pinned, history_length, self.mode)
        self.returns_to_go, self.timestep = np.array(targets, float), 0
        self.retriever, self.prompted_step_count = prompts[0].retriever, 0

    @torch.inference_mode()
    def act(self, observation: np.ndarray, reward: float | np.ndarray | None = None) -> np.ndarray:
        """Return the next action. `reward` is that of the previous action, and is ignored in the first step."""
        run, B, D = self.run, len(self.returns_to_go), self.run.model.state_dim
        limit = self.max_episode_steps
        if self.timestep >= limit:
            raise UserError(f"an episode has at most {limit:,} steps: call reset() before the next one")
        states = check_array("observation", observation, (B, D), (D,) if B == 1 else (B, D))
        if self.timestep:
            if reward is None:
                raise UserError("after the first step, act() needs the last reward; reset() starts a new episode")
            rewards = check_array("reward", np.full(B, reward) if np.ndim(reward) == 0 else reward, (B,), (B, 1))
            if not run.dataset["delayed"]:  # with delayed rewards, the return-to-go was constant during training
                self.returns_to_go = self.returns_to_go - rewards
                if self.retriever:  # expert actions soon exhaust the target, which would stop the fallback policy
                    self.returns_to_go = self.returns_to_go.clip(min=self.target * (1 - self.timestep / limit))

        step = run.normalizer.normalize_steps(
            returns_to_go=torch.from_numpy(self.returns_to_go)[:, None],
            states=torch.from_numpy(states)[:, None],
            actions=torch.zeros(B, 1, run.model.action_dim),  # a placeholder
            timesteps=torch.full((B, 1), self.timestep),
        )
        self.window.append_step(step.to(run.device))
        if self.retriever:
            actions, is_near = self.retriever.predict_actions(step.states[:, 0])
            self.prompted_step_count += int(is_near.sum())
            if not is_near.all() or self.mode == "rolling":
                actions = torch.where(is_near[:, None], actions, self.window.predict_actions().cpu())
        else:
            actions = self.window.predict_actions()
        self.window.history.actions[:, -1] = actions
        self.timestep += 1
        actions = run.normalizer.denormalize_actions(actions.cpu())
        return (actions if np.ndim(observation) == 2 else actions[0]).numpy()

    @torch.inference_mode()
    def keep(self, rows: np.ndarray | Sequence[int]) -> None:
        """Continue with only these rows of the batch, given as indices or as a mask."""
        B = len(self.returns_to_go)
        try:
            indices = np.arange(B)[np.asarray(rows, None if len(rows) else int)].reshape(-1)
        except (IndexError, TypeError, ValueError) as error:
            raise UserError(f"keep() takes rows from 0 to {B - 1}, or a mask, not {rows!r:.40}") from error
        self.returns_to_go = self.returns_to_go[indices]
        self.window.select_rows(torch.from_numpy(indices).to(self.run.device))


class Job(NamedTuple):
    policy: Policy
    seeds: Sequence[int]
    prompts: Sequence[Prompt] = ()  # optionally one for each seed

    def split_evenly(self, count: int) -> list["Job"]:
        bounds = itertools.pairwise(len(self.seeds) * index // count for index in range(count + 1))
        return [Job(self.policy, self.seeds[start:end], self.prompts[start:end]) for start, end in bounds]


def run_episodes(job: Job, env_batch: envs.EnvBatch) -> Iterator[int]:
    """Run one episode for each reset seed until it terminates or times out. Yield the progress, in steps."""
    policy, seeds, prompts = job
    policy.reset(seeds, prompts)
    env_batch.reset(seeds)
    while len(env_batch.states):
        actions = policy.act(env_batch.states, env_batch.rewards)
        done = env_batch.step(actions)
        if done.any():
            policy.keep(~done)
        yield len(done) + int(done.sum()) * (policy.max_episode_steps - policy.timestep)  # an early end skips steps


def run_jobs(jobs: list[Job], is_repeatable: bool, label: str | None, trajectories: bool = False) -> list[Rollout]:
    """Run each job in batches on several threads, so that one batch's physics overlaps with another's model."""
    policy, is_finished = jobs[0].policy, threading.Event()
    worker_count, batch_size = min(torch.get_num_threads(), 8 if policy.run.device.type == "cpu" else 2), MAX_BATCH_SIZE
    if not is_repeatable:  # the simulator's instances may share their state
        worker_count = batch_size = 1

    def run_part(part: Job) -> Rollout:
        part, rollout = part._replace(policy=copy.copy(part.policy)), Rollout()
        batches = part.split_evenly(math.ceil(len(part.seeds) / batch_size))
        with closing(envs.EnvBatch(part.policy.run.env_config, len(batches[-1].seeds))) as env_batch:
            for batch in batches:
                for step_count in run_episodes(batch, env_batch):
                    progress_bar.update(step_count)
                    if is_finished.is_set():  # after Ctrl-C, or an error in another thread
                        return rollout
                rollout.add_episodes(env_batch.get_trajectories(), part.policy.prompted_step_count, trajectories)
        return rollout

    # The split depends only on the episode and thread counts, so an arm's result does not depend on the other arms.
    parts = [job.split_evenly(min(worker_count, math.ceil(len(job.seeds) / 8))) for job in jobs]
    total = sum(len(job.seeds) for job in jobs) * policy.max_episode_steps
    is_hidden = not (label and cli.is_interactive())
    with tqdm(desc=label, total=total, unit="step", unit_scale=True, leave=False, disable=is_hidden) as progress_bar:
        try:
            rollouts = iter(map_on_threads(run_part, list(itertools.chain(*parts)), worker_count))
        finally:
            is_finished.set()
    return [concatenate_rollouts([next(rollouts) for _ in job_parts]) for job_parts in parts]


def search_prompt(policy: Policy, search: Search, seed: int, progress: bool) -> Prompt:
    """Select a candidate by successive halving. The empty prompt is never eliminated before the last round."""
    candidates, is_repeatable = search.candidates, envs.is_repeatable(policy.run.env_config)
    totals, survivors = np.zeros(len(candidates)), np.arange(len(candidates))
    next_seed = (seed + 2000) * MAX_EPISODES  # disjoint from the evaluation's reset seeds
    for candidate_count, episode_count in SEARCH_ROUNDS:
        survivors = np.array([0, *sorted(survivors[1:], key=lambda index: -totals[index])[: candidate_count - 1]])
        seeds, next_seed = range(next_seed, next_seed + episode_count), next_seed + episode_count
        groups = survivors[:1], survivors[1:]  # the prompts in one batch must have equal lengths
        jobs = [Job(policy, [*seeds] * len(group), [candidates[i] for i in group for _ in seeds]) for group in groups]
        rollouts = run_jobs(jobs, is_repeatable, f"search among {candidate_count}" if progress else None)
        totals[survivors] += np.reshape(concatenate_rollouts(rollouts).returns, (-1, episode_count)).sum(1)
    winner = candidates[survivors[totals[survivors].argmax()]]
    record = {
        "episodes": sum(map(math.prod, SEARCH_ROUNDS)),
        "candidates": len(candidates),
        "target": winner.target_return,
        "rebased": winner.returns_to_go is None and len(winner.states) > 0,
    }
    return replace(winner, provenance=(winner.provenance or {}) | {"search": record})


def compare(
    run: RunSpec | Sequence[RunSpec] | None = None,
    arms: Sequence[str] | Mapping[str, Arm] = (),
    *,
    baseline: RunSpec | Sequence[RunSpec] | None = None,
    expert: DatasetSpec | Episodes | None = None,
    prompt_len: int = DEFAULT_PROMPT_LENGTH,
    segment: str | None = None,
    training_data: DatasetSpec | None = None,
    episodes: int = 100,
    seed: int = 0,
    target: float | Sequence[float] | None = None,
    cache: str = "exact",
    env: str | None = None,
    env_args: Mapping[str, object] | None = None,
    tasks: Sequence[int] | None = None,
    device: str | None = None,
    precision: str | None = None,
    trajectories: bool = False,
    progress: bool = False,
) -> report.Result:
    """Evaluate `none` and each arm on the same episodes, for one run or several. An arm is a name or a prompt."""
    runs, baseline_runs = load_run_groups(run, baseline, device, precision, env, env_args)
    named_arms = parse_arms(arms)
    first_seed = check_range("seed", seed, int, 0, cli.MAX_SEED) * MAX_EPISODES
    seeds = range(first_seed, first_seed + check_range("episodes", episodes, int, 1, MAX_EPISODES))
    targets = check_list("target", target) if np.iterable(target) else [target]
    task_indices = runs[0].env_config.resolve_tasks(tasks)
    is_repeatable = envs.is_repeatable(runs[0].env_config.select_task(task_indices[0]))

    results = []
    for each in runs + baseline_runs:
        inputs = PromptData(
            run=each, prompt_length=prompt_len, expert=expert, training_data=training_data, segment=segment, seed=seed
        )
        policies = {}
        for target_return, task, (name, arm) in itertools.product(targets, task_indices, named_arms.items()):
            policy = Policy(inputs.select_task(task).run, target=target_return, cache=cache)
            policy.set_arm(arm, inputs.select_task(task), progress)
            policies[policy.target, task, name] = policy
        jobs = [Job(policy, seeds) for policy in policies.values()]
        rollouts = run_jobs(jobs, is_repeatable, each.name if progress else None, trajectories)
        sources = {key: policy.prompt_source for key, policy in policies.items()}
        results.append(report.build_result(inputs, sources, rollouts, seeds, cache, is_repeatable))
    return report.pool_results(results[: len(runs)], results[len(runs) :]) if len(results) > 1 else results[0]


def parse_arms(arms: Any) -> dict[str, Arm]:
    names = [arms] if isinstance(arms, str) or not np.iterable(arms) else list(arms)
    if not all(isinstance(name, str) for name in names):
        raise UserError("arms must be a list of names, or a dict from names to prompts")
    named_arms = {"none": "none"} | {name: arms[name] if isinstance(arms, Mapping) else name for name in names}
    if named_arms["none"] != "none":
        raise UserError("the name none is reserved for the arm without a prompt")
    return dict(named_arms)


def parse_args(argv: list[str] | None) -> dict[str, Any]:
    parser = cli.Parser(__doc__)
    arm_help = " ".join(f"{name}: {function.__doc__}" for name, function in ARMS.items()).replace("%", "%%")
    parser.add_argument("run", nargs="*", help="run directories, one for each seed (default: the latest in runs/)")
    parser.add_list_argument("--baseline", metavar="RUN", help="the runs of another method, to compare with")
    parser.add_list_argument("--icl", nargs="*", dest="arms", metavar="ARM", help=f"default: paper. {arm_help}")
    parser.add_list_argument("--expert", metavar="FILE", help="files or dataset names (default: the matching expert)")
    parser.add_list_argument("--data", dest="training_data", metavar="FILE", help="for the arm own, if the files moved")
    parser.add_argument("--prompt-len", type=int, metavar="N", help="default: 20")
    parser.add_argument("--segment", metavar="EPISODE:STEP", help="the start of the expert segment (default: the best)")
    parser.add_argument("--episodes", type=int, metavar="N", help="for each arm and task (default: 100)")
    parser.add_argument("--seed", type=int, metavar="N", help="selects the reset seeds (default: 0)")
    parser.add_list_argument("--target", type=float, metavar="RETURN", help="target returns (default: the run's)")
    parser.add_argument("--cache", choices=("exact", "rolling"), help="default: exact")
    parser.add_env_arguments("the simulator to evaluate in (default: the run's)")
    parser.add_argument("--json", type=cli.make_output_path_parser(), help="write every return, and the protocol")
    parser.add_argument("--plot", type=cli.make_output_path_parser(*plots.SUFFIXES), help="plot scores and losses")
    parser.add_argument("--video", type=cli.make_output_path_parser(".gif"), help="render each arm's first episode")
    parser.add_device_arguments()
    options = {key: value for key, value in vars(parser.parse_args(argv)).items() if value is not None}
    if "arms" in options:
        options["arms"] = options["arms"] or ["paper"]
    elif unused := options.keys() & {"expert", "training_data", "segment"}:
        raise UserError(f"--{unused.pop().removeprefix('training_')} has no effect without --icl")
    return options | {"run": options["run"] or None, "env_args": dict(options["env_args"])}


def main(argv: list[str] | None = None) -> report.Result:
    options = parse_args(argv)
    paths = {flag: options.pop(flag) for flag in ("json", "plot", "video") if flag in options}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise UserError(f"--{' and --'.join(paths)} must name different files")
    load_options = [options.pop(key, None) for key in ("run", "baseline", "device", "precision", "env", "env_args")]
    runs, baseline_runs = load_run_groups(*load_options)
    if "plot" in paths:  # a missing dependency is reported before the rollouts
        plots.require_matplotlib()
    if "video" in paths:
        video.check_renderer(runs[0].env_config)
    result = compare(runs, baseline=baseline_runs or None, **options, progress=True)
    try:
        if "json" in paths:
            report.write_json(result, paths["json"])
        if "plot" in paths:
            plots.plot_result(result, runs, paths["plot"])
        if "video" in paths:
            video.write_video(result, runs[0], paths["video"])
    finally:
        cli.print_line(result)
    return result


if __name__ == "__main__":
    cli.run_main(main)
