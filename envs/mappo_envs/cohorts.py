"""The clocks of a lockstep task once some of its episodes have been cut.

All episodes still have one length, so the host knows on which steps any of them ends. Only those
steps draw new episodes.
"""

from dataclasses import dataclass

from torch import Tensor

from mappo.models.replayable import replayable


@replayable
@dataclass
class Cohorts:
    """The environments whose episodes began together make a cohort."""

    clocks: list[int]  # the steps that each cohort has taken in its episode
    member: Tensor  # [B] each environment's cohort

    def each_clock(self) -> Tensor:
        """`[B]`: the steps that each environment has taken in its episode."""
        return self.member.new_tensor(self.clocks)[self.member]
