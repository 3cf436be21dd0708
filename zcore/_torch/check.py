"""Checks that this torch has the private names that the other modules here use. A test keeps the list complete.

Marks that torch sets on an object only as it runs cannot be looked up here. The same tests make one of each.
"""

import operator
import pkgutil
import sys
from collections.abc import Callable

import torch

from zcore._kernel.errors import ZcoreError

# By what they belong to: something to import, or else one of the samples below.
NAMES = {
    "threading": "_register_atexit",
    "os": "_exit",
    "sys": "_current_frames _getframe",
    "torch": "_C _ops _dynamo _foreach_mul_ _foreach_norm",
    "torch._C": """
        _DisableFuncTorch _DisableTorchDispatch _InferenceMode _are_functorch_transforms_active _autograd
        _construct_storage_from_data_pointer _current_autograd_node _current_graph_task_id
        _disabled_torch_function_impl _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _functions
        _is_cow_tensor _data_address _has_storage _get_dispatch_mode _TorchDispatchModeKey.FAKE
        _get_dispatch_stack_at _pop_torch_dispatch_stack _push_on_torch_dispatch_stack
        _len_torch_dispatch_stack _set_grad_enabled _set_throw_on_mutable_data_ptr _storage_Use_Count _swap_tensor_impl
        _will_engine_execute_node DispatchKey.CompositeImplicitAutograd Future.wait
        _dispatch_tls_is_dispatch_key_included DispatchKey.Python
        _dynamo.eval_frame.set_code_exec_strategy
        _dynamo.guards._empty_strided_cpu _dynamo.guards._empty_strided_cuda _dynamo.guards._empty_strided_xpu
        _autograd._get_sequence_nr _autograd._profiler_enabled _autograd._top_saved_tensors_default_hooks
        _autograd._push_saved_tensors_default_hooks _autograd._pop_saved_tensors_default_hooks
        _autograd._saved_tensors_hooks_is_enabled _autograd._saved_tensors_hooks_disable
    """,
    "torch._C._functions": """
        AccumulateGrad._sequence_nr TBackward0 MmBackward0._raw_saved_self AddmmBackward0._raw_saved_mat1
        EmbeddingBackward0._saved_sparse EmbeddingBackward0._saved_scale_grad_by_freq
        EmbeddingBackward0._saved_indices EmbeddingBackward0._raw_saved_indices EmbeddingBackward0._saved_padding_idx
    """,
    "torch.Tensor": """
        _backward_hooks _is_zerotensor _lazy_clone _make_subclass _make_wrapper_subclass _neg_view
        _post_accumulate_grad_hooks _version
    """,
    "torch.UntypedStorage": "_cdata",
    "torch.autograd": """
        _engine_run_backward Variable._execution_engine function.BackwardCFunction._raw_saved_tensors
        function._SingleLevelFunction
    """,
    "torch.ops.aten": """
        _has_compatible_shallow_copy_type _cudnn_rnn_flatten_weight _foreach_mul_ _foreach_norm
        _amp_foreach_non_finite_check_and_unscale_ _cudnn_rnn _to_copy _unsafe_view
    """,
    "torch.nn": "modules.batchnorm._NormBase parallel.DistributedDataParallel._active_ddp_module",
    "torch.optim.optimizer": "_foreach_supported_types Optimizer.profile_hook_step",
    "torch.utils.checkpoint": "_checkpoint_without_reentrant_generator",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.utils.data": "_utils.signal_handling._set_worker_signal_handlers dataloader._BaseDataLoaderIter",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.utils._python_dispatch": """
        _disable_current_modes _get_current_dispatch_mode _get_current_dispatch_mode_stack _pop_mode _push_mode
    """,
    "torch._dynamo": """
        OptimizedModule source.AttrSource types.FrameAction types.FrameExecStrategy
        variables.builder.VariableBuilder._wrap
    """,
    "torch.distributed.distributed_c10d": """
        _abort_process_group _get_default_group _get_default_store _new_process_group_helper GroupName Work.unbox
        _world.pg_map _world.pg_group_ranks ProcessGroup._device_types ProcessGroup._get_backend
    """,
    "torch._C._distributed_c10d": "Backend._get_sequence_number_for_group",
    "an operator": "_namespace _op_dk _opname _schema",
    "a module": """
        _apply _compiled_call_impl _forward_hooks _forward_pre_hooks _modules _parameters
        _state_dict_hooks _state_dict_pre_hooks
    """,
    "an optimizer": """
        _optimizer_step_pre_hooks _optimizer_step_post_hooks _optimizer_state_dict_pre_hooks
        _optimizer_state_dict_post_hooks _optimizer_load_state_dict_pre_hooks _optimizer_load_state_dict_post_hooks
    """,
}
_SAMPLES: dict[str, Callable[[], object]] = {
    "an operator": lambda: torch.ops.aten.add.Tensor,
    "a module": torch.nn.Module,
    "an optimizer": lambda: torch.optim.Optimizer([{"params": []}], {}),
}


def require_known_torch() -> None:
    missing = [f"{name} of {owner}" for owner, names in NAMES.items() for name in names.split() if _lacks(owner, name)]
    if missing:
        raise ZcoreError(
            f"zcore relies on internals that torch {torch.__version__} on Python {sys.version.split()[0]} lacks: "
            f"{', '.join(missing[:8])}. Install a newer zcore-kernel, or a torch that its README names as tested."
        )


def _lacks(owner: str, name: str) -> bool:
    try:
        operator.attrgetter(name)(_SAMPLES[owner]() if owner in _SAMPLES else pkgutil.resolve_name(owner))
    except (AttributeError, ImportError):
        return True
    return False
