"""Many episodes stepped at once by compiled functions, with their arrays shown as tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from mappo.adapters.access import Access, Adapter, NoAccess
from mappo.adapters.batched.jaxmarl.episode import Episode, EpisodeRules
from mappo.spec import TimeStep, View
from mappo.trees import Tree, tree_map


class JittedRules:
    """The rules for a batch. JAX compiles each function once for each number of environments."""

    def __init__(self, rules: EpisodeRules) -> None:
        self.spec = rules.spec
        self.start, self.step = for_a_batch(rules.start), for_a_batch(rules.step)


def for_a_batch(function: Callable[..., Any]) -> Any:
    return jax.jit(jax.vmap(function), compiler_options=_compiler_options())


@cache
def _compiler_options() -> dict[str, Any]:
    """On a CPU, XLA hands sums to a library that is slow on axes as short as an environment's."""
    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # a version without that library
        return {}
    return options


@jax.jit
@jax.vmap
def _choose(ended: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(ended, a, b), new, old)


class JaxBatch(Adapter):
    """Each environment keeps a spare start, which it takes when its episode ends.

    A compiled function can only reset all environments, and JaxMARL's own `step` does so on every
    step. Here new starts are drawn only when an environment that has used its spare needs another.
    """

    def __init__(self, compiled: JittedRules, envs: int, place: Any, device: torch.device) -> None:
        self.spec, self.num_envs = compiled.spec, envs
        self._compiled, self._place, self._device = compiled, place, device
        self._host = device if place.platform != "cpu" else torch.device("cpu")  # `place` in torch

    def reset(self, seed: int) -> View:
        self._seed, self._draws = seed, 0
        self._draw_spares()
        self.episodes: Episode = self._spares[0]
        self._used[:] = True
        return self._tensors(self._spares[1])

    def cut_episodes(self, envs: Tensor) -> View:
        return self._tensors(self._restart(envs.cpu().numpy(), self._spares[1]))

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        self.episodes, step = self._compiled.step(self.episodes, tree_map(self._array, actions))
        outcome = next(iter(step.outcomes.values()))  # all slots end together
        terminated, truncated = (
            np.asarray(x)[:, 0] for x in (outcome.terminated, outcome.truncated)
        )
        if (ended := terminated | truncated).any():
            final = step.view if truncated.any() else None
            step = replace(step, view=self._restart(ended, step.view), final=final)
        return self._tensors(step)

    def access(self) -> Access:
        return NoAccess(
            "trainer.envs cannot reach a JaxMARL environment, since JAX compiles its settings "
            "into the step and would not see a change. To change one, start a new run with "
            "other env.kwargs and init_from=RUN. To read its infos, set env.metrics."
        )

    def close(self) -> None:
        """JAX frees its arrays by itself."""

    def state_dict(self) -> dict[str, Tensor]:
        """Arrays go as their bytes, since files cannot hold every type that JAX has."""
        state = {
            f"episodes/{index}": torch.from_numpy(np.array(_plain(x)).reshape(-1).view(np.uint8))
            for index, x in enumerate(jax.tree.leaves(self.episodes))
        }
        counts = torch.tensor([self._seed, self._draws])
        return state | {"seed_and_draws": counts, "used": torch.tensor(self._used)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        arrays, structure = jax.tree.flatten(self.episodes)
        loaded = [_from_bytes(state[f"episodes/{i}"], like) for i, like in enumerate(arrays)]
        self.episodes = jax.device_put(jax.tree.unflatten(structure, loaded), self._place)
        self._seed, draws = state["seed_and_draws"].tolist()
        self._draws = draws - 1
        self._draw_spares()
        self._used[:] = state["used"].cpu().numpy()

    def _restart(self, ended: np.ndarray, view: View) -> View:
        if (ended & self._used).any():
            self._draw_spares()
        self._used |= ended
        self.episodes, view = _choose(ended, self._spares, (self.episodes, view))
        return view

    def _draw_spares(self) -> None:
        words = np.random.SeedSequence([self._seed, self._draws]).generate_state(2 * self.num_envs)
        self._spares = self._compiled.start(jax.device_put(words.reshape(-1, 2), self._place))
        self._used = np.zeros(self.num_envs, bool)
        self._draws += 1

    def _array(self, action: Tensor) -> Array | np.ndarray:
        """A copy, since the trainer reuses its tensors, and JAX counts on arrays not changing."""
        dtype = torch.float32 if action.is_floating_point() else torch.int32
        copy = action.to(self._host, dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.numpy() if copy.is_cpu else jax.dlpack.from_dlpack(copy)

    def _tensors(self, tree: Any) -> Any:
        """On a GPU they share JAX's memory. Nothing that JAX will read again is among them."""
        return tree_map(self._tensor, tree)

    def _tensor(self, array: Array) -> Tensor:
        on_cpu = self._host.type == "cpu"  # where a copy takes less time than DLPack's handshake
        x = torch.from_numpy(np.array(array)) if on_cpu else torch.from_dlpack(array)
        return x.to(self._device, torch.int64 if x.dtype == torch.int32 else x.dtype)


def _is_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _plain(array: Array) -> Array:
    return jax.random.key_data(array) if _is_key(array) else array


def _from_bytes(saved: Tensor, like: Array) -> Any:
    plain = _plain(like)
    values = saved.cpu().numpy().copy().view(plain.dtype).reshape(plain.shape)
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(values), impl=jax.random.key_impl(like))
    return values
