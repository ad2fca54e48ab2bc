"""The error of a value that does not fit its space."""

from dataclasses import dataclass

from mappo.errors import MappoError, UsageError


@dataclass
class SpaceError(Exception):
    """A value that breaks its declaration. Whoever catches it knows whose it is, and from when."""

    name: str
    expected: str
    got: str
    cure: str
    kind: type[MappoError] = UsageError

    def error(self, owner: str, source: str) -> MappoError:
        where = f"{owner}, {self.name}" if owner else self.name
        return self.kind(f"{where}: {self.expected}, but {source} {self.got}. {self.cure}")


def moment(step: int, index: int) -> str:
    return f"{f'step {step}' if step else 'the reset (step 0)'} of environment {index}"


def no_observation() -> SpaceError:
    cure = "Return one for every agent that acts next."
    return SpaceError("observation", "an agent that acts needs one", "none", cure)
