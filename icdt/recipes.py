"""The presets of `train.py --recipe`, and the flags that override their values."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from icdt import UserError, cli
from model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Recipe(ModelConfig):
    """The defaults are the official Decision Transformer's. A field added here becomes a flag, as in ModelConfig."""

    step_count: int = 100_000
    batch_size: int = 64
    lr: float = 1e-4
    warmup_steps: int = 10_000
    weight_decay: float = 1e-4
    max_grad_norm: float = 0.25
    # Beyond the paper. A checkpoint without one of these was trained with its default.
    decay_fraction: float = 0.0  # the learning rate falls linearly to zero over this final fraction of the steps
    averaging_exponent: int = 0  # above 0, an average of the weights is saved (see optim.update_weight_average)
    use_muon: bool = False  # for the matrices in the blocks, in place of AdamW
    variable_window_length: bool = False  # this and the next four are explained in data.py
    rank_exponent: float = 0.0
    oversample_episode_starts: bool = False
    prompt_length: int = 0
    augmentation_std: float = 0.0
    loss_power: int = 2  # at 1 the model selects one of several gaits, which a squared error would blend
    neighbor_count: int = 0  # above 0, the auxiliary loss of retrieval.py is added
    eval_every: int = 0  # above 0, the interval in steps between validations

    def get_learning_rate(self, step: int) -> float:
        decay = (self.step_count - step) / (self.decay_fraction * self.step_count) if self.decay_fraction else 1
        return self.lr * min((step + 1) / max(1, self.warmup_steps), 1, decay)


PAPER = Recipe()
FAST = Recipe(
    step_count=3000,
    batch_size=8,
    dropout=0.0,
    lr=2e-3,
    warmup_steps=100,
    averaging_exponent=5,
    use_muon=True,
    timestep_init_std=0.02,
    variable_window_length=True,
    rank_exponent=3.0,
)
PROMPTED = replace(
    FAST, step_count=4000, decay_fraction=0.8, averaging_exponent=0, n_head=4, lr=3e-3, neighbor_count=64
)
MULTITASK = replace(
    FAST,
    step_count=2000,
    batch_size=16,
    decay_fraction=0.8,
    averaging_exponent=0,
    context_length=30,
    n_layer=2,
    n_head=4,
    variable_window_length=False,
    rank_exponent=0.0,
    oversample_episode_starts=True,
    prompt_length=20,
    augmentation_std=0.2,
    loss_power=1,
)
RECIPES = {"fast": FAST, "paper": PAPER, "prompted": PROMPTED, "multitask": MULTITASK}

# A field's key in flags, checkpoints and results, where it differs from the field's name.
STORED_KEYS = {
    "step_count": "steps",
    "context_length": "context",
    "warmup_steps": "warmup",
    "max_grad_norm": "clip",
    "decay_fraction": "cooldown",
    "averaging_exponent": "average",
    "use_muon": "muon",
    "timestep_init_std": "timestep_std",
    "variable_window_length": "mixed",
    "rank_exponent": "favour",
    "oversample_episode_starts": "early",
    "prompt_length": "prompt_len",
    "augmentation_std": "noise",
    "neighbor_count": "neighbours",
}
FIELD_NAMES = {STORED_KEYS.get(field.name, field.name): field.name for field in fields(Recipe)}
PRESET_ONLY_KEYS = {*STORED_KEYS.values(), "loss_power"} - {"steps", "context", "warmup"}
FLAG_KEYS = [key for key in FIELD_NAMES if key not in PRESET_ONLY_KEYS]
FLAG_RANGES = {
    **dict.fromkeys(["warmup", "eval_every"], (0, 10_000_000)),
    **dict.fromkeys(["n_layer", "n_head"], (1, 64)),
    "steps": (1, 10_000_000),
    "batch_size": (1, 65_536),
    "context": (1, 2048),
    "n_embd": (1, 4096),
    "lr": (1e-10, 10),
    "dropout": (0, 0.99),
    "weight_decay": (0, 100),
}


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    return {STORED_KEYS.get(name, name): value for name, value in asdict(recipe).items()}


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    if unknown := values.keys() - FIELD_NAMES.keys():
        raise ValueError(f"Recipe has no field for {', '.join(sorted(unknown))}")
    return Recipe(**{FIELD_NAMES[key]: value for key, value in values.items()})


def add_recipe_arguments(parser: cli.Parser, default: str) -> None:
    parser.add_argument("--recipe", choices=RECIPES, help=f"default: {default}")
    field_types: dict[str, Any] = {field.name: field.type for field in fields(Recipe)}
    for key in FLAG_KEYS:
        parse: Callable = cli.parse_literal
        if (field_type := field_types[FIELD_NAMES[key]]) in (int, float):
            parse = cli.make_range_parser(field_type, *FLAG_RANGES.get(key, (-(10**12), 10**12)))
        values = ", ".join(f"{name} {getattr(recipe, FIELD_NAMES[key])}" for name, recipe in RECIPES.items())
        parser.add_argument(f"--{key.replace('_', '-')}", action="store", type=parse, metavar="N", help=values)


def apply_overrides(recipe: Recipe, args: argparse.Namespace) -> Recipe:
    recipe = replace(recipe, **{FIELD_NAMES[key]: vars(args)[key] for key in FLAG_KEYS if vars(args)[key] is not None})
    if recipe.n_embd % recipe.n_head:
        raise UserError(f"--n-embd {recipe.n_embd} is not a multiple of --n-head {recipe.n_head}")
    return recipe
