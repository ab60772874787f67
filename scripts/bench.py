"""Time icdt beside transformers' Decision Transformer and d3rlpy's, on hopper-medium-sim.

    python -m icdt bench [train] [evaluate] [load] [commands] [--d3rlpy path/to/its/python] [--run RUN]

The implementations are interleaved, and each figure is a median over the rounds. Run it on an idle machine.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import torch

import data
import prompt
import train
from icdt import UserError, checkpoint, cli
from icdt.datasets import registry, synthetic
from icdt.device import select_device
from icdt.envs import TRAJECTORY_KEYS, make_env
from icdt.recipes import FAST, PAPER, Recipe

DATASET = "hopper-medium-sim"
BENCHMARKS = ("train", "evaluate", "load", "commands")
STEP_COUNTS = {"cpu": 4, "cuda": 100, "mps": 20}  # training steps in one round
Timers = dict[str, Callable[[], float]]  # by "NAME PRECISION ..."; each returns seconds
Peers = dict[str, subprocess.Popen]


def measure_seconds(function: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def print_timings(title: str, timers: Timers, round_count: int) -> None:
    """Print each median time, and its speedup over the fastest peer at the same precision."""
    rounds = [[timer() for timer in timers.values()] for _ in range(round_count)]  # the median omits a cold first round
    times = dict(zip(timers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    cli.print_line(f"\n{title}")
    for name, seconds in times.items():
        peers = [
            x
            for other, x in times.items()
            if other.startswith(("transformers", "d3rlpy")) and other.split()[1] == name.split()[1]
        ]
        cli.print_line(f"  {name:44}{1000 * seconds:10.3f} ms" + (f"{min(peers) / seconds:8.1f}x" if peers else ""))


def make_peer_timers(peers: Peers, benchmark: str, precisions: list[str], count: int, overhead: float = 0) -> Timers:
    def request_timing(name: str, precision: str) -> float:
        stdin, stdout = peers[name].stdin, peers[name].stdout
        assert stdin and stdout
        print(benchmark, precision, count, file=stdin, flush=True)
        if not (response := stdout.readline()):
            raise UserError(f"{name} failed in the benchmark {benchmark}; its command was {peers[name].args!r}")
        return float(response) + overhead

    # d3rlpy has no bf16 mode, since its results pass through numpy, and compiles only on CUDA.
    pairs = [
        (name, x) for name in peers for x in precisions if name != "d3rlpy" or (x == "fp32" and benchmark != "compiled")
    ]
    return {f"{name} {precision} {benchmark}": partial(request_timing, name, precision) for name, precision in pairs}


def time_command(*arguments: object) -> float:
    command = [*cli.PYTHON_COMMAND, "-m", "icdt", *map(str, arguments)]
    return measure_seconds(
        partial(subprocess.run, command, env=cli.get_subprocess_environment(), capture_output=True, check=True)
    )


def time_evaluation(run: Path, flags: str, directory: Path) -> tuple[float, int]:
    """Return the seconds of the whole command, and the number of steps in its reported episodes."""
    seconds = time_command("evaluate", run, *flags.split(), "--json", directory / "result.json")
    return seconds, sum(
        sum(arm["lengths"]) for arm in json.loads((directory / "result.json").read_bytes())["arms"].values()
    )


def benchmark_training(
    peers: Peers, device: torch.device, precisions: list[str], round_count: int, use_compile: bool
) -> None:
    episodes, count = data.load(DATASET, "hopper"), STEP_COUNTS[device.type]

    def make_timer(recipe: Recipe, precision: str, use_compile: bool, count: int) -> Callable[[], float]:
        run = train.create_run(
            recipe, episodes, checkpoint.build_dataset_metadata(episodes, registry.resolve_files(DATASET)), 0
        )
        run.move_to_device(device, precision)
        update_model = train.create_update_function(
            run.model.train(), train.create_optimizers(run.model, recipe), recipe, use_compile
        )

        def take_step() -> None:
            steps, mask = data.get_batch(episodes, run.normalizer, recipe, recipe.batch_size)
            update_model(steps.to(device), mask.to(device))

        return partial(measure_seconds, take_step, count)

    timers = make_peer_timers(peers, "train", precisions, count)
    timers |= {f"icdt {precision}": make_timer(PAPER, precision, False, count) for precision in precisions}
    print_timings("A training step of the recipe paper", timers, round_count)
    if use_compile:
        timers = make_peer_timers(peers, "train", precisions[-1:], count) | make_peer_timers(
            peers, "compiled", precisions[-1:], count
        )
        print_timings(
            "The same with --compile",
            timers | {f"icdt {precisions[-1]}": make_timer(PAPER, precisions[-1], True, count)},
            round_count,
        )
    print_timings(
        "A step of the recipe fast",
        {f"icdt {precisions[-1]}": make_timer(FAST, precisions[-1], False, 4 * count)},
        round_count,
    )


def benchmark_evaluation(
    peers: Peers, device: torch.device, precisions: list[str], round_count: int, run: Path | None, directory: Path
) -> None:
    flags = f"--device {device}"
    if not run:  # a barely trained Hopper that cannot terminate
        time_command("train", "--env", DATASET, "--steps", 1, "--out", run := directory / "untrained")
        flags += " --env-arg terminate_when_unhealthy=false --env-arg max_episode_steps=250"
    env, actions = (
        make_env("hopper", terminate_when_unhealthy=False),
        iter(data.load(DATASET, "hopper").actions.numpy()),
    )
    env.reset(seed=0)
    timers = make_peer_timers(
        peers, "act", precisions, 200, overhead=measure_seconds(lambda: env.step(next(actions)), 200)
    )

    @cache  # each command is run once
    def time_step(options: str) -> float:
        seconds, step_count = time_evaluation(run, f"{flags} --precision {options}", directory)
        return seconds / step_count

    cases = [
        f"{precision} {options}"
        for precision in precisions
        for options in ("--cache exact", "--icl", "--cache rolling")
    ]
    timers |= {f"evaluate.py {case}": partial(time_step, case) for case in cases}
    print_timings("An evaluation step of one episode, with the simulator and icdt's start-up", timers, round_count)


def benchmark_loading(directory: Path, round_count: int) -> None:
    def write_tiled_dataset(tile_count: int, compression: str | None) -> int:
        with h5py.File(*registry.fetch_dataset(DATASET)) as source, h5py.File(path, "w") as file:
            for key in TRAJECTORY_KEYS:
                file.create_dataset(key, data=np.concatenate([source[key][:]] * tile_count), compression=compression)
            return sum(file[key].nbytes for key in file)

    def read_arrays() -> list[np.ndarray]:
        with h5py.File(path) as file:
            return [file[key][:] for key in TRAJECTORY_KEYS]

    path = directory / "large.hdf5"
    write_tiled_dataset(1, "gzip")
    functions = {
        "h5py reads five arrays": read_arrays,
        "icdt loads, finds the segment": lambda: prompt.cut(data.load(path, "hopper")),
    }
    print_timings(
        "A gzip file of 1M steps", {name: partial(measure_seconds, x) for name, x in functions.items()}, round_count
    )
    if sys.platform == "linux":
        size = write_tiled_dataset(10, None)
        script = (
            "import re, sys; from icdt import data, envs, prompt\n"
            "get_peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024\n"
            "envs.make_env('hopper'); idle = get_peak(); episodes = data.load(sys.argv[1], 'hopper')\n"
            "data.Normalizer.fit(episodes); prompt.cut(episodes); print(get_peak() - idle)"
        )
        peak = int(
            subprocess.check_output([*cli.PYTHON_COMMAND, "-c", script, path], env=cli.get_subprocess_environment())
        )
        cli.print_line(f"\nPeak memory for 10M steps: {peak / 1e6:.0f} MB above idle, {peak / size:.2f}x the arrays")


def benchmark_commands(directory: Path) -> None:
    cli.print_line("\nWhole commands, on barely trained models")
    for name, evaluations in {
        "hopper-medium-sim": ["--episodes 1", "--episodes 1000 --cache rolling"],
        "cheetah-vel-sim": ["--episodes 1 --icl paper wrong"],
    }.items():
        registry.resolve_files(name)
        command = f"train --env {name} --steps 50"
        cli.print_line(f"  {command:60}{time_command(*command.split(), '--out', directory / name):6.1f} s")
        for flags in evaluations:
            seconds, step_count = time_evaluation(directory / name, flags, directory)
            cli.print_line(f"  {'evaluate ' + flags:60}{seconds:6.1f} s for {step_count:,} steps")


@torch.no_grad()
def print_validation_errors(run_directories: list[Path], directory: Path) -> None:
    shard = synthetic.generate_shard("hopper-medium", synthetic.load_policy("hopper-medium"), None, 20_000, 25, seed=1)
    synthetic.write_episodes(directory / "validation.hdf5", shard)
    episodes = data.load(directory / "validation.hdf5", "hopper")
    for run in map(checkpoint.load_checkpoint, run_directories):
        if run.dataset["name"] != DATASET:
            raise UserError(f"{run.name} was not trained on {DATASET}")
        steps, mask = data.gather_windows(
            episodes, run.normalizer, torch.arange(0, len(episodes), 50), run.recipe.context_length
        )
        cli.print_line(
            f"{run.name}: held-out action error {train.compute_action_loss(run.model(steps), steps, mask):.4f}"
        )


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="the Python of a venv that has d3rlpy and h5py")
    parser.add_argument("--run", type=cli.parse_path, help="a trained Hopper run, to time evaluate.py on")
    parser.add_argument("--rounds", type=cli.make_range_parser(int, 3, 1000), default=3, help="default: 3")
    parser.add_argument("--compile", action="store_true", help="also time compiled training steps")
    parser.add_list_argument("--held-out", type=cli.parse_path, metavar="RUN", help="only print these runs' errors")
    parser.add_device_arguments()
    args = parser.parse_args(argv)
    if set(args.parts) - set(BENCHMARKS):
        raise UserError(f"the parts are {', '.join(BENCHMARKS)}")
    parts = args.parts or (() if args.held_out else BENCHMARKS)
    device, precision = select_device(args.device, args.precision)
    precisions, thread_count = list(dict.fromkeys(["fp32", precision])), torch.get_num_threads()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    cli.print_line(f"{platform.machine()}, {thread_count} threads, {hardware}, torch {torch.__version__}")

    environment = {key: value for key, value in os.environ.items() if key not in ("GOMP_SPINCOUNT", "KMP_BLOCKTIME")}
    peers, pipe = {}, subprocess.PIPE
    for name, python in {"transformers": find_spec("transformers") and sys.executable, "d3rlpy": args.d3rlpy}.items():
        if python and {"train", "evaluate"} & set(parts):
            command = [
                python,
                "-P",
                Path(__file__).with_name("peers.py"),
                name,
                *registry.fetch_dataset(DATASET),
                str(thread_count),
                str(device),
            ]
            peers[name] = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=environment
            )
    with tempfile.TemporaryDirectory() as directory:
        if "train" in parts:
            benchmark_training(peers, device, precisions, args.rounds, args.compile)
        if "evaluate" in parts:
            benchmark_evaluation(peers, device, precisions, args.rounds, args.run, Path(directory))
        for process in peers.values():
            process.communicate()
        if args.held_out:
            print_validation_errors(args.held_out, Path(directory))
        if "load" in parts:
            benchmark_loading(Path(directory), args.rounds)
        if "commands" in parts:
            benchmark_commands(Path(directory))
