import json
import pickle

import numpy as np
import pytest

import kernelyard as ky


def assert_fields_are_as_declared(record, kind):
    assert type(record) is kind and record.keys() == kind.__annotations__.keys()
    for name, declared in kind.__annotations__.items():
        is_list = getattr(declared, "__origin__", None) is list
        assert isinstance(getattr(record, name), list if is_list else declared), name


def test_each_report_has_the_fields_and_types_that_it_declares(tmp_path):
    with ky.Runtime(profile=tmp_path / "profile.json") as rt:
        rt.tune("relu", n=5, seconds=0.1)
        rt.call("relu", x=np.ones(5, "f4")).numpy()
        for device in rt.devices:
            assert_fields_are_as_declared(device, ky.DeviceInfo)
            assert_fields_are_as_declared(device.limits, ky.Limits)
        statistics = rt.statistics()
    assert_fields_are_as_declared(statistics, ky.Statistics)
    assert_fields_are_as_declared(statistics.choices[0], ky.ChoiceCount)
    assert_fields_are_as_declared(ky.Profile(tmp_path / "profile.json").samples()[0], ky.Sample)


def test_reports_count_what_was_run():
    with ky.Runtime(devices="cpu", threads=3, profile=None, mode="frozen") as rt:
        x = rt.zeros(5)
        for _ in range(7):
            rt.submit("relu", x=x, out=x).wait()
        [device], [choice] = rt.devices, rt.statistics().choices
    assert (device.name, device.limits.max_threads) == ("cpu", 3)
    assert (choice.candidate.split("/")[0], choice.device, choice.jobs) == ("relu", "cpu", 7)


def test_a_report_is_also_plain_data(cpu):
    [device] = cpu.devices
    assert json.loads(json.dumps(device))["limits"]["max_threads"] == device.limits.max_threads
    assert pickle.loads(pickle.dumps(device)).name == device["name"] == "cpu"
    assert repr(device).startswith("DeviceInfo(name='cpu', ") and "model" in dir(device)
    with pytest.raises(AttributeError, match="DeviceInfo has no field 'nmae'"):
        _ = device.nmae
