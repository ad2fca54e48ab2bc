"""PettingZoo's parallel API: everyone acts at once."""

from typing import Any

from gymnasium import Space

from mappo.adapters.games.report import RESET, STEP, Report, unpack_dicts


class ParallelGame:
    api = "PettingZoo parallel"

    def __init__(self, env: Any) -> None:
        self.env = env

    def roster(self) -> list[Any]:
        return list(getattr(self.env, "possible_agents", None) or ())

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def reset(self, seed: int) -> Report:
        observations, infos = unpack_dicts(self.env.reset(seed=seed), RESET)
        return Report(observations, infos, list(self._listed(observations)), common=infos)

    def step(self, actions: dict[Any, Any]) -> Report:
        result = unpack_dicts(self.env.step(actions), STEP)
        observations, rewards, terminations, truncations, infos = result
        truncated = {a for a, flag in truncations.items() if flag and not terminations.get(a)}
        listed = self._listed(observations)
        alive = [a for a in listed if not terminations.get(a) and a not in truncated]
        return Report(observations, infos, alive, None, rewards, truncated, infos)

    def _listed(self, observations: Any) -> Any:
        agents = getattr(self.env, "agents", None)
        return observations if agents is None else agents
