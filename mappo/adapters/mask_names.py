"""Names that sound like an action mask. They lead only to warnings, and never to a reading."""

import re
from typing import Any

UNREAD = "but is not read, so illegal actions may be chosen."
MASK_KEY = re.compile(r"mask|avail|legal|(?<!in)valid|allowed|feasible|permitted", re.IGNORECASE)
# These mark other things, and may have as many entries as there are actions by chance.
_OTHER_MASK = re.compile(
    r"(alive|visib|entit|neighbou?r|enem|all(y|ies)|pad|attention|obs)[a-z]*_?mask", re.IGNORECASE
)
# Only names that sound like a question, since these methods are called.
_MASK_METHOD = re.compile(
    r"(get_|compute_)?((avail|available|legal|valid|allowed|feasible|permitted)_(agent_)?"
    r"(action|move)s?(_masks?)?|(actions?_)?masks?(_fn)?)"
)


def sounds_like_a_mask(key: str) -> bool:
    return bool(MASK_KEY.search(key)) and not _OTHER_MASK.search(key)


def mask_members(env: Any) -> list[str]:
    """The methods and attributes whose names sound like an action mask."""
    names = [*dir(env), *dir(getattr(env, "unwrapped", env))]
    return [name for name in names if _MASK_METHOD.fullmatch(name)]
