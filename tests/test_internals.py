"""What zcore assumes of torch's and Python's insides. These fail first when a new version changes one of them."""

import ast
import re
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import ROOT, prepared, run
from zcore._torch import check, frames
from zcore._torch.patches import note_waits
from zcore._torch.waits import seconds_in_a_wait
from zcore_zoo import spawn

NOT_TORCHS = re.compile(r"__\w+__|_zcore_\w+|_(asdict|fields|replace|run_operator)")


def private_names(path):
    """Those that a file takes from anything but itself, its own objects and zcore's other files."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {part for alias in node.names for part in alias.name.split(".")}
    return {name for name in names if name.startswith("_") and not NOT_TORCHS.fullmatch(name)}


def test_the_check_lists_every_private_name_that_is_used():
    listed = set(re.findall(r"\w+", " ".join([*check.NAMES, *check.NAMES.values()])))
    used = set().union(*map(private_names, (ROOT / "zcore/_torch").glob("*.py")))
    assert used - listed == {"_opt_called"}  # which is set, and never read


def test_no_other_layer_uses_a_private_name_of_torchs():
    listed = set(re.findall(r"\w+", " ".join([*check.NAMES, *check.NAMES.values()])))
    others = [path for path in (ROOT / "zcore").rglob("*.py") if "_torch" not in path.parts]
    assert {path.name: found for path in others if (found := private_names(path) & listed)} == {}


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
