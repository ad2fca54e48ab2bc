"""What every section of the config has in common, and the list of the keys in one."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from mappo.config.kinds import Kind, kind_of


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Key:
    default: Any
    kind: Kind
    help: str


@cache
def keys_of(section: type[Section]) -> dict[str, Key]:
    """Every key under a section, by its dotted name."""
    keys: dict[str, Key] = {}
    for name, field in section.model_fields.items():
        annotation: Any = field.annotation
        if type(annotation) is type(Section):
            keys |= {f"{name}.{inner}": key for inner, key in keys_of(annotation).items()}
        else:
            kind = kind_of(annotation, tuple(field.metadata))
            keys[name] = Key(field.default, kind, field.description or "")
    return keys
