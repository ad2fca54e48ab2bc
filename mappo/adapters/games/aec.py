"""PettingZoo's AEC API: one tick is one agent's move."""

from typing import Any

from gymnasium import Space

from mappo.adapters.games.report import Report
from mappo.errors import RunError

# Observing everyone after every move is quadratic in the players.
MOST_PLAYERS_OBSERVED = 8


class AECGame:
    api = "PettingZoo AEC"

    def __init__(self, env: Any) -> None:
        self.env = env
        self._owed: dict[Any, Any] = {}  # paid by the reset, and reported with the first move

    def roster(self) -> list[Any]:
        return list(getattr(self.env, "possible_agents", None) or ())

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def reset(self, seed: int) -> Report:
        self.env.reset(seed=seed)
        paid = getattr(self.env, "_cumulative_rewards", {})
        self._owed = {agent: reward for agent, reward in paid.items() if reward}
        return self._report({})

    def step(self, actions: dict[Any, Any]) -> Report:
        (action,) = actions.values()
        self.env.step(action)
        rewards = dict(self.env.rewards)  # now, because a dead step clears them
        while self._owed:
            agent, reward = self._owed.popitem()
            rewards[agent] = rewards.get(agent, 0) + reward
        return self._report(rewards)

    def _report(self, rewards: dict[Any, Any]) -> Report:
        env = self.env
        agents, terminations, truncations = env.agents, env.terminations, env.truncations
        finished = [a for a in agents if terminations.get(a) or truncations.get(a)]
        truncated = [a for a in finished if not terminations.get(a)]
        alive = [a for a in agents if a not in finished]
        observations = {a: env.observe(a) for a in finished}
        infos = dict(env.infos)
        movers = [self._next_in_turn()] if finished else []
        if alive:
            mover = self._take_dead_steps(finished)
            movers = [mover, *(a for a in movers if a in finished)]
            if finished:
                infos.update(env.infos)
            if len(alive) <= MOST_PLAYERS_OBSERVED:
                observations.update((a, env.observe(a)) for a in alive if a != mover)
            observations[mover] = env.observe(mover)
        return Report(observations, infos, alive, movers, rewards, truncated, infos)

    def _next_in_turn(self) -> Any:
        """Who would move had nobody finished. PettingZoo sets that agent aside for dead steps."""
        aside = getattr(getattr(self.env, "unwrapped", self.env), "_skip_agent_selection", None)
        return self.env.agent_selection if aside is None else aside

    def _take_dead_steps(self, finished: list[Any]) -> Any:
        """Step each finished agent that is selected with None, and return the next to move."""
        for _ in range(len(finished) + 1):
            selected = self.env.agent_selection
            if selected not in finished:
                return selected
            self.env.step(None)
        raise RunError(
            f"agent {selected!r} has finished, but is still selected after its dead step. "
            "Call self._was_dead_step(action) in step() when the selected agent has finished."
        )
