import numpy as np
import pytest

import kernelyard as ky


def test_keywords_override_a_config_file(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[devices]\nuse = ['cpu']\nthreads = 3\n[profile]\npath = 'learned.json'")
    with ky.Runtime(config, threads=5, mode="frozen") as rt:
        assert [each.driver.split(",")[0] for each in rt.devices] == ["5 threads"]
        assert rt.profile_path == tmp_path / "learned.json"
        with pytest.raises(ky.CallError, match="frozen"):
            rt.tune("relu", n=5)


@pytest.mark.parametrize("name", ky._settings.Settings.__annotations__)
def test_each_documented_keyword_is_checked(name):
    with pytest.raises(ky.ConfigError, match=name):
        ky.Runtime(**{name: object()})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"thread": 1}, TypeError, "there is no setting `thread`"),
        ({"threads": -1}, ky.ConfigError, "`threads` cannot be -1"),
        ({"budget": 2}, ky.ConfigError, "from 0 to 1"),
        ({"mode": "fast"}, ky.ConfigError, "`learn` or `frozen`"),
        ({"max_trial": -1}, ky.ConfigError, "0 or more"),
        ({"devices": 0}, ky.ConfigError, "`devices` cannot be 0"),
        ({"devices": ["tpu"]}, ky.Error, "tpu"),
        ({"config": "missing.toml"}, ky.ConfigError, "missing.toml"),
    ],
)
def test_a_wrong_setting_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        ky.Runtime(**settings)


def test_a_closed_runtime_says_so():
    with ky.Runtime(devices=["cpu"], profile=None) as rt:
        x = rt.tensor(np.ones(3, "f4"))
    rt.close()
    for use in (x.numpy, lambda: rt.call("relu", x=x), lambda: rt.explain("relu", n=3)):
        with pytest.raises(ky.ShutDownError, match="has shut down"):
            use()


def test_a_damaged_profile_gives_a_warning(tmp_path, caplog):
    (path := tmp_path / "profile.json").write_text("{")
    ky.Runtime(devices=["cpu"], profile=path).close()
    assert "cannot read the profile" in caplog.text
    for use in (ky.Profile, ky.Profile().save):
        with pytest.raises(ky.ConfigError, match="cannot read the profile .*profile.json"):
            use(path)


def test_a_job_past_the_memory_limit_says_so():
    with ky.Runtime(devices=["gpu"], memory_limit=2000, profile=None) as rt:
        with pytest.raises(ky.OutOfMemoryError):
            rt.call("relu", x=np.ones(1000, "f4")).numpy()


def test_what_python_users_write_first_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ky.Runtime(devices="cpu", metrics=None, memory_limit=None, profile="p.json") as rt:
        monkeypatch.chdir("..")
        a, c = rt.tensor(np.full((2, 2), 3, "f4")), rt.zeros((2, 2))
        rt.submit("matmul", a=a, b=a, bias=None, c=c)
        assert c.numpy().tolist() == [[18, 18], [18, 18]]
        with pytest.raises(ky.CallError, match="`b` is missing"):
            rt.call("matmul", a=a)
        selection = rt.tune("relu", n=5, seconds=0.05)
        assert selection.why in str(selection) and selection.chosen in {selection.chosen}
    assert ky.Profile(tmp_path / "p.json").samples()


def test_the_nvrtc_that_pip_installed_is_looked_for():
    folders = ky._settings.native_settings({})["library_paths"]
    assert any(any(folder.glob("nvidia/cu13/lib/libnvrtc.so.13")) for folder in folders)


def test_a_job_runs_on_opencl():
    with ky.Runtime(devices="opencl0", profile=None) as rt:
        assert [(each.name, each.backend) for each in rt.devices] == [("opencl0", "opencl")]
        assert rt.call("relu", x=np.float32([-1, 2])).numpy().tolist() == [0, 2]
