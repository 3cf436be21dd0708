"""The tensor that stands for wide values that have not been computed.

It is made beneath autograd, so it has the graph that the real tensor would have. Whatever is not known to work in
tiles makes it whole, and then runs as it always does. Reductions are caught above autograd, and lead past that graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.formula import Formula
from zcore_gemini._deferred.matrix import Matrix

View = Callable[[torch.Tensor], torch.Tensor]
_Tensor: Any = torch.Tensor
_READ_VALUES = {
    getattr(_Tensor, name) for name in ("tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__")
}
_TAKE_MEMORY = {getattr(_Tensor, name) for name in ("numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__")}
_SET_DATA = _Tensor.data.__set__
_WANT_GRADIENTS = {_Tensor.register_hook, _Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}
_WANT_GRADIENTS.add(_Tensor.output_nr.__get__)  # which is how a gradient edge is made


class Deferred(torch.Tensor):
    """A view of a `Matrix`."""

    matrix: Matrix
    reductions: dict[Any, Callable[..., Any]] = {}  # noqa: RUF012
    """By the function that each replaces. One returns None for arguments that it cannot do in tiles."""

    @staticmethod
    def of(matrix: Matrix, like: torch.Tensor, device: torch.device) -> "Deferred":
        tensor = private.hollow(Deferred, like, device)
        tensor.matrix = matrix
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.no_subclass_functions():
            if function in cls.reductions and (result := cls.reductions[function](*args, **kwargs)) is not None:
                return result
            if function in _READ_VALUES or function in _TAKE_MEMORY:
                values = args[0].read() if function in _READ_VALUES else args[0].made()
                return function(values.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if function == _SET_DATA:
                raise zcore.ZcoreError(
                    "An assignment to `.data` cannot replace logits that were deferred for lack of room. "
                    'Write `logits.data.copy_(values)`, or use activations="keep".'
                )
            if function in _WANT_GRADIENTS:
                for tensor in private.tensors_in((args, kwargs)):
                    _before_its_gradient_is_asked_for(tensor)
            return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.no_subclass_functions():
            if op.is_view and private.is_composite(op):  # as `to` and `reshape` come for a tensor from inference mode
                return private.decompose(op, args, kwargs)
            is_view = op.is_view or private.name_of(op) in private.UNDECLARED_VIEWS
            # A conjugate is more than a layout, and a nested view hangs on other tensors too.
            if is_view and op not in private.LAZY_VIEWS and len(private.operands(args, kwargs)) == 1:
                return _views(op, args, kwargs)
            if torch.Tag.inplace_view in op.tags and isinstance(args[0], Deferred):
                private.restride(args[0], op(args[0].layout_only(), *args[1:], **kwargs))
                return args[0]
            if private.reads_only_the_layout(op) and len(private.operands(args, kwargs)) == 1:
                device = kwargs.get("device") or args[0].device
                return op(args[0].layout_only(), *args[1:], **kwargs | {"device": device})
            written = private.may_write_to(op, args, kwargs)

            def real(tensor: Deferred) -> torch.Tensor:
                return tensor.made() if is_view or any(tensor is each for each in written) else tensor.read()

            real_args, real_kwargs = private.tree_map_only(Deferred, real, (args, kwargs))
            result = op(*real_args, **real_kwargs)
            return written[0] if len(written) == 1 and isinstance(result, torch.Tensor) else result

    def layout_only(self, view: View | None = None) -> torch.Tensor:
        with private.no_dispatch():
            size = self.matrix.size // self.itemsize
            flat = torch.empty(size, dtype=self.dtype, device="meta")
            layout = flat.as_strided(self.shape, self.stride(), self.storage_offset())
            return layout if view is None else view(layout)

    def formula(self, view: View | None = None) -> Formula | None:
        """For its rows, or a view's, as an operand of what is running now. None if it is not a matter of rows."""
        layout = self if view is None else self.layout_only(view)
        formula = self.matrix.formula_for(layout, self.device) if self.dtype == self.matrix.dtype else None
        has_a_graph = torch.is_grad_enabled() and self.requires_grad and self.grad_fn is not None
        return formula if formula is None or has_a_graph else formula.detached()

    def made(self) -> torch.Tensor:
        """Its values, in the memory that its other views have too. They may be written to."""
        values = self._of_the_whole()
        self.matrix.formula = None
        return values

    def read(self) -> torch.Tensor:
        """Its values, only to be read. A small part, such as the last token's, is computed by itself."""
        matrix = self.matrix
        if matrix.values is None and 2 * self.numel() <= matrix.rows * matrix.width and self.dtype == matrix.dtype:
            as_a_column = self.layout_only(lambda each: each.unsqueeze(-1))  # which is rows of one element
            for layout in (self.layout_only(), as_a_column):
                if (formula := matrix.formula_for(layout, self.device)) is not None:
                    return matrix.compute(formula, layout.numel() // layout.shape[-1]).view(self.shape)
        return self._of_the_whole()

    def _of_the_whole(self) -> torch.Tensor:
        flat = self.matrix.make().view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())


def _views(op: Any, args: Any, kwargs: Any) -> Any:
    tensor = args[0]
    wrap = functools.partial(Deferred.of, tensor.matrix, device=tensor.device)
    with private.no_dispatch():
        layouts = op(tensor.layout_only(), *args[1:], **kwargs)
    return private.tree_map_only(torch.Tensor, wrap, layouts)


def _before_its_gradient_is_asked_for(tensor: torch.Tensor) -> None:
    for origin in tensor.matrix.origins if isinstance(tensor, Deferred) else ():
        if origin.was_bypassed:
            raise zcore.ZcoreError(
                f"The output of {origin.block} has no gradient of its own: it did not fit, so what follows from it was "
                'computed in tiles. Ask for its gradient before that is computed, or use activations="keep".'
            )
        origin.is_watched = True
