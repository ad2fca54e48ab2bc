"""What every section of the config has in common, and what pydantic knows about each key."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model, model_serializer

from mappo.config.roles import Role
from mappo.config.scalars import is_null
from mappo.config.values import Plain

DOTTED = "dotted"  # in the annotation of a mapping's entries, if their names may hold dots
_SIGNS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    role: ClassVar[Role] = Role.LEARNING  # of each key that states none
    also: ClassVar[Role] = Role(0)  # added to the role of each of its keys


class Changes(Section):
    """A section that holds only the keys that were set in it."""

    @model_serializer(mode="wrap")
    def _set_keys(self, dump: Any) -> dict[str, Any]:
        return {name: x for name, x in dump(self).items() if name in self.model_fields_set}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Changes) and self.model_dump() == other.model_dump()


def some_keys(section: type[Section], name: str, but: set[str]) -> type[Changes]:
    fields: Any = {k: (x.annotation, x) for k, x in section.model_fields.items() if k not in but}
    changes = create_model(name, __base__=Changes, __module__=section.__module__, **fields)
    changes.role = section.role
    return changes


@dataclass(frozen=True)
class Key:
    """A key such as `env.kwargs`, or an entry of one, such as `env.kwargs.N`."""

    annotation: Any
    default: Any = None
    help: str = ""
    role: Role = Role.LEARNING

    def read(self, value: Any) -> Any:
        """The value as the key's own type. Raises pydantic's `ValidationError`."""
        if is_null(value) and "null" in self.options:
            return None
        if is_null(value) and self.default == {}:
            return {}
        return self._adapter.validate_python(value)

    def part(self, name: str) -> "Key | None":
        """What `KEY.name` accepts: an entry of a mapping, or a key of a section inside one."""
        return keys_of(self.section).get(name) if self.section else self.entry

    @property
    def is_dotted(self) -> bool:
        return DOTTED in getattr(self.annotation, "__metadata__", ())

    @cached_property
    def section(self) -> "type[Section] | None":
        return next((x for x in get_args(self.annotation) if type(x) is type(Section)), None)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @cached_property
    def options(self) -> list[str]:
        """Each alternative that the key accepts, in words: `["a whole number >= 1", "auto"]`."""
        if self.section:
            names = list(keys_of(self.section))
            return [
                f"a mapping with {', '.join(names[:3])}{' and more' if names[3:] else ''}",
                "null",
            ]
        if self.entry and self.entry.section:
            return [f"a mapping from names to {self.entry.options[0]}"]
        return _options(self._adapter.json_schema())

    @property
    def accepts(self) -> str:
        *most, last = self.options
        return f"{', '.join(most)}{',' if ' ' in most[-1] else ''} or {last}" if most else last

    @cached_property
    def entry(self) -> "Key | None":
        """What `KEY.NAME` accepts, if the key takes a mapping."""
        found = self if self.annotation is Plain else _entry(self.annotation)
        return found and replace(found, role=self.role)


@cache
def keys_of(section: type[Section]) -> dict[str, Key]:
    """Every key under a section, by its dotted name."""
    keys: dict[str, Key] = {}
    for name, field in section.model_fields.items():
        annotation = field.rebuild_annotation()
        if type(annotation) is type(Section):
            keys |= {f"{name}.{inner}": key for inner, key in keys_of(annotation).items()}
        else:
            stated: Any = field.json_schema_extra
            role = (Role(stated["role"]) if stated else section.role) | section.also
            keys[name] = Key(annotation, field.default, field.description or "", role)
    return keys


def _entry(annotation: Any) -> Key | None:
    if get_origin(annotation) is dict:
        return Key(get_args(annotation)[1])
    return next(filter(None, map(_entry, get_args(annotation))), None)


def _options(schema: dict[str, Any]) -> list[str]:
    match schema:
        case {"anyOf": alternatives}:
            return [option for alternative in alternatives for option in _options(alternative)]
        case {"enum": words}:
            return words
        case {"const": text} | {"description": text}:
            return [text]
        case {"type": "integer" | "number" as kind}:
            limits = [f"{sign} {schema[name]:g}" for name, sign in _SIGNS.items() if name in schema]
            noun = "a whole number" if kind == "integer" else "a number"
            return [f"{noun} {' and '.join(limits)}".replace(f"{2**63:g}", "2^63").strip()]
        case {"type": "array", "items": item}:
            least = f" of {schema['minItems']} or more" if "minItems" in schema else ""
            return [f"a list{least}, each {' or '.join(_options(item))}"]
        case {"type": "object", "additionalProperties": item}:
            return [f"a mapping from names to {' or '.join(_options(item))}"]
    return [{"boolean": "true or false", "string": "text", "null": "null"}[schema["type"]]]
