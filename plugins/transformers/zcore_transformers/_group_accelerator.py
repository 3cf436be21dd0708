"""The methods of an Accelerator that count processes. See the note in _groups.py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import accelerate
from accelerate.utils import recursively_apply

from zcore_transformers import _group_data
from zcore_transformers._groups import Groups


class GroupAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """It is Accelerate's own while it has no groups."""

    _groups: Groups | None = None

    @property
    def num_processes(self) -> int:
        return super().num_processes if self._groups is None else self._groups.count

    @property
    def process_index(self) -> int:
        return super().process_index if self._groups is None else self._groups.index

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def _groups_as_processes(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._groups is None else self._groups.as_processes()

    @contextlib.contextmanager
    def split_between_processes(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with self._groups_as_processes():
                part = stack.enter_context(super().split_between_processes(*args, **kwargs))
            yield part

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._groups is None or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        self._groups.share_random_state()  # a seedable sampler takes its seed now
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        _group_data.share(prepared, data_loader, self._groups)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self._groups is not None and prepared is not scheduler:
            prepared.__class__, prepared.groups = _group_data.GroupScheduler, self._groups
        return prepared

    def gather(self, tensor: Any) -> Any:
        return super().gather(tensor) if self._groups is None else self._groups.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._groups is not None and (use_gather_object or not _has_only_tensors(input_data)):
            input_data, use_gather_object = self._groups.own_objects(input_data), True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        reduce = super().reduce if self._groups is None else self._groups.reduce
        return reduce(tensor, reduction, scale)

    def check_trigger(self) -> bool:
        """Any rank may have set it, and not only the first of a group."""
        groups, self._groups = self._groups, None
        try:
            return super().check_trigger()
        finally:
            self._groups = groups


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
