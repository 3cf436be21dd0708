"""The keys that have no setting. Those that only tune DeepSpeed are not needed, and any other is refused."""

import fnmatch
import json
from typing import Any

from zcore import ZcoreError, suggestion
from zcore._builtin.deepspeed.config import AUTO, Config

_TOP = """
    activation_checkpointing.* aio.* autotuning.* checkpoint.* comet.* comms_config.* comms_logger.* compile.*
    csv_monitor.* disable_allgather disable_python_gc dump_state flops_profiler.* gradient_predivide_factor
    graph_harvesting hybrid_engine.* log_level memory_breakdown monitor_config.* nebula.* prescale_gradients
    sparse_gradients steps_per_print tensorboard.* timers.* use_data_before_expert_parallelism wall_clock_breakdown
    wandb.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer bf16.immediate_grad_update fp16.auto_cast
    torch_autocast.lower_precision_safe_modules optimizer.legacy_fusion optimizer.params.torch_adam _* *._*
"""
_ZERO = """
    allgather_bucket_size allgather_partitions allgather_sequential compute_grad_norm contiguous_gradients
    cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks gather_16bit_weights_on_model_save
    gather_fp16_weights_on_model_save ignore_unused_parameters leaf_module.* legacy_stage1 load_from_fp32_weights
    log_trace_cache_warnings max_live_parameters max_reuse_distance memory_efficient_linear
    mics_hierarchical_params_gather model_persistence_threshold module_granularity_threshold overlap_comm
    override_module_apply param_persistence_threshold parameter_alignment pipeline_loading_checkpoint
    prefetch_bucket_size reduce_bucket_size reduce_scatter reflow.* retain_gpu_grad_partition_until_step
    round_robin_gradients sub_group_size use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce
    zero_hpz_partition_size
"""
_OFFLOAD = """
    buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu nvme_path pin_memory pipeline pipeline_read
    pipeline_write ratio super_offload
"""
_TUNING = [
    *_TOP.split(),
    *(f"zero_optimization.{prefix}{key}" for key in _ZERO.split() for prefix in ("", "stage3_")),
    *(f"zero_optimization.offload_{what}.{key}" for key in _OFFLOAD.split() for what in ("optimizer", "param")),
]
_NEUTRAL: dict[str, Any] = {
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "bf16.check_grad_overflow": False,
    "bf16.check_overflow": False,
    "data_types.grad_accum_dtype": "fp32",
    "dataloader_drop_last": False,
    "fp16.consecutive_hysteresis": False,
    "fp16.fp16_master_weights_and_grads": False,
    "gradient_allreduce_op": "mean",
    "optimizer.params.bias_correction": True,
    "sequence_parallel_size": 1,
    "tensor_parallel.autotp_size": 1,
    "zero_optimization.zero_quantized_gradients": False,
    "zero_optimization.zero_quantized_nontrainable_weights": False,
    "zero_optimization.zero_quantized_weights": False,
}
"""Keys that change the result, each with the value at which it does not."""
_TOPOLOGIES = {"sequence_parallel_size": "context", "tensor_parallel.autotp_size": "tensor"}
"""Under DeepSpeed the script shares out the data for these, so they cannot simply be taken over."""


def unneeded(config: Config, idle: set[str]) -> list[str]:
    """The keys that are left. `idle` has sections that are known to have no effect, such as one that is disabled."""
    idle = idle | {key.removesuffix(".enabled") for key, value in config.left.items() if _disables(key, value)}
    for key, value in config.left.items():
        is_idle = any(key.startswith(f"{section}.") for section in idle)
        if is_idle or any(fnmatch.fnmatchcase(key, pattern) for pattern in _TUNING):
            continue
        if key not in _NEUTRAL:
            known = [*config.asked, *_NEUTRAL, *(pattern for pattern in _TUNING if "*" not in pattern)]
            raise ZcoreError(
                f"zcore has nothing for the key {key}, which may change the result.{suggestion(key, known)} "
                "To train without it, remove it."
            )
        if value not in (_NEUTRAL[key], AUTO):
            advice = "To train without it, remove it."
            if key in _TOPOLOGIES:
                advice = f"Remove it, and launch with topology={json.dumps({'name': _TOPOLOGIES[key], 'size': value})}."
            raise ZcoreError(f"zcore cannot honour {key}={json.dumps(value)}, which changes the result. {advice}")
    return list(config.left)


def _disables(key: str, value: Any) -> bool:
    return key.endswith(".enabled") and value is False
