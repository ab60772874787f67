"""`--video`: each arm's first episode, replayed from its actions."""

import io
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from icdt import UserError, envs, files
from icdt.checkpoint import Run
from icdt.report import Result

FRAME_SIZE = 240  # pixels
FRAMES_PER_SECOND, MAX_FRAMES = 16, 200  # a longer episode is sped up
RENDERER_TEST = """import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string('<mujoco/>'), 50)"""


def check_renderer(config: envs.EnvConfig) -> None:
    """Select an OpenGL backend. Each is tested in a subprocess, since a failing one can crash or break the next."""
    with envs.make_env(config.select_task(0)) as env:
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            _make_render_env(config).close()
            return
    backends = ["osmesa", "egl", "glfw"] if sys.platform == "linux" else ["glfw"]
    for backend in [os.environ["MUJOCO_GL"]] if os.environ.get("MUJOCO_GL") else backends:
        process = subprocess.run(
            [sys.executable, "-P", "-c", RENDERER_TEST], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if process.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    advice = "unset MUJOCO_GL" if os.environ.get("MUJOCO_GL") else "install OSMesa or EGL (apt install libosmesa6)"
    raise UserError(f"--video cannot render {config.name} here: {advice}")


def _make_render_env(config: envs.EnvConfig) -> gym.Env:
    """Return an environment that has rendered its first frame."""
    env = envs.make_env(config, render_mode="rgb_array")
    base: Any = env.unwrapped
    if hasattr(base, "mujoco_renderer"):
        view = base.mujoco_renderer
        view.width, view.height, view.camera_id = FRAME_SIZE, FRAME_SIZE, -1
        base.model.light_castshadow[:] = base.model.mat_reflectance[:] = 0  # both are slow without a graphics card
        base.model.vis.quality.offsamples = 0
        floor = base.model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        textured = base.model.geom_matid[floor & (base.model.geom_matid >= 0)]
        base.model.mat_texuniform[textured], base.model.mat_texrepeat[textured] = True, 1
        base.model.geom_size[floor, :2] = 0  # an infinite plane, as in the physics
    try:
        env.reset(seed=0)
        assert np.asarray(env.render()).ndim == 3, "render() returned no image"
    except Exception as error:  # each graphics library raises its own errors
        raise UserError(f"--video cannot render {config.name} here: {error!r:.200}") from error
    return env


def _render_frame(env: gym.Env) -> np.ndarray:
    base: Any = env.unwrapped
    if hasattr(base, "mujoco_renderer"):  # follow the robot from the side
        view = base.mujoco_renderer.viewer.cam
        view.lookat[:], view.distance, view.elevation = (*base.data.subtree_com[1, :2], 0.8), 3.2, -12
    return np.asarray(env.render())


def write_video(result: Result, run: Run, path: Path) -> None:
    """Render the arms side by side, for the first target and a family's last task. An ended episode keeps its frame."""
    from PIL import Image, ImageDraw

    if not result["paired"]:
        raise UserError(f"--video cannot replay an episode of {run.env_config.name}, which its seed does not determine")
    task = list(result.rollouts)[-1][1]
    env = _make_render_env(run.env_config.select_task(task))
    caption = run.dataset["name"] + ("" if task is None else f", task {task}")
    arm_actions = {
        arm: result.rollouts[result["target"], task, arm].trajectories[0]["actions"] for arm in result["arms"]
    }
    max_length = max(map(len, arm_actions.values()))
    stride = max(round(env.metadata.get("render_fps", 30) / FRAMES_PER_SECOND), -(-max_length // MAX_FRAMES))
    clips = []
    for arm, actions in arm_actions.items():
        frames, total_reward = [], 0.0
        env.reset(seed=result["seeds"]["first"])
        for t, action in enumerate(actions, start=1):
            total_reward += np.asarray(env.step(action)[1]).item()
            if t % stride == 0 or t == len(actions):
                image = Image.fromarray(_render_frame(env)).resize((FRAME_SIZE, FRAME_SIZE))
                for y, text in ((6, f"{arm}: {total_reward:.0f}"), (FRAME_SIZE - 20, caption)):
                    ImageDraw.Draw(image).text((6, y), text, font_size=13, stroke_width=2, stroke_fill="black")
                frames.append(np.asarray(image))
        clips.append(frames)
    env.close()
    rows = (np.hstack([frames[min(i, len(frames) - 1)] for frames in clips]) for i in range(max(map(len, clips))))
    first, *rest = (Image.fromarray(row).quantize(48, Image.Quantize.FASTOCTREE) for row in rows)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=1000 // FRAMES_PER_SECOND, loop=0)
    files.write_file(path, buffer.getvalue())
