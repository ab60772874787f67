"""Import a Decision Transformer from transformers or from the official code, as a run that evaluate.py can use.

    python -m icdt convert path/to/model --env hopper-medium

Neither format stores the state statistics or the context length. The statistics come from the dataset named.
"""

import json
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

import data
from icdt import UserError, checkpoint, cli, files
from icdt.datasets import registry
from icdt.recipes import Recipe
from icdt.runs import check_env_compatibility
from model import DecisionTransformer
from train import compute_action_loss

# The keys of a transformers config that change the function, with the values of model.py, which are also the defaults.
SUPPORTED_CONFIG = {
    "model_type": "decision_transformer",
    "activation_function": "relu",
    "action_tanh": True,
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
TOP_LEVEL_KEY_MAP = {"embed_ln": "embed_norm", "ln_f": "final_norm", "predict_action.0": "head"}
BLOCK_KEY_MAP = {
    "ln_1": "attention_norm",
    "attn.c_proj": "attention.out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down",
}
NUMPY_GLOBALS = ["numpy.dtype", "numpy.ndarray"]
NUMPY_GLOBALS += [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]
UNUSED_KEY_PATTERN = re.compile(r"(wte|wpe|predict_state|predict_return)\..*|h\.\d+\.attn\.(masked_)?bias")


def rename_weights(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights under the names of model.py."""
    weights = {}
    for key, value in state_dict.items():
        key = re.sub(r"^(encoder|transformer)\.", "", key)
        layer, _, kind = key.rpartition(".")
        if UNUSED_KEY_PATTERN.fullmatch(key):
            continue
        if block := re.fullmatch(r"h\.(\d+)\.(.+)", layer):
            value = value.t()  # GPT-2 stores its matrices transposed
            if block[2] == "attn.c_attn":
                for name, part in zip(("query", "key", "value"), value.chunk(3), strict=True):
                    weights[f"blocks.{block[1]}.attention.{name}.{kind}"] = part
            else:
                weights[f"blocks.{block[1]}.{BLOCK_KEY_MAP.get(block[2], block[2])}.{kind}"] = value
        else:
            weights[f"{TOP_LEVEL_KEY_MAP.get(layer, layer)}.{kind}"] = value
    if "encoder.wpe.weight" in state_dict:  # transformers adds position 0 to every token; the official code adds none
        weights["embed_norm.bias"] = weights["embed_norm.bias"].float() + state_dict["encoder.wpe.weight"][0]
    return weights


def build_model(state_dict: dict[str, Tensor], context_length: int, n_head: int) -> tuple[DecisionTransformer, Recipe]:
    weights = rename_weights(state_dict)
    max_timestep, n_embd = weights["embed_timestep.weight"].shape
    if n_embd % n_head:
        raise UserError(f"the embedding dimension {n_embd} is not a multiple of --n-head {n_head}")
    n_layer = sum(key.endswith(".up.weight") for key in weights)
    recipe = Recipe(step_count=0, context_length=context_length, n_layer=n_layer, n_head=n_head, n_embd=n_embd)
    dims = (weights[f"embed_{name}.weight"].size(1) for name in ("state", "action"))
    model = DecisionTransformer(recipe, next(dims), next(dims), max_timestep)
    if mismatched := sorted(weights.keys() ^ model.state_dict().keys()):
        raise ValueError(f"unexpected or missing weights: {', '.join(mismatched)}")
    model.load_state_dict(weights)
    return model.eval(), recipe


def extract_state_dict(saved: Mapping) -> dict[str, Tensor]:
    """Find the weights inside a training checkpoint's dicts, and remove a wrapper's prefix such as `module.`."""

    def flatten_tensors(values: Mapping, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for key, value in values.items():
            if isinstance(value, Mapping):
                yield from flatten_tensors(value, f"{prefix}{key}.")
            elif isinstance(value, Tensor):
                yield f"{prefix}{key}", value

    weights = dict(flatten_tensors(saved))
    prefixes = [match[1] for key in weights if (match := re.fullmatch(r"(|.*\.)embed_timestep\.weight", key))]
    if len(prefixes) != 1:
        raise ValueError(f"expected one embed_timestep.weight, found {len(prefixes)} among {', '.join(weights)}")
    return {key.removeprefix(prefixes[0]): value for key, value in weights.items() if key.startswith(prefixes[0])}


def read_weights(source: Path, n_head: int | None) -> tuple[dict[str, Tensor], int]:
    """Return the weights and the number of heads, which their shapes do not determine."""
    names = ("model.safetensors", "pytorch_model.bin")
    path = next((source / name for name in names if (source / name).is_file()), source)
    if not path.is_file():
        raise UserError(f"{source} is neither a file of weights nor a directory with {' or '.join(names)}")
    if path.suffix == ".safetensors":
        try:
            import safetensors.torch

            weights = safetensors.torch.load_file(path)
        except ImportError:
            raise UserError(f"reading {path.name} needs safetensors: pip install safetensors") from None
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    else:
        with torch.serialization.safe_globals([(IgnoredValue, name) for name in NUMPY_GLOBALS]):
            weights = torch.load(path, map_location="cpu", weights_only=True)
    weights = extract_state_dict(weights)
    if "encoder.wpe.weight" not in weights or not path.with_name("config.json").exists():
        return weights, n_head or 1
    config = json.loads(path.with_name("config.json").read_bytes())
    for key, value in (SUPPORTED_CONFIG | {"n_inner": 4 * config.get("hidden_size", 128)}).items():
        if config.get(key) not in (None, value):
            raise UserError(f"config.json sets {key} to {config[key]!r}, and only {value!r} is implemented")
    if n_head not in (None, config.get("n_head", 1)):
        raise UserError(f"--n-head {n_head} contradicts config.json")
    return weights, config.get("n_head", 1)


class IgnoredValue:
    """Replaces NumPy's objects in a checkpoint, so that loading it calls nothing in NumPy."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


@torch.no_grad()
def select_normalizer(run: checkpoint.Run, episodes: data.Episodes, raw_states: bool) -> data.Normalizer:
    """Return the requested normalizer, unless the model predicts the data's actions clearly better with the other."""
    zeros = torch.zeros_like(run.normalizer.state_mean)
    normalizers = {
        "standardized": run.normalizer,
        "raw": run.normalizer._replace(state_mean=zeros, state_std=zeros + 1),
    }
    starts, errors = torch.linspace(0, len(episodes) - 1, 64, dtype=torch.float64).long(), {}
    for name, normalizer in normalizers.items():
        steps, mask = data.gather_windows(episodes, normalizer, starts, min(run.recipe.context_length, 50))
        steps = steps._replace(timesteps=steps.timesteps.clamp(max=run.model.max_timestep - 1))
        errors[name] = float(compute_action_loss(run.model(steps), steps, mask))
    summary = f"action error on {episodes.name}: " + ", ".join(
        f"{x:.4f} with {name} states" for name, x in errors.items()
    )
    requested, other = ("raw", "standardized") if raw_states else ("standardized", "raw")
    variance = float(steps.actions[mask].var(0).mean())
    if errors[other] < min(0.8 * errors[requested], variance):
        raise UserError(f"this model takes {other} states ({summary}). {'Drop' if raw_states else 'Add'} --raw-states")
    cli.print_line(f"{summary}; predicting the mean action gives {variance:.4f}")
    return normalizers[requested]


def main(argv: list[str] | None = None) -> None:
    parser, make_range_parser = cli.Parser(__doc__), cli.make_range_parser
    parser.add_argument("source", type=cli.parse_path, help="a directory from save_pretrained, or a state_dict file")
    parser.add_data_arguments()
    parser.add_argument("--context", type=make_range_parser(int, 1, 2048), default=20, help="as trained (default: 20)")
    parser.add_argument("--n-head", type=make_range_parser(int, 1, 64), help="without a config.json (default: 1)")
    parser.add_argument("--return-scale", type=make_range_parser(float, 1e-9, 1e12), default=1e3, help="default: 1000")
    parser.add_argument("--raw-states", action="store_true", help="the model was trained on unnormalized states")
    parser.add_argument("--out", type=cli.parse_path, help="the run directory (default: runs/DATASET-imported)")
    args = parser.parse_args(argv)
    try:
        weights, n_head = read_weights(args.source, args.n_head)
        model, recipe = build_model(weights, args.context, n_head)
    except pickle.UnpicklingError as error:
        raise UserError(f"{args.source} is not a plain state_dict, and pickled code is never loaded") from error
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError, EOFError, IndexError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UserError(
            f"the layout of {args.source} is not supported; expected the official or transformers' ({cause})"
        ) from error

    config, sources = registry.resolve_dataset(args.env, dict(args.env_args), args.data)
    episodes, ones = data.load(registry.filter_training_files(sources, config), config), torch.ones(model.action_dim)
    # These models' actions go to the simulator unscaled.
    normalizer = data.Normalizer.fit(episodes)._replace(
        return_scale=torch.tensor(args.return_scale), action_low=-ones, action_high=ones
    )
    dataset = checkpoint.build_dataset_metadata(episodes, sources)
    run = checkpoint.Run(
        model=model,
        normalizer=normalizer,
        train_env_config=config,
        dataset=dataset,
        recipe=recipe,
        recipe_name="imported",
    )
    check_env_compatibility(run)
    run.normalizer = select_normalizer(run, episodes, args.raw_states)
    directory = args.out or checkpoint.RUNS_DIRECTORY / f"{dataset['name']}-imported"
    with files.lock_file(directory / checkpoint.CHECKPOINT_FILENAME, blocking=False):
        checkpoint.check_output_directory(directory, "choose another --out")
        checkpoint.save_checkpoint(run, directory)
    cli.print_line(f"{directory}: {recipe.n_layer} layers, context {recipe.context_length}")
