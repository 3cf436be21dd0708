"""What zcore assumes of torch's and Python's insides. These fail first when a new version changes one of them."""

import ast
import datetime
import gc
import re
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import ROOT, prepared, run
from zcore._torch import check, errors, frames, optimizers
from zcore._torch.patches import note_waits
from zcore._torch.waits import seconds_in_a_wait
from zcore_zoo import spawn

NOT_TORCHS = re.compile(r"__\w+__|_zcore_\w+|_(asdict|fields|replace|run_operator)")


NEED_NO_CHECK = {
    "_swap_data_ptr_",  # there is another way for a torch that lacks it
    "_c10d_functional",  # a namespace, which is only compared with
    "_foreach_",  # parts of names that are listed
    "_optimizer_",
    "_hooks",
}


def scheduled():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.step()
    return optimizer


class Subclass(torch.Tensor):
    """A Parameter of this class keeps it, and is marked instead."""


# Each with a way to make something that torch sets it on.
MARKS = {
    "_is_param": lambda: torch.nn.Parameter(torch.ones(1).as_subclass(Subclass)),
    "_opt_called": scheduled,
    "_wrapped_by_lr_sched": lambda: scheduled().step,
    "_step_supports_amp_scaling": lambda: torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), fused=True),
    "_orig_mod": lambda: torch.compile(torch.nn.Identity(), backend="eager"),
    "_torchdynamo_orig_callable": lambda: torch.compile(lambda: None, backend="eager"),
    "_torchdynamo_disable": lambda: torch.compiler.disable(lambda: None),
    "_workers": lambda: iter(torch.utils.data.DataLoader([0], num_workers=1)),
}


def private_names(path):
    """Those that a file takes from anything but itself, its own objects and zcore's other files."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z]\w*", str(node.value)):
            names.add(node.value)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {part for alias in node.names for part in alias.name.split(".")}
    return {name for name in names if name.startswith("_") and not NOT_TORCHS.fullmatch(name)}


def test_the_check_lists_every_private_name_that_is_used():
    listed = set(re.findall(r"\w+", " ".join([*check.NAMES, *check.NAMES.values()])))
    used = set().union(*map(private_names, (ROOT / "zcore/_torch").glob("*.py")))
    assert used - listed == MARKS.keys() | NEED_NO_CHECK


def test_no_other_layer_uses_a_private_name_of_torchs():
    listed = set(re.findall(r"\w+", " ".join([*check.NAMES, *check.NAMES.values()])))
    others = [path for path in (ROOT / "zcore").rglob("*.py") if "_torch" not in path.parts]
    assert {path.name: found for path in others if (found := private_names(path) & (listed | MARKS.keys()))} == {}


def test_torch_sets_the_marks_that_zcore_goes_by():
    def rank():
        assert [mark for mark, make in MARKS.items() if not hasattr(make(), mark)] == []
        assert optimizers.bare_step(optimizer := scheduled()) is type(optimizer).step.__wrapped__

    spawn(rank, 1)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: torch.ones(2) + torch.ones(3), errors.is_about_sizes),
        (lambda: torch.ones(2, 2) @ torch.ones(2, 2, dtype=torch.bfloat16), errors.is_about_dtypes),
        (lambda: torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1, dtype=torch.bfloat16)), errors.is_about_dtypes),
        (lambda: torch.ones(2).view(3), None),
    ],
)
def test_torchs_errors_are_told_apart_by_their_words(call, kind):
    with pytest.raises(RuntimeError) as raised:
        call()
    kinds = errors.is_about_sizes, errors.is_about_dtypes, errors.is_transport_error
    assert [each for each in kinds if each(raised.value)] == ([kind] if kind else [])


def test_a_collective_that_a_rank_stays_out_of_is_a_transport_error():
    def rank(rank):
        group = dist.new_group()
        if rank == 0:
            options = dist.AllreduceOptions()
            options.timeout = datetime.timedelta(seconds=0.1)
            with pytest.raises(RuntimeError) as raised:
                group.allreduce([torch.ones(1)], options).wait()
            assert errors.is_transport_error(raised.value)
        dist.barrier()

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["torch._C._is_cow_tensor", "torch.distributed.distributed_c10d._abort_process_group"])
def test_a_torch_that_lacks_one_gives_a_clear_error_at_launch(name):
    code = f"import torch, zcore\ndel {name}\ntry: zcore.launch()\nexcept zcore.ZcoreError as error: print(error)"
    message = run([sys.executable, "-c", code]).stdout
    assert f"torch {torch.__version__}" in message and name.rpartition(".")[2] in message


def once_blocked(observe):
    """What another thread sees of this one, while rank 1 keeps it waiting for a collective."""
    main, seen = threading.current_thread(), []

    def look():
        while not (found := observe(main)):
            time.sleep(0.01)
        seen.append(found)
        dist.distributed_c10d._get_default_store().set("seen", "")

    threading.Thread(target=look, daemon=True).start()
    return seen


CALLS = {
    "barrier": lambda group: dist.barrier(group),
    "all_reduce": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "broadcast": lambda group: dist.broadcast(torch.ones(1), 1, group),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("own_group", [False, True])
def test_a_thread_is_found_in_its_collective_with_the_group_and_the_users_line(call, own_group):
    def rank(rank):
        group = dist.new_group() if own_group else None
        if rank == 1:
            dist.distributed_c10d._get_default_store().wait(["seen"])
            CALLS[call](group)
            return
        seen = once_blocked(lambda thread: (place := frames.place_of(thread)).call == call and place)
        CALLS[call](group)
        assert seen == [(f"{__file__}:{CALLS[call].__code__.co_firstlineno}", call, group or dist.group.WORLD)]

    spawn(rank, 2)


@pytest.mark.parametrize("wait", [lambda work: work.wait(), lambda work: work.get_future().wait()])
def test_a_thread_is_seen_to_wait_for_an_asynchronous_collective(wait):
    def rank(rank):
        note_waits()
        if rank == 1:
            dist.distributed_c10d._get_default_store().wait(["seen"])
        seen = once_blocked(seconds_in_a_wait) if rank == 0 else [1]
        wait(dist.all_reduce(torch.ones(1), async_op=True))
        assert seen[0] > 0 and seconds_in_a_wait(threading.current_thread()) == 0

    spawn(rank, 2)


def test_a_running_thread_is_found_though_each_collection_would_let_it_run_on():
    def work(done):
        while not done.is_set():
            threading.Thread().start()

    def rank():
        done, main = threading.Event(), threading.current_thread()
        worker = threading.Thread(target=work, args=(done,))
        worker.start()
        sys.setswitchinterval(1e-5)
        gc.callbacks.append(lambda *_: threading.current_thread() is main and time.sleep(1e-3))
        files = set()
        for threshold in [*range(1, 11)] * 10:  # so that a collection falls on each allocation of a look
            gc.set_threshold(threshold, 20, 30)
            files.add(frames.place_of(worker).line.rpartition(":")[0])
        done.set()
        assert __file__ in files and gc.get_threshold() == (10, 20, 30)

    spawn(rank, 1, timeout=20)


def test_the_frame_that_a_pass_keeps_runs_for_just_as_long_as_the_call():
    def rank():
        engine, model, _ = prepared()
        passes, seen = engine._pager._passes, []
        model[1].register_forward_hook(lambda *_: seen.extend([passes.caller, frames.is_running(passes.caller)]))
        model(torch.ones(8))
        caller, was_running = seen
        assert was_running and not frames.is_running(caller)

    spawn(rank, 1)


def test_a_gradient_reads_the_same_whatever_its_reader_is_called():
    def zero_grad(parameter, set_to_none=True):
        return parameter.grad + 0

    def rank():
        _, model, _ = prepared(torch.nn.Linear(2, 1))
        model(torch.ones(2)).backward()
        assert zero_grad(model.weight).tolist() == [[1, 1]]

    spawn(rank, 2)
