"""Split the queries (the images to explain) into batches."""

from collections.abc import Collection, Sequence
from itertools import batched

import lightning as L
from torch.utils.data import DataLoader

from cfxlab.data.base import Sample


class QueryDataModule(L.LightningDataModule):
    """Distributes the batches that contain an unfinished query over the ranks. A batch is a list of samples.

    Args:
        queries: All queries of the run.
        batch_size: The number of queries per batch.
        finished: The ids of the queries that were explained before the run was resumed.
    """

    def __init__(self, queries: Sequence[Sample], batch_size: int, finished: Collection[str] = ()) -> None:
        super().__init__()
        # Batch the whole list, so that the batches are the same after a restart and with any number of ranks.
        batches = map(list, batched(queries, batch_size))
        self.batches = [batch for batch in batches if any(sample.id not in finished for sample in batch)]

    def get_rank_batches(self, trainer: L.Trainer) -> list[list[Sample]]:
        """Return the batches that are assigned to the rank of `trainer`."""
        return self.batches[trainer.global_rank :: trainer.world_size]

    def predict_dataloader(self) -> DataLoader:
        """Return this rank's loader. Lightning needs a batch on every rank, so an idle rank gets an empty one."""
        assert self.trainer is not None
        return DataLoader(self.get_rank_batches(self.trainer) or [[]], batch_size=None, collate_fn=list)  # type: ignore[arg-type]
