"""The costs that are common to the families that train by epochs."""

import math

from heldout_core.models.cost import Cost
from heldout_core.models.networks.spec import NetworkSpec


class NetworkCost[SpecT: NetworkSpec](Cost[SpecT]):
    def get_max_epochs(self) -> int:
        spec, size = self.spec, self.size
        return math.ceil(
            spec.get_update_budget(size.row_count) / spec.count_batches(size.row_count)
        )

    def count_stored_copies(self) -> int:
        return 1 + self.spec.checkpoints * self.get_max_epochs()
