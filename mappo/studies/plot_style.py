"""What the user chooses about a report's figures. It needs no matplotlib."""

from dataclasses import dataclass

from mappo.studies.statistics import Interval

SCREEN_WIDTH = 9.0  # inches


@dataclass(frozen=True)
class PlotStyle:
    kind: str = "png"
    x: str = "both"  # or steps, or time
    smooth: float = 0.5  # percent of a run's logged values
    width: float = SCREEN_WIDTH
    columns: int | None = None  # of panels, where there is one x axis
    interval: Interval = "t"

    @property
    def font(self) -> int:
        """In points. A narrower figure is meant to be printed at its size."""
        return 10 if self.width >= SCREEN_WIDTH else 8

    @property
    def text_height(self) -> float:
        """Of one row of text, in inches."""
        return 0.019 * self.font

    def characters(self, share: float = 1) -> int:
        """About how many of a legend's characters fit into a share of the width."""
        return max(8, int(self.width * share * 122 / self.font))
