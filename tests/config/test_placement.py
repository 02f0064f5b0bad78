import pytest

from rollserve.config.deployment import Flags, load_deployment
from rollserve.errors import StartupError
from rollserve.frontend.fleet.placement import Placer
from rollserve.host import Host
from rollserve.protocol import Placement

GPUS = Host(8, ("4", "5", "6", "7"))


def placed(host, *specs, **environ):
    placer, models = Placer(host, environ), load_deployment(Flags(models=specs or ["org/x"]), environ).models
    workers = [placer.groups(model.settings) * model.settings.most_workers for model in models]
    return [[placer.place(gpus, [gpus for own in workers for gpus in own]) for gpus in own] for own in workers]


def test_workers_and_threads_follow_the_usable_cpus():
    assert placed(Host(1)) == [[Placement((), 1, 1.0)]]
    assert placed(Host(8)) == [[Placement((), 8, 1.0)]]
    assert placed(Host(8), OMP_NUM_THREADS="3") == [[Placement((), 3, 1.0)]]
    assert placed(Host(8), "org/a", "org/b", SERVING_MIN_WORKERS="2") == [[Placement((), 2, 0.25)] * 2] * 2


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ["4", "5", "6", "7"]),
        ({"OPTION_TENSOR_PARALLEL_DEGREE": "2"}, ["45", "67"]),
        ({"OPTION_TENSOR_PARALLEL_DEGREE": "3"}, ["456"]),
        ({"OPTION_TENSOR_PARALLEL_DEGREE": "max", "OPTION_PIPELINE_PARALLEL_DEGREE": "2"}, ["4567"]),
        ({"SERVING_COMPAT": "djl-0.36"}, ["4567"]),
        ({"SERVING_COMPAT": "djl-0.36", "OPTION_TENSOR_PARALLEL_DEGREE": "1"}, ["4", "5", "6", "7"]),
        ({"SERVING_LOAD_ON_DEVICES": "3;1"}, ["7", "5"]),
        ({"SERVING_LOAD_ON_DEVICES": "0;-1"}, ["4", ""]),
        ({"SERVING_LOAD_ON_DEVICES": "-1"}, [""]),
    ],
)
def test_gpu_groups(environ, expected):
    assert ["".join(worker.gpus) for worker in placed(GPUS, **environ)[0]] == expected


def test_workers_on_one_gpu_share_its_memory():
    workers = placed(GPUS, "a:::0;1=org/a", "b:::1=org/b")
    assert [[worker.memory_share for worker in model] for model in workers] == [[1.0, 0.5], [0.5]]


def test_too_few_gpus():
    with pytest.raises(StartupError, match=r"^SM_NUM_GPUS: .* would need 8 GPUs, and there are 4"):
        placed(GPUS, SM_NUM_GPUS="8")
    with pytest.raises(StartupError, match="there is no GPU 0; this machine shows 0"):
        placed(Host(2), "a:::0=org/a")


def test_a_gpu_setting_on_a_cpu_warns_and_serves(caplog):
    assert placed(Host(2), OPTION_TENSOR_PARALLEL_DEGREE="4") == [[Placement((), 2, 1.0)]]
    assert "option.tensor_parallel_degree=4 is for GPUs" in caplog.text
