"""Support modules for model.py, data.py, prompt.py, train.py and evaluate.py."""

import os
from pathlib import Path

# An idle OpenMP thread spins for milliseconds, so two runs that share cores starve each other. A short spin costs a
# single run little. The libraries read these variables as they load, so each command imports icdt before torch.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Linux
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # macOS and Windows

# A wheel has the five root modules and scripts/ inside this package. In a checkout they are beside it.
IS_SOURCE_CHECKOUT = not Path(__file__).with_name("train.py").exists()
SOURCE_ROOT = Path(__file__).parents[1] if IS_SOURCE_CHECKOUT else Path(__file__).parent
if IS_SOURCE_CHECKOUT:
    __path__.append(str(SOURCE_ROOT))


class UserError(Exception):
    """An invalid flag, argument or file. The message names the cause."""
