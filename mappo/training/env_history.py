"""What `trainer.envs` has done to the environments, kept so that new ones can be told the same."""

import warnings
from functools import partial
from itertools import islice

import torch

from mappo.adapters.reach import Request
from mappo.errors import MappoWarning, UsageError
from mappo.run.plain_state import LazyState, PlainState, State

MOST_REQUESTS, MOST_BYTES = 1000, 1 << 24

Entry = tuple[Request, PlainState | None]  # None if a checkpoint cannot hold its arguments


class EnvHistory:
    def __init__(self) -> None:
        self.requests: list[Request] = []  # always the same list, which the environments share
        self.changes = 0  # how often it has been added to
        self._entries: list[Entry] = []
        self._warned = False

    def add(self, request: Request) -> None:
        entries, self.changes = self._entries, self.changes + 1
        if request.method == "set_attr":  # it replaces an earlier value that no call has seen
            for at in reversed(range(len(entries))):
                if entries[at][0].method != "set_attr":
                    break
                if entries[at][0].name == request.name:
                    del entries[at]
                    break
        try:
            plain = PlainState.copy_of([request.args, request.kwargs], str(request))
        except UsageError:
            plain = None
        self._set(self._shortened([*entries, (request, plain)]))

    def state_dict(self) -> State:
        """Each request was copied when it was made, so this copies nothing."""
        entries = tuple(self._entries)
        return LazyState(entries, partial(_stored, entries))

    def load_state_dict(self, state: State, device: torch.device) -> None:
        if isinstance(state, LazyState):
            return self._set(list(state.live))
        entries, tensors, lost = list[Entry](), iter(state.tensors), set[str]()
        for method, name, stored in state.tree:
            if stored is None:
                lost.add(str(Request(method, name)))
                continue
            plain = PlainState(stored[0], tuple(islice(tensors, stored[1])))
            entries.append((Request(method, name, *plain.value(device)), plain))
        self._set(entries)
        if lost:
            message = (
                f"The resume cannot repeat {', '.join(sorted(lost))}: a checkpoint holds only "
                "tensors, arrays, numbers and text. Do it again in a callback's on_start."
            )
            warnings.warn(message, MappoWarning, stacklevel=2)

    def _set(self, entries: list[Entry]) -> None:
        self._entries, self.requests[:] = entries, [request for request, _ in entries]

    def _shortened(self, entries: list[Entry]) -> list[Entry]:
        size = sum(x.nbytes for _, plain in entries if plain for x in plain.tensors)
        if len(entries) <= MOST_REQUESTS and size <= MOST_BYTES:
            return entries
        latest = {request.name: at for at, (request, _) in enumerate(entries)}
        if len(latest) < len(entries) and not self._warned:
            self._warned = True
            message = (
                f"{entries[-1][0]}: too many calls have been kept, to be repeated after a resume "
                "or a restart. From here on, only the latest of each name is sure to be repeated. "
                "Use set_attr for a setting, and query for a call that changes nothing."
            )
            warnings.warn(message, MappoWarning, stacklevel=5)
        return [entries[at] for at in sorted(latest.values())]


def _stored(entries: tuple[Entry, ...]) -> PlainState:
    tree = [[x.method, x.name, plain and [plain.tree, len(plain.tensors)]] for x, plain in entries]
    return PlainState(tree, tuple(x for _, plain in entries if plain for x in plain.tensors))
