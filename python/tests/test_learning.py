import dataclasses
import pickle
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import kernelyard as ky

SAXPY = Path(__file__).parents[2] / "tests/saxpy"

# The reference does its work 256 times, so that noise cannot change the winner.
TWICE = """
[operation]
name = "twice"
args = [
    { name = "x", access = "read", type = "f32", shape = ["n"] },
    { name = "out", access = "write", type = "f32", shape = ["n"] },
]
[[kernel]]
name = "slow"
reference = true
pass = [{ source = "twice.wgsl", workgroups = ["n"], repeat = 256 }]
[[kernel]]
name = "quick"
source = "twice.wgsl"
workgroups = ["n"]
"""
SHADER = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) id: vec3u) { out[id.x] = 2 * x[id.x]; }
"""


def with_twice(profile, **settings):
    rt = ky.Runtime(devices=["gpu"], profile=profile, **settings)
    rt.register(text=TWICE, sources={"twice.wgsl": SHADER})
    return rt


def tuned(profile, n):
    with with_twice(profile) as rt:
        return rt.tune("twice", n=n)


def test_what_is_tuned_is_explained_by_the_next_runtime(tmp_path):
    selection = tuned(tmp_path / "profile.json", n=301)
    assert not selection.searching and selection.alternatives and selection.chosen.seconds > 0
    with with_twice(tmp_path / "profile.json", mode="frozen") as rt:
        chosen = rt.explain("twice", n=301).chosen
    assert str(chosen) == str(selection.chosen) == "quick" and chosen.samples > 0


def test_tuning_stops_when_its_time_is_up(rt):
    assert rt.tune("matmul", 0, m=512, n=512, k=512).searching


def test_a_wrong_problem_names_its_cause(cpu):
    with pytest.raises(ky.CallError, match="matmul: .*`k`"):
        cpu.explain("matmul", m=1, n=2)
    with pytest.raises(ky.CallError, match="`n`"):
        cpu.tune("relu", n=-1)
    with pytest.raises(ValueError, match="`seconds` is -1"):
        cpu.tune("relu", -1, n=1)


def test_samples_load_into_pandas(tmp_path):
    selection = tuned(tmp_path / "profile.json", n=301)
    frame = pd.DataFrame(ky.Profile(tmp_path / "profile.json").samples())
    assert set(frame.problem) == {"twice n=301"} and (frame.seconds > 0).all()
    assert set(frame[frame.chosen].kernel) == {selection.chosen.kernel}
    timed = [each for each in (selection.chosen, *selection.alternatives) if each.samples]
    assert frame.groupby(["kernel", "parameters"]).ngroups == len(timed)


def test_profiles_merge_and_saving_keeps_what_a_file_has(tmp_path):
    for n in (3, 5, 7):
        tuned(tmp_path / f"{n}.json", n=n)
    profile = pickle.loads(pickle.dumps(ky.Profile(tmp_path / "3.json")))
    profile.merge(ky.Profile(tmp_path / "5.json"))
    profile.save(tmp_path / "7.json")
    problems = {row["problem"] for row in ky.Profile(tmp_path / "7.json").samples()}
    assert problems == {f"twice n={n}" for n in (3, 5, 7)}


def test_a_wrong_kernel_shows_as_rejected():
    shader = (SAXPY / "plain.wgsl").read_text()
    text = (SAXPY / "kernels.toml").read_text()
    text += "[[kernel]]\nname = 'wrong'\nsource = 'wrong.wgsl'\nworkgroups = ['ceil_div(n, 64)']"
    # The reference is made slow, since only a kernel that looks faster is put to the proof.
    slow = "{ var s = 0.0; for (var i = 0; i < 999; i++) { s = sin(s + x[id.x]); } y[id.x] += s; }"
    sources = {
        "plain.wgsl": shader.replace("{ y[id.x] += a * x[id.x]; }", slow),
        "wrong.wgsl": shader,
    }
    with ky.Runtime(devices=["gpu"], profile=None) as rt:
        rt.register(text=text, sources=sources)
        selection = rt.tune("saxpy", n=1000)
    [wrong] = selection.alternatives
    assert (wrong.kernel, wrong.standing) == ("wrong", "rejected")
    assert wrong.rejection in repr(selection)


def test_a_selection_is_a_table_whose_names_stay_text(cpu):
    name = '<script>alert("&")</script>'
    selection = cpu.tune("softmax", rows=3, cols=5)
    odd = dataclasses.replace(
        selection.chosen, kernel=name, device=name, parameters={name: name}, rejection=name
    )
    table = ElementTree.fromstring(dataclasses.replace(selection, chosen=odd)._repr_html_())
    rows = [[cell.text for cell in row] for row in table.iter("tr")]
    assert not list(table.iter("script"))
    assert rows[1][:2] == [f"{name} {name}={name}", name]
    assert [row[0] for row in rows[2:]] == [str(each) for each in selection.alternatives]
    assert len(repr(selection).splitlines()) == len(rows) + 1
