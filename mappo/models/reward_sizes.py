"""How large a group's rewards are, from slot to slot and from rollout to rollout.

Standardising serves only the largest of what it is shown. So a slot with far smaller rewards than
its group's is lifted to their size, and a rare huge reward is kept out of the critic's units.
Where rewards are alike, every lift is exactly 1 and no rollout is kept out.
"""

from math import inf

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable
from mappo.system.ranks import Ranks

FEWEST_PAYMENTS = 16  # from which a slot's rewards are judged
ALIKE = 5.0  # rewards within this factor of the group's get no lift; from its square on, all of it
HUGE = 100.0  # times the usual
RECENT = 5  # rollouts that say what is usual
LONGEST_HORIZON = 1000  # steps whose rewards are taken to add up, however close gamma is to 1


@replayable
class RewardSizes(nn.Module):
    payments: Tensor  # [A] how many rewards were not 0
    log_sum: Tensor  # [A] of their sizes
    largest: Tensor  # [A]
    lift: Tensor  # [A] by which a slot's advantages and value targets are multiplied
    peaks: Tensor  # [RECENT] the largest lifted reward of the last rollouts that paid; 0 if none
    peak_in_units: Tensor  # [] the largest of the rollouts that the value normaliser holds
    is_outlier: Tensor  # [] whether the last rollout stays out of the value normaliser

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.register_buffer("payments", torch.zeros(slots, dtype=torch.float64))
        self.register_buffer("log_sum", torch.zeros(slots, dtype=torch.float64))
        self.register_buffer("largest", torch.zeros(slots))
        self.register_buffer("lift", torch.ones(slots))
        self.register_buffer("peaks", torch.zeros(RECENT))
        self.register_buffer("peak_in_units", torch.zeros(()))
        self.register_buffer("is_outlier", torch.zeros((), dtype=torch.bool))

    def balance(self, sizes: Tensor, largest: Tensor, ranks: Ranks) -> None:
        """Set the lifts, given a rollout's absolute rewards `[N, A]` and each slot's largest.

        Both a slot's typical reward and its largest must be small. Neither depends on how often
        it is paid. The first is deaf to another slot's outlier, and the second keeps any lifted
        reward within those that the group has had.
        """
        paid = sizes.sign()
        self.payments += ranks.sum(paid.sum(0))
        self.log_sum += ranks.sum(torch.xlogy(paid, sizes).sum(0))
        self.largest.clamp_(min=largest)
        judged = self.payments >= FEWEST_PAYMENTS
        typical = (self.log_sum / self.payments).exp().where(judged, 0)  # the geometric mean
        ratio = torch.minimum(typical.amax() / typical, self.largest.amax() / self.largest)
        lift = (ratio / ALIKE).square().clamp(max=ratio).clamp(1, torch.finfo().max)
        self.lift.copy_(lift.where(judged, 1))

    def judge(self, peak: Tensor, scale: Tensor, gamma: float) -> Tensor:
        """Take a rollout's largest lifted reward, and the value normaliser's `scale []`.

        Sets `is_outlier`, and returns whether that scale is stale: it came from huge rewards that
        have since stopped, and is beyond any return that those of today could add up to.
        """
        # Each recent rollout votes, so huge rewards that keep coming are usual.
        votes = (peak - HUGE * self.peaks).sign().dot(self.peaks.sign())
        self.is_outlier.copy_((votes > 0) & (peak > HUGE * scale))
        self.peaks.copy_(torch.cat([self.peaks[1:], peak[None]]).where(peak > 0, self.peaks))

        recent = self.peaks.amax().where(self.peaks[0] > 0, inf)
        horizon = 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
        stale = (self.peak_in_units > HUGE * recent) & (scale > horizon * recent)
        self.peak_in_units.masked_fill_(stale, 0).clamp_(min=peak.masked_fill(self.is_outlier, 0))
        return stale
