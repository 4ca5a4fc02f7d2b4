"""A program with its memory, its kernels and its threads.

The kernels know buffers only by address and check no bounds. So every buffer is allocated once, for
the largest step, and lives as long as this does.
"""

from collections.abc import Sequence

import numpy as np

from lastword.runners import memory
from lastword.runners.cpu.layout import LINE, MATRICES
from lastword.runners.cpu.native import Kernels
from lastword.runners.cpu.plan import Plan, Stage
from lastword.runners.cpu.pointers import WORD, BytePointer, Int64Pointer, Region, stored
from lastword.runners.cpu.program import Program, Scheduled
from lastword.runners.cpu.threads import Team
from lastword.runners.cpu.weights import Weights, advise_huge_pages
from lastword.runners.interface import Segment


class Executable:
    def __init__(self, program: Program, weights: Weights, kernels: Kernels, threads: int) -> None:
        """The caller has given `program.blocks` its memory."""
        self._program = program
        self._weights = weights
        self._regions: list[Region] = []
        for region in program.buffers.values():
            self._allocate(region)
        stages = [
            self._stage(each, kernels) for each in program.operations + program.draft_operations
        ]
        scratch_bytes = program.scratch_bytes + -program.scratch_bytes % LINE
        plan = Plan(
            stages=Int64Pointer(self._store(b"".join(map(stored, stages)))),
            stage_count=len(stages),
            threads=threads,
            cursors=Int64Pointer(self._allocate(Region(threads * (len(stages) * WORD + LINE)))),
            unfinished=Int64Pointer(self._allocate(Region(len(stages) * LINE))),
            epoch=Int64Pointer(self._allocate(Region(LINE))),
            scratch=BytePointer(self._allocate(Region(threads * scratch_bytes))),
            scratch_bytes=scratch_bytes,
        )
        self._team = Team(kernels, BytePointer(self._store(stored(plan))).address, threads)

    def run(self, segments: Sequence[Segment], *, drafting: bool = False) -> None:
        """Whatever this raises, it does so before any state has changed."""
        self.describe(segments)
        self.step(drafting=drafting)

    def describe(self, segments: Sequence[Segment], *, drafting: bool = False) -> None:
        """Lay out a step's rows, and put their tokens' embeddings in place."""
        tokens = self._program.batch.fill(segments, recurrent=self._program.cache.state_blocks > 0)
        self._weights.look_up(tokens)

    def step(self, *, drafting: bool = False) -> None:
        main, draft = len(self._program.operations), len(self._program.draft_operations)
        self._team.run(range(main, main + draft) if drafting else range(main))

    def close(self) -> None:
        self._team.close()

    def _stage(self, scheduled: Scheduled, kernels: Kernels) -> Stage:
        operation, rows, tasks = scheduled
        weights, plane_bytes = BytePointer(), 0
        if matrix := tasks.matrix:
            weights = matrix.panels
            plane_bytes = matrix.all_groups * MATRICES[matrix.encoding].planes[0]
        return Stage(
            kernel=kernels.address_of(type(operation)),
            operation=BytePointer(self._store(stored(operation))),
            rows=rows,
            units=tasks.units or rows,
            tasks_per_unit=tasks.per_unit,
            task_limit=tasks.limit,
            weights=weights,
            plane_bytes=plane_bytes,
        )

    def _allocate(self, region: Region) -> Region:
        """Zeroed, page-aligned memory that the system provides only once it is touched."""
        reserved = memory.reserve(region.size)
        advise_huge_pages(reserved)
        region.memory = np.frombuffer(reserved, np.uint8)
        self._regions.append(region)
        return region

    def _store(self, record: bytes) -> Region:
        region = Region(len(record))
        region.memory = np.frombuffer(record, np.uint8)
        self._regions.append(region)
        return region
