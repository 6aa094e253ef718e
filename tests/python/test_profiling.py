import gzip
import json
import threading
from collections import Counter
from itertools import pairwise
from operator import attrgetter

import pytest
import torch
from harness import PATIENCE, echo, join, run_workers
from torch.profiler import ProfilerActivity, profile, record_function, schedule

import tensorway
from tensorway import autograd, rpc

pytestmark = [
    pytest.mark.usefixtures("workers"),
    pytest.mark.filterwarnings("ignore:.*clears events at the end of each cycle"),
]

MOST_EVENTS = 65_536
# In microseconds. The trace's times are large, and doubles.
ROUNDING = 0.01
GATES = {name: threading.Event() for name in ("late", "timed out")}
MEETING = threading.Barrier(3)


def profiled(**options):
    return profile(activities=[ProfilerActivity.CPU], **options)


def spans_in(prof, path):
    """Those that are tagged with a worker, by their start."""
    prof.export_chrome_trace(str(path))
    with (gzip.open if path.suffix == ".gz" else open)(path) as file:
        entries = json.load(file)["traceEvents"]
    processes = {entry["pid"]: entry["args"]["name"] for entry in entries if entry["name"] == "process_name"}
    spans = [entry for entry in entries if "worker" in entry.get("args", {})]
    assert all(processes[span["pid"]] == span["args"]["worker"] for span in spans)
    return sorted(spans, key=lambda span: span["ts"])


@pytest.fixture
def trace(tmp_path):
    return lambda prof: spans_in(prof, tmp_path / "trace.json")


def named(spans, start):
    return [span for span in spans if span["name"].startswith(start)]


def end_of(span):
    return span["ts"] + span["dur"]


def within(inner, outer):
    return outer["ts"] <= inner["ts"] and end_of(inner) <= end_of(outer) + ROUNDING


def tagged(prof):
    return Counter((event.worker, event.name) for event in prof.events() if hasattr(event, "worker"))


def work(label="work"):
    with record_function(label):
        return torch.ones(2, 3).mm(torch.ones(3, 4))


def relay(*route):
    return rpc.rpc_sync(route[0], relay, route[1:]) if route else work()


def work_in_company(label):
    with record_function(label):
        MEETING.wait(PATIENCE)
        return work(f"inner {label}")


def work_after(gate):
    assert GATES[gate].wait(PATIENCE)
    return work(gate)


def open_gate(gate):
    GATES[gate].set()


def run_operators(count):
    for _ in range(count):
        torch.empty(0)
    return "done"


def fail():
    work()
    raise ValueError("as asked")


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_call_and_its_operators_are_in_the_callers_trace(tmp_path, name):
    with profiled() as prof:
        assert rpc.rpc_sync("w1", torch.add, (torch.ones(2), torch.ones(2))).tolist() == [2, 2]
    call, serve, add = spans_in(prof, tmp_path / name)
    assert [(span["args"]["worker"], span["name"]) for span in (call, serve, add)] == [
        ("w0", "rpc_sync#aten::add(w0 -> w1)"),
        ("w1", "serve#rpc_sync#aten::add(w0 -> w1)"),
        ("w1", "aten::add"),
    ]
    assert within(serve, call)
    assert within(add, serve)


def test_the_callers_own_events_share_the_time_line(tmp_path):
    with profiled() as prof, record_function("step"):
        work("before")
        rpc.rpc_sync("w1", work, ("remote",))
        work("after")
    prof.export_chrome_trace(str(tmp_path / "trace.json"))
    spans = {
        entry["name"]: entry for entry in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert end_of(spans["before"]) < spans["remote"]["ts"] < end_of(spans["remote"]) < spans["after"]["ts"]
    times = {event.name: event.time_range for event in prof.events()}
    assert times["before"].end < times["remote"].start < times["remote"].end < times["after"].start


def test_events_and_averages_tell_the_workers_apart():
    with profiled(record_shapes=True) as prof:
        work()
        for worker in ["w1", "w2", "w2"]:
            rpc.rpc_async(worker, work).wait()
    products = [event for event in prof.events() if event.name == "aten::mm"]
    assert [event.is_remote for event in products] == [False, True, True, True]
    assert all(event.input_shapes == [[2, 3], [3, 4]] for event in products)
    assert all(event.cpu_parent.name == "work" for event in products)
    assert [event.is_remote for event in prof.events() if event.name.startswith("rpc_async#")] == [False] * 3
    averages = prof.key_averages(group_by_input_shape=True)
    assert {row.node_id: row.count for row in averages if row.key == "aten::mm"} == {-1: 1, 1: 1, 2: 2}
    assert "Node ID" in averages.table()


@pytest.mark.parametrize("shapes", [False, True])
def test_nested_calls_come_back_inside_each_other(trace, shapes):
    with profiled(record_shapes=shapes) as prof:
        rpc.rpc_sync("w1", relay, ("w2", "w0", "w3"))
    spans = trace(prof)
    [product] = named(spans, "aten::mm")
    chain = [*(span for span in spans if span["cat"] == "rpc"), product]
    assert [span["args"]["worker"][1] for span in chain] == list("011220033")
    assert all(within(inner, outer) for outer, inner in pairwise(chain))
    assert product["args"].get("Input Dims") == ([[2, 3], [3, 4]] if shapes else None)


@pytest.mark.parametrize("count", [1, 5000])
def test_a_remote_call_is_in_the_profile_once_its_value_has_come(trace, count):
    with profiled() as prof:
        assert rpc.remote("w1", run_operators, (count,)).to_here() == "done"
    spans = trace(prof)
    [call] = named(spans, "remote#")
    assert [within(span, call) for span in named(spans, "aten::empty")] == [True] * count
    assert [span["name"] for span in named(spans, "to_here")] == ["to_here(w0 -> w1)"]


@rpc.functions.async_execution
def work_in_a_callback():
    return rpc.rpc_async("w2", work, ("first",)).then(lambda _: work("second"))


def test_a_function_that_goes_on_in_a_callback_is_followed():
    with profiled() as prof:
        rpc.rpc_sync("w1", work_in_a_callback)
    assert tagged(prof)["w2", "first"] == tagged(prof)["w1", "second"] == 1


def test_a_distributed_backward_pass_is_recorded():
    weight = torch.ones(2, 2, requires_grad=True)
    with profiled() as prof, autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync("w1", torch.mm, (weight, weight)).sum()])
        assert autograd.get_gradients(context)[weight].tolist() == [[4, 4], [4, 4]]
    assert tagged(prof)["w1", "MmBackward0"] == 1


def test_concurrent_calls_keep_their_own_events_and_tracks(trace):
    unprofiled = rpc.rpc_async("w1", work_in_company, ("c",))
    with profiled() as prof:
        for future in [rpc.rpc_async("w1", work_in_company, (label,)) for label in "ab"]:
            future.wait()
        unprofiled.wait()
    spans = trace(prof)
    assert {(span["args"]["call"], span["name"]) for span in spans if span["cat"] == "user_annotation"} == {
        (1, "a"),
        (1, "inner a"),
        (2, "b"),
        (2, "inner b"),
    }
    assert len({(span["pid"], span["tid"]) for span in spans}) == 4


def test_no_call_that_was_waited_for_is_missed():
    for _ in range(10):
        with profiled() as prof:
            torch.futures.wait_all([rpc.rpc_async(rank, work) for rank in range(4)])
            rpc.rpc_async("w1", work).wait()
        assert sum(count for (_, name), count in tagged(prof).items() if name == "work") == 5


def test_a_call_that_outlasts_its_profile_is_in_no_other(trace):
    with profiled() as first:
        future = rpc.rpc_async("w1", work_after, ("late",))
    with profiled() as second:
        rpc.rpc_sync("w1", open_gate, ("late",))
        assert future.wait().shape == (2, 4)
    [call] = trace(first)
    assert call["args"]["unfinished"]
    assert ("w1", "late") not in tagged(second)


def test_failed_calls_keep_their_spans(trace):
    with profiled() as prof:
        with pytest.raises(ValueError, match="as asked"):
            rpc.rpc_sync("w1", fail)
        with pytest.raises(tensorway.TimedOut):
            rpc.rpc_sync("w2", work_after, ("timed out",), timeout=0.05)
    rpc.rpc_sync("w2", open_gate, ("timed out",))
    spans = trace(prof)
    raised, timed_out = named(spans, "rpc_sync#")
    assert within(*named(spans, "aten::mm"), raised)
    assert timed_out["dur"] >= 50_000
    assert not any("unfinished" in span["args"] for span in spans)


def profile_a_call():
    # The class behind `torch.profiler.profile`, without the seconds that that spends on imports.
    with torch.autograd.profiler.profile(use_kineto=True) as prof:
        work("own")
        rpc.rpc_sync("w2", work, ("nested",))
    return Counter(event.name for event in prof.function_events)


def test_a_callee_may_run_a_profiler_of_its_own():
    with profiled() as prof:
        seen = rpc.rpc_sync("w1", profile_a_call)
    assert seen["own"] == seen["nested"] == 1
    assert tagged(prof)["w1", "own"] == tagged(prof)["w2", "nested"] == 1


def test_a_schedule_gives_each_cycle_its_own_calls(trace):
    cycles = []

    def ready(prof):
        cycles.append([span["name"] for span in named(trace(prof), "step")])

    with profiled(
        schedule=schedule(wait=1, warmup=1, active=2), on_trace_ready=ready, acc_events=True
    ) as prof:
        for step in range(8):
            rpc.rpc_sync("w1", work, (f"step {step}",))
            prof.step()
    assert cycles == [["step 2", "step 3"], ["step 6", "step 7"]]
    assert tagged(prof)["w1", "aten::mm"] == 4


@pytest.mark.parametrize("all_threads", [False, True])
def test_calls_are_recorded_where_and_when_operators_are(all_threads):
    config = torch.profiler._ExperimentalConfig(profile_all_threads=all_threads)
    with profiled(experimental_config=config) as prof:
        thread = threading.Thread(target=rpc.rpc_sync, args=("w1", work))
        thread.start()
        thread.join()
    assert tagged(prof)["w1", "work"] == all_threads


def test_a_paused_profiler_records_no_calls():
    with profiled() as prof:
        prof.toggle_collection_dynamic(False, [ProfilerActivity.CPU])
        rpc.rpc_sync("w1", work)
        prof.toggle_collection_dynamic(True, [ProfilerActivity.CPU])
        rpc.rpc_sync("w2", work)
    assert {worker for worker, _ in tagged(prof)} == {"w0", "w2"}


def test_a_name_of_any_length_and_alphabet_is_cut_to_the_limit(trace):
    with profiled() as prof:
        rpc.rpc_sync("w1", work, ('"\\\n' + "é" * 1000,))
    [span] = named(trace(prof), '"\\\n')
    assert span["name"][3:] == "é" * 254 + "\N{REPLACEMENT CHARACTER}"


def test_events_over_the_limit_are_counted_and_reported(tmp_path):
    with pytest.warns(UserWarning, match="lacks the last 11 events of rpc_sync#"), profiled() as prof:
        assert rpc.rpc_sync("w1", run_operators, (MOST_EVENTS + 10,)) == "done"
    call, *served = spans_in(prof, tmp_path / "trace.json")
    assert (len(served), call["args"]["dropped"]) == (MOST_EVENTS, 11)


def test_profiling_changes_no_result():
    value = {"tensor": torch.arange(1 << 18), "text": "x" * (1 << 20)}
    with profiled(record_shapes=True):
        result = rpc.rpc_async("w1", echo, (value,)).then(lambda done: done.value()).wait()
    assert result["tensor"].equal(value["tensor"])
    assert result["text"] == value["text"]


@pytest.mark.parametrize("kind", ["profiler", "autograd.profiler"])
def test_a_profile_that_started_before_init_rpc_has_the_calls(kind, tmp_path):
    run_workers(profile_from_the_start, 1, kind, tmp_path)


def profile_from_the_start(rank, kind, folder):
    with attrgetter(kind)(torch).profile() as prof:
        join(rank, 1, folder)
        rpc.rpc_sync("w0", echo, (1,))
    rpc.rpc_sync("w0", echo, (2,))
    rpc.shutdown()
    assert len(named(spans_in(prof, folder / "trace.json"), "rpc_sync#echo")) == 1
