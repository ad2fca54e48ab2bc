"""Importing JaxMARL, and building its environments from names and plain values."""

import gc
import importlib
import inspect
import io
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from mappo.errors import UsageError
from mappo.system.imports import nearest
from mappo.system.jax_start import jax_settings

# As in JaxMARL's own benchmark, whatever its defaults become.
_BENCHMARK = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
_BRAX = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")
_MPE_KEYWORDS = (  # those that the base class of the particle environments looks up in `**kwargs`
    *("rad", "moveable", "silent", "collide", "mass", "accel", "max_speed"),
    *("u_noise", "c_noise", "damping", "contact_force", "contact_margin"),
)


def is_jaxmarl(env: Any) -> bool:
    return "jaxmarl" in sys.modules and callable(getattr(env, "step_env", None))


def import_jaxmarl() -> Any:
    """JAX starts during this import, and reads its settings from the environment only then."""
    if "jaxmarl" in sys.modules:
        return importlib.import_module("jaxmarl")
    # It sets the streams back to Python's original ones, and then prints two lines.
    streams = {name: vars(sys)[name] for name in ("stdout", "stderr", "__stdout__")}
    sys.stdout = vars(sys)["__stdout__"] = io.StringIO()
    collects = gc.isenabled()
    gc.disable()  # nearly all that the import makes stays, and walking it takes half a second
    try:
        with jax_settings():
            return importlib.import_module("jaxmarl")
    finally:
        if collects:
            gc.enable()
        vars(sys).update(streams)


def map_names() -> list[str]:
    return list(_maps())


def make_smax(map_name: str, /, **settings: Any) -> Any:
    """One of SMAX's maps, against its scripted enemy."""
    if fixed := sorted(settings.keys() & {"scenario", "num_allies", "num_enemies"}):
        raise UsageError(
            f"env.kwargs.{fixed[0]} is set by the map {map_name}. For a battle of your own, use "
            "env.id=jaxmarl/HeuristicEnemySMAX."
        )
    return make("HeuristicEnemySMAX", **_BENCHMARK | settings, scenario=map_name)


def make(name: str, /, **settings: Any) -> Any:
    """`jaxmarl.make`, with names and lists where it takes objects and arrays."""
    jaxmarl = import_jaxmarl()
    settings = {key: _as_object(name, key, value) for key, value in settings.items()}
    if name == "LearnedPolicyEnemySMAX":
        raise UsageError(
            f"jaxmarl/{name} needs a Flax policy and its parameters. Build it in a function of "
            "your own, and name that as env.id=file.py:function."
        )
    if name in _BRAX:  # Brax's own reset would hide the final observation
        settings = {"auto_reset": False} | settings
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "OvercookedV2 is now released")
            env = jaxmarl.make(name, **settings)
    except Exception as error:
        if "not installed" not in str(error):
            raise
        raise UsageError(f"env.id=jaxmarl/{name}: {error}") from None
    if name.startswith("MPE_"):
        _check_mpe_settings(name, env, settings)
    return env


def _as_object(name: str, key: str, value: Any) -> Any:
    import jax.numpy as jnp
    from jaxmarl import environments

    if isinstance(value, str):
        if "SMAX" in name and key == "scenario":
            return _choose(key, value, _maps())
        if name in ("overcooked", "overcooked_v2") and key == "layout":
            return _choose(key, value, getattr(environments, f"{name}_layouts"))
    numbers = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    if numbers and "SMAX" in name:
        return jnp.array(value, float)
    return jnp.array(value) if numbers and name.startswith("MPE_") else value


def _maps() -> Mapping[str, Any]:
    return import_jaxmarl().environments.smax.smax_env.MAP_NAME_TO_SCENARIO


def _choose(key: str, value: str, known: Mapping[str, Any]) -> Any:
    if value not in known:
        hint = nearest(value, known) or f" Choose from {', '.join(known)}."
        raise UsageError(f"env.kwargs.{key}: there is no {key} {value!r}.{hint}")
    return known[value]


def _check_mpe_settings(name: str, env: Any, settings: Mapping[str, Any]) -> None:
    """These constructors take any keyword, look some up by their names, and ignore the rest."""
    known = set(_MPE_KEYWORDS)
    for kind in type(env).__mro__[:-1]:
        parameters = inspect.signature(kind).parameters.values()
        known.update(x.name for x in parameters if x.kind is not x.VAR_KEYWORD)
    for key in sorted(settings.keys() - known)[:1]:
        hint = nearest(key, sorted(known))
        raise UsageError(f"env.kwargs.{key}: jaxmarl/{name} has no such setting.{hint}")
