"""The paper's Table 1, with training seeds, intervals and controls.

    python -m icdt reproduce          the real D4RL files and the paper's recipe
    python -m icdt reproduce --sim    the -sim datasets and the recipe fast

A job is one task and one training seed: train.py, and then evaluate.py with every arm.
Finished jobs are skipped, and an interrupted job resumes from its checkpoint.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

import data
import prompt
from icdt import UserError, checkpoint, cli, envs, files, recipes
from icdt.datasets import registry
from icdt.device import select_device
from icdt.report import Record
from scripts.table import PUBLISHED_RETURNS, write_tables

FAMILY_TASKS = ("cheetah-vel-expert", "cheetah-vel-medium", "cheetah-vel-levels")


class Job(NamedTuple):
    task: str  # such as hopper-medium
    seed: int
    data: str
    expert: str
    run_directory: Path

    @property
    def result_path(self) -> Path:
        return self.run_directory.with_name(f"{self.run_directory.name}.json")


def create_job(task: str, seed: int, args: argparse.Namespace) -> Job:
    config, name = envs.parse_env_name(task), task + args.suffix
    dataset: object = name
    expert: object = registry.get_expert_dataset([name])
    if args.samples:  # Prompt-DT's files serve as both, since some of their tasks are held out
        expert = (
            args.samples / "*.pkl" if config.family else registry.get_sample_path(args.samples, f"{config.name}-expert")
        )
    if args.samples and not args.sim:
        dataset = expert if config.family else registry.get_sample_path(args.samples, task)
    return Job(task, seed, str(dataset), str(expert), args.out / f"{name}-seed{seed}")


@cache
def compute_hashes(spec: str, task: str) -> tuple[str, set[str]]:
    """Return the combined hash of the training files, and the hash of every file."""
    config = envs.parse_env_name(task)
    hashes = {file: files.compute_sha256(file.path) for file in registry.resolve_files(spec, config)}
    return data.combine_hashes([hashes[x] for x in registry.filter_training_files([*hashes], config)]), {
        *hashes.values()
    }


def check_protocol(path: Path, found: Record, expected: Record) -> None:
    if changed := [key for key in expected if found.get(key) != expected[key]]:
        raise UserError(f"{path} was made with other {', '.join(changed)}; choose another --out")


def load_result(job: Job, expected: Record) -> Record | None:
    """Return the job's saved result. One from another protocol or other code is neither pooled nor overwritten."""
    if not job.result_path.exists():
        return None
    try:
        result = json.loads(job.result_path.read_bytes())
        found = result["training"] | {
            "data": result["data"]["sha256"],
            "episodes": result["seeds"]["count"],
            "arms": list(result["arms"]),
        }
        found |= {
            "cache": result["cache"],
            "evaluation source": result.get("source"),
            "evaluation precision": result["precision"],
        }
        prompts = [
            item for section in result.get("tasks", {"": result}).values() for item in section["prompts"].items()
        ]
        experts = {(each["origin"] or {}).get("sha256") for arm, each in prompts if arm != "own"} - {None}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{job.result_path} is not a job's result; delete it to run the job again") from error
    found["expert data"] = not experts or experts <= compute_hashes(job.expert, job.task)[1]
    check_protocol(
        job.result_path, found, expected | {"data": compute_hashes(job.data, job.task)[0], "expert data": True}
    )
    return dict(result)


def run_jobs(jobs: list[Job], training_flags: Record, evaluation_flags: Record, worker_count: int) -> list[Job]:
    """Run each command in a subprocess, so that a failure affects no other job. Return the failed jobs."""
    environment = cli.get_subprocess_environment(OMP_NUM_THREADS=str(max(1, torch.get_num_threads() // worker_count)))

    def run_job(job: Job) -> bool:
        flags = {"env": job.task, "data": job.data, "seed": job.seed, "out": job.run_directory, "resume": True}
        commands = [["train", *cli.format_flags(training_flags | flags)]]
        flags = {"expert": job.expert, "seed": job.seed, "json": job.result_path}
        commands.append(["evaluate", str(job.run_directory), *cli.format_flags(evaluation_flags | flags)])
        for command in commands:
            if signals:
                return False
            with tempfile.TemporaryFile() as log:
                process = subprocess.Popen(
                    [*cli.PYTHON_COMMAND, "-m", "icdt", *command],
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    env=environment,
                )
                while process.poll() is None and not signals:
                    time.sleep(0.1)
                process.terminate()  # train.py saves first
                if process.wait() and not signals:
                    log.seek(0)
                    cause = log.read().decode(errors="replace").rpartition("error: ")[2][-500:].strip()
                    print(
                        f"{job.run_directory.name} failed in {command[0]}: {cause or process.returncode}",
                        file=sys.stderr,
                    )
                    return False
        if not signals:
            cli.print_line(f"{job.run_directory.name} is finished")
        return True

    with cli.defer_signals() as signals, ThreadPoolExecutor(worker_count) as pool:
        failed_jobs = [job for job, succeeded in zip(jobs, pool.map(run_job, jobs), strict=True) if not succeeded]
    if signals:
        raise cli.InterruptedBySignal("stopped; the same command resumes", signals)
    return failed_jobs


def parse_shard(text: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N - 1, not {text}")
    return slice(int(match[1]), None, int(match[2]))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser, all_tasks, make_range_parser = (
        cli.Parser(__doc__),
        [*PUBLISHED_RETURNS, *FAMILY_TASKS],
        cli.make_range_parser,
    )
    parser.add_argument("--sim", action="store_true", help="train on the -sim datasets")
    parser.add_argument("--samples", type=cli.parse_path, metavar="DIR", help="real samples; with --sim, as prompts")
    recipes.add_recipe_arguments(parser, "paper; with --sim or --samples fast, or multitask for cheetah-vel")
    parser.add_list_argument("--tasks", choices=all_tasks, help="default: the paper's six")
    parser.add_list_argument("--icl", choices=prompt.ARMS, metavar="ARM", help="default: all but the searches")
    parser.add_argument("--seeds", type=make_range_parser(int, 1, 1000), default=3, help="training seeds (default: 3)")
    parser.add_argument("--episodes", type=make_range_parser(int, 1, 10_000), default=100, help="default: 100")
    parser.add_argument("--cache", choices=("exact", "rolling"), default="exact", help="default: exact")
    parser.add_argument("--jobs", type=make_range_parser(int, 1, 1024), help="in parallel (default: cores; on a GPU 1)")
    parser.add_argument("--shard", type=parse_shard, default=slice(None), metavar="I/N", help="jobs I, I + N, ...")
    parser.add_argument("--out", type=cli.parse_path, help="the result directory (default: runs/table-DATA-RECIPE)")
    parser.add_device_arguments()
    args = parser.parse_args(argv)
    args.suffix = "-sim" if args.sim else "-sample" if args.samples else ""
    args.tasks = [task for task in all_tasks if task in (args.tasks or PUBLISHED_RETURNS)]
    args.is_family = args.tasks[-1] in FAMILY_TASKS
    has_family_data = args.sim or (args.samples and args.tasks[-1] == FAMILY_TASKS[0])
    if args.is_family and (args.tasks[0] in PUBLISHED_RETURNS or not has_family_data):
        raise UserError("cheetah-vel needs a table of its own, with --sim, or as cheetah-vel-expert with --samples DIR")
    args.recipe = args.recipe or ("multitask" if args.is_family else "fast" if args.suffix else "paper")
    args.out = args.out or checkpoint.RUNS_DIRECTORY / f"table{args.suffix or '-d4rl'}-{args.recipe}"
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    recipe = recipes.apply_overrides(recipes.RECIPES[args.recipe], args)
    device, precision = select_device(args.device, args.precision)
    valid_arms = [x for x in prompt.ARMS if {"retrieve": recipe.neighbor_count, "wrong": args.is_family}.get(x, True)]
    if invalid_arms := {*(args.icl or ())} - {*valid_arms}:
        raise UserError(f"invalid arm {invalid_arms.pop()}: retrieve needs --recipe prompted, and wrong a family")
    default_arms = ["paper", "own", "wrong"] if args.is_family else [arm for arm in valid_arms if "search" not in arm]
    arms = [arm for arm in valid_arms if arm == "none" or arm in (args.icl or default_arms)]
    if {*arms} - {
        "none",
        "sliding",
        "retrieve",
        "search-target",
    }:  # a prompt that is too long is refused before training
        prompt.Prompt(states=range(prompt.DEFAULT_PROMPT_LENGTH)).get_history_length(recipe.context_length)

    compute_hashes.cache_clear()
    settings = recipes.serialize_recipe(recipe) | {"precision": precision, "sampler": [data.SAMPLER_VERSION]}
    settings["source"] = [files.compute_source_hash("model", "data", "train")]
    expected = settings | {
        "episodes": args.episodes,
        "arms": arms,
        "cache": args.cache,
        "evaluation precision": precision,
    }
    expected["evaluation source"] = files.compute_source_hash("model", "prompt", "evaluate")
    jobs, failed_jobs = [create_job(task, seed, args) for seed in range(args.seeds) for task in args.tasks], []
    if pending_jobs := [job for job in jobs[args.shard] if not load_result(job, expected)]:
        for path in (job.run_directory / checkpoint.CHECKPOINT_FILENAME for job in pending_jobs):
            if path.exists():  # train.py would resume with the stored recipe
                check_protocol(path.parent, checkpoint.load_checkpoint(path).settings, settings)
        worker_count = min(len(pending_jobs), args.jobs or (torch.get_num_threads() if device.type == "cpu" else 1))
        cli.print_line(f"{len(pending_jobs)} of {len(jobs)} jobs to run, {worker_count} at a time")
        flags = {"device": args.device, "precision": precision}
        training_flags = flags | {"recipe": args.recipe} | {key: repr(settings[key]) for key in recipes.FLAG_KEYS}
        evaluation_flags = flags | {"episodes": args.episodes, "cache": args.cache, "icl": arms}
        failed_jobs = run_jobs(pending_jobs, training_flags, evaluation_flags, worker_count)

    with files.lock_file(args.out / "table"):  # shards may finish at the same time
        results: dict[str, dict[int, Record]] = {}
        for job in sorted(jobs):
            if result := load_result(job, expected):
                results.setdefault(job.task, {})[job.seed] = result
        if results:
            cli.print_line(write_tables(results, args.suffix, len(jobs), args.out))
    if failed_jobs:
        raise UserError(f"{len(failed_jobs)} of {len(jobs)} jobs failed; the same command retries them")
