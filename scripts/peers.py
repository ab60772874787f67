"""Other Decision Transformers, built at the paper's size, for bench.py to time.

bench.py starts this file as a process, under the Python that has the peer. Each line on stdin is a request:
"BENCHMARK PRECISION N". The response is a line with the mean seconds of N benchmarks.
A peer acts on recorded states, so its times leave out the simulator; bench.py adds that.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import h5py
import numpy as np
import torch

Benchmarks = dict[str, Callable[[], object]]
CONTEXT_LENGTH, BATCH_SIZE = 50, 64


def build_transformers_benchmarks(table: dict[str, np.ndarray], device: torch.device) -> Benchmarks:
    """The model in a minimal loop: a batch is one gather, and the evaluation window is not rebuilt."""
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    states, actions, returns = (
        torch.from_numpy(table[key]).to(device) for key in ("observations", "actions", "rewards")
    )
    config = DecisionTransformerConfig(state_dim=states.size(1), act_dim=actions.size(1), max_ep_len=1000)
    model = DecisionTransformerModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4)

    def predict_actions(rows: torch.Tensor, model: Callable = model) -> torch.Tensor:
        inputs = {"states": states[rows], "actions": actions[rows], "returns_to_go": returns[rows, None]}
        return model(**inputs, timesteps=rows % 1000, attention_mask=torch.ones_like(rows)).action_preds

    def train(forward: Callable = model) -> None:
        rows = torch.randint(len(states) - CONTEXT_LENGTH, (BATCH_SIZE, 1), device=device) + torch.arange(
            CONTEXT_LENGTH, device=device
        )
        model.train()
        optimizer.zero_grad()
        (predict_actions(rows, forward) - actions[rows]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()

    @torch.no_grad()
    def act() -> None:
        if model.training:
            model.eval()
        predict_actions(torch.arange(CONTEXT_LENGTH, device=device)[None])[0, -1].float().cpu().numpy()

    return {"train": train, "act": act, "compiled": partial(train, torch.compile(model, dynamic=False))}


def build_d3rlpy_benchmarks(table: dict[str, np.ndarray], device: torch.device) -> Benchmarks:
    import d3rlpy

    dataset = d3rlpy.dataset.MDPDataset(**table)
    config = d3rlpy.algos.DecisionTransformerConfig(
        context_size=CONTEXT_LENGTH,
        batch_size=BATCH_SIZE,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True),
    )
    algorithm = config.create(device=f"{device.type}:{device.index or 0}")
    algorithm.build_with_dataset(dataset)
    actor = algorithm.as_stateful_wrapper(target_return=3600)

    def act() -> None:
        if actor._timestep > 900:
            actor._timestep = CONTEXT_LENGTH  # stay inside its timestep table, with the window full
        actor.predict(table["observations"][0], 1.0)

    for _ in range(CONTEXT_LENGTH):
        act()
    return {"train": lambda: algorithm.update(dataset.sample_trajectory_batch(BATCH_SIZE, CONTEXT_LENGTH)), "act": act}


def main() -> None:
    name, path, threads, device = *sys.argv[1:4], torch.device(sys.argv[4])
    responses, sys.stdout = sys.stdout, sys.stderr  # the peer's own output is not a response
    torch.set_num_threads(int(threads))
    with h5py.File(path) as file:
        table = {key: file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")}
    benchmarks = {"transformers": build_transformers_benchmarks, "d3rlpy": build_d3rlpy_benchmarks}[name](table, device)
    for line in sys.stdin:
        kind, precision, count = line.split()
        start = time.perf_counter()
        for _ in range(int(count)):
            with torch.autocast(device.type, torch.bfloat16, precision == "bf16"):
                benchmarks[kind]()
        torch.get_device_module(device).synchronize()
        print((time.perf_counter() - start) / int(count), file=responses, flush=True)


if __name__ == "__main__":
    main()
